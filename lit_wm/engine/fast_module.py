"""Turns a `losses` method into updates, on the fast path."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.engine import distributed, gpu
from lit_wm.engine.allocator import reuse_freed_memory
from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import use_compile_backend
from lit_wm.engine.fast_path import (
    EAGER,
    FastPath,
    Gradients,
    measure_tolerances,
    preserve_state_and_rng,
    validate_fast_path,
)
from lit_wm.engine.graphs import WARM_UP_CALLS, Graphed
from lit_wm.engine.lightning_internals import replace_mps_with_cpu
from lit_wm.engine.streams import SideStreams
from lit_wm.engine.tracing import CompiledBackward
from lit_wm.engine.updater import Group, Updater
from lit_wm.engine.weights import use_eval_mode

log = logging.getLogger("lit_wm")
ADAM_EPS = 1e-7


class Losses(NamedTuple):
    """The result of a module's `losses`."""

    objectives: dict[str, Tensor]
    """Scalars to minimise. They are also logged."""
    metrics: dict[str, Tensor]
    """Scalars that are only logged."""


def uses_bf16(precision: object) -> bool:
    if precision not in ("32-true", "bf16-mixed"):
        raise LitWMError(f"trainer.precision must be 32-true or bf16-mixed, not {precision}.")
    return precision == "bf16-mixed"


class FastModule(LightningModule, ABC):
    """It may contain other `FastModule`s, each with a separate optimiser and separate updates."""

    default_threads: int | None = None
    """The CPU thread count if `fast.threads` is None. With None, PyTorch uses one thread per core."""
    _previous_thread_count: int | None = None

    def __init__(self, fast: FastPath) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.fast, self.bf16 = fast, False
        self.disabled_techniques: dict[str, str] = {}
        """The error message of each fast-path technique that failed validation."""
        self.streams, self._compile, self._validated = SideStreams(), False, False
        self._updater: Updater | None = None
        self._graphs: dict[Callable, Callable] = {}
        self._programs: dict[tuple, CompiledBackward] = {}

    @abstractmethod
    def losses(self, batch: Batch) -> Losses:
        """Return the losses and metrics, averaged over `batch`. It must not read a tensor's value on the host."""

    @abstractmethod
    def groups(self) -> dict[str, Group]:
        """Return the optimiser's parameter groups by name: the networks that `losses` trains."""

    def _list_learners(self) -> list[FastModule]:
        return [module for module in self.modules() if isinstance(module, FastModule)]

    def get_fast_path_failures(self) -> dict[str, str]:
        """Return the error message of each disabled technique, here and in nested modules, by `Class.technique`."""
        learners = self._list_learners()
        return {
            f"{type(m).__name__}.{name}": reason for m in learners for name, reason in m.disabled_techniques.items()
        }

    def setup(self, stage: str) -> None:
        replace_mps_with_cpu(self.trainer.strategy)
        for learner in self._list_learners():
            learner.bf16 = uses_bf16(self.trainer.precision)
        if self.trainer.strategy.root_device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        else:
            reuse_freed_memory()
            if (thread_count := self.fast.threads or self.default_threads) and "OMP_NUM_THREADS" not in os.environ:
                self._previous_thread_count = self._previous_thread_count or torch.get_num_threads()
                torch.set_num_threads(thread_count)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        self._check_parameters_grouped()
        self._graphs.clear()
        self._programs.clear()
        self._updater, self._validated = Updater(self._run_backward, self.groups(), ADAM_EPS), False
        should_compile = self.fast.resolve_for(self.device).compile
        if should_compile and (reason := distributed.gather_first_not_none(gpu.find_compiler_error(self.device))):
            self._disable_techniques({"compile": reason})
        return [self._updater.optimizer]

    def _check_parameters_grouped(self) -> None:
        groups = [group for learner in self._list_learners() for group in learner.groups().values()]
        networks = [network for group in groups for network in group.networks if network is not None]
        grouped = {parameter for network in networks for parameter in network.parameters()}
        if ungrouped := [name for name, p in self.named_parameters() if p.requires_grad and p not in grouped]:
            raise LitWMError(
                f"No optimiser would train {', '.join(ungrouped[:3])}. "
                f"Add it to {type(self).__name__}.groups, or freeze it with requires_grad_(False)."
            )

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        self.update(batch)
        # Lightning counts steps of its wrapped optimisers. With no gradients, this step only increments the count.
        optimizers = self.optimizers()
        (optimizers[0] if isinstance(optimizers, list) else optimizers).step()

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a copy, without the updater, CUDA graphs, compiled programs and streams."""
        return super().__getstate__() | {"_updater": None, "_graphs": {}, "_programs": {}, "streams": SideStreams()}

    def teardown(self, stage: str) -> None:
        self._graphs.clear()  # Lightning has moved the weights that the graphs reference.
        if self._previous_thread_count:
            torch.set_num_threads(self._previous_thread_count)
            self._previous_thread_count = None

    def update(self, batch: Batch) -> None:
        assert self._updater, "Call configure_optimizers first."
        batch = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
        try:
            if not self._validated:
                self._validate_fast_path(batch)
            return self._updater(batch)
        except torch.OutOfMemoryError:
            pass  # Handled below, where the failed update's tensors have been freed.
        raise self._make_out_of_memory_error(batch)

    def compute_gradients(self, batch: Batch, fast: FastPath = EAGER) -> Gradients:
        """Return the gradients of `batch` under `fast`. State and RNG are restored, so each call draws equal noise."""
        assert self._updater, "Call configure_optimizers first."
        compute_eagerly = self._updater.compute_gradients
        compute = Graphed(compute_eagerly, self.device) if fast.graph else compute_eagerly
        with preserve_state_and_rng(self, self.device) as restore, self._override_fast_path(fast):
            for _ in range(WARM_UP_CALLS + 1 if fast.graph else 0):
                compute(**batch)
            restore()
            compute(**batch)  # A loss whose weight ramps up from 0 has no gradient on the first call.
            return compute(**batch)

    @contextmanager
    def _override_fast_path(self, fast: FastPath) -> Iterator[None]:
        previous = self.streams, self._compile
        self._set_fast_path(fast)
        try:
            yield
        finally:
            self.streams, self._compile = previous

    def _set_fast_path(self, fast: FastPath) -> None:
        self.streams, self._compile = SideStreams(self.device if fast.streams else None), bool(fast.compile)

    def _validate_fast_path(self, batch: Batch) -> None:
        assert self._updater
        requested = self.fast.resolve_for(self.device)
        if requested.compile and distributed.get_rank() == 0:
            log.info("Compiling %s's update. With an empty compiler cache, this takes minutes.", type(self).__name__)
        measure = partial(measure_tolerances, self, partial(self.compute_gradients, batch), self._get_precision())
        validated, failures = validate_fast_path(requested, partial(self.compute_gradients, batch), measure)
        self._disable_techniques(failures)
        self._set_fast_path(validated)
        self._updater.use_graphs(validated.graph)
        self._validated = True

    def _get_precision(self) -> str:
        return "bf16" if self.bf16 else "tf32" if self.device.type == "cuda" else "fp32"

    def _disable_techniques(self, failures: dict[str, str]) -> None:
        """Disable the techniques in `failures`, also in nested modules, so that a missing compiler is logged once."""
        for name, reason in failures.items():
            if distributed.get_rank() == 0:
                log.warning("%s disabled model.fast.%s, which failed (%s).", type(self).__name__, name, reason)
        self.disabled_techniques |= failures
        for learner in self._list_learners():
            learner.fast = replace(learner.fast, **dict.fromkeys(failures, False))

    def _make_out_of_memory_error(self, batch: Batch) -> LitWMError:
        size, world_size = batch["action"].shape[1], distributed.get_world_size()
        message = f"{type(self).__name__} ran out of GPU memory with a batch of {size * world_size}."
        while size := size * 3 // 4:
            if self._fits_in_memory({key: value[:, :size] for key, value in batch.items()}):
                return LitWMError(f"{message} A batch_size of {size * world_size} would fit.")
        return LitWMError(f"{message} Even one sequence does not fit.")

    def _fits_in_memory(self, batch: Batch) -> bool:
        torch.cuda.empty_cache()
        try:
            return bool(self.compute_gradients(batch))
        except torch.OutOfMemoryError:
            return False

    def scale_learning_rates(self, factor: float) -> None:
        """Set the `factor` that multiplies every learning rate, in addition to any scheduler."""
        assert self._updater, "Call configure_optimizers first."
        self._updater.lr_factor = factor

    def pop_metrics(self) -> dict[str, float]:
        return self._updater.accumulator.pop_means() if self._updater and self._updater.accumulator else {}

    def evaluate_losses(self, batch: Batch) -> dict[str, float]:
        """Return the losses and metrics of `batch`, in eval mode and without an update."""
        with self.use_inference_mode():
            objectives, metrics = self.losses({key: value.to(self.device) for key, value in batch.items()})
        self.streams.join_all_streams()
        return {name: float(value) for name, value in (objectives | metrics).items()}

    @contextmanager
    def use_inference_mode(self) -> Iterator[None]:
        with self.use_eval_mode(), torch.no_grad(), self.use_autocast():
            yield

    def use_eval_mode(self) -> AbstractContextManager[None]:
        return use_eval_mode(self)

    def enter_training_mode(self) -> None:
        """Undo an `eval()` on the whole module, which `fit` does not. Frozen submodules stay in eval mode."""
        if not self.training:
            for module in self.train().modules():
                if (parameters := list(module.parameters())) and not any(p.requires_grad for p in parameters):
                    module.eval()

    def use_autocast(self) -> torch.autocast:
        # A CUDA graph would replay a cached cast of stale weights.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def get_graphed[R](self, method: Callable[..., R]) -> Callable[..., R]:
        """Return `method` as a CUDA graph if `fast.graph` applies, or else unchanged. Pass it tensors by keyword."""
        if not self.fast.resolve_for(self.device).graph:
            return method
        if method not in self._graphs:
            self._graphs[method] = Graphed(method, self.device)
        return self._graphs[method]

    def _run_backward(self, batch: Batch) -> dict[str, Tensor]:
        if self._compile and self.device.type == "cpu":
            return self._run_compiled_backward(batch)
        with use_compile_backend("inductor" if self._compile else None):
            objectives, metrics = self._compute_losses(batch)
        # One call, before any join: each loss's backward pass then runs on the stream of its forward pass.
        torch.autograd.backward(list(objectives.values()))
        self.streams.join_all_streams()
        return {name: value.detach() for name, value in (objectives | metrics).items()}

    def _run_compiled_backward(self, batch: Batch) -> dict[str, Tensor]:
        """Run both passes as one program. On a CPU, the call overhead of `piece` functions cancels their speed-up."""
        assert self._updater
        signature = tuple((name, tensor.shape, tensor.dtype) for name, tensor in batch.items())
        if signature not in self._programs:
            with preserve_state_and_rng(self, self.device):
                self._programs[signature] = CompiledBackward(self._compute_losses, self._updater.parameters, batch)
        return self._programs[signature](batch)

    def _compute_losses(self, batch: Batch) -> Losses:
        with self.use_autocast():
            return self.losses(batch)
