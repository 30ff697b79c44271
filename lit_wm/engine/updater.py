"""One update: gradients, their all-reduce, clipping and Adam.

Nothing here synchronises with the host, so the same code runs on a CPU, on a GPU and inside a CUDA graph.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_wm.engine.batches import Batch
from lit_wm.engine.graphs import Graphed
from lit_wm.engine.metric_accumulator import MetricAccumulator

UPDATES_BETWEEN_CHECKS = 100  # Each check synchronises with the device.


class Group(NamedTuple):
    """An optimiser parameter group: `networks` share the learning rate `lr` and the gradient norm limit `clip`."""

    networks: Sequence[nn.Module | None]
    lr: float
    clip: float


class Updater:
    """`backward(batch)` fills the gradients and returns scalar metrics.

    Gradients, running statistics and metrics share one flat buffer, so a single all-reduce synchronises
    all three among ranks, and one check detects any non-finite value.
    """

    def __init__(self, backward: Callable[[Batch], dict[str, Tensor]], groups: dict[str, Group], eps: float) -> None:
        self._backward, self._groups = backward, groups
        networks = [nn.ModuleList(n for n in group.networks if n is not None) for group in groups.values()]
        by_group = [[p for p in network.parameters() if p.requires_grad] for network in networks]
        self.parameters = [parameter for parameters in by_group for parameter in parameters]
        self._group_sizes = [sum(p.numel() for p in parameters) for parameters in by_group]
        self._statistics = [b for network in networks for b in network.buffers() if b.is_floating_point()]
        self._device = self.parameters[0].device
        self._old_statistics = torch.empty(sum(s.numel() for s in self._statistics), device=self._device)
        is_cuda = self._device.type == "cuda"
        param_groups = [{"params": p, "lr": groups[n].lr, "name": n} for p, n in zip(by_group, groups, strict=True)]
        self.optimizer = torch.optim.Adam(param_groups, eps=eps, fused=True, capturable=is_cuda)
        self.optimizer.register_load_state_dict_pre_hook(_keep_current_settings)
        # A CUDA graph would capture a Python float as a constant, so on a GPU the learning rates are a tensor.
        self._device_lrs = torch.zeros(len(groups), device=self._device) if is_cuda else None
        self._host_lrs: list[float] = []
        self.lr_factor = 1.0
        self.accumulator: MetricAccumulator | None = None
        self._update_count = 0
        self.use_graphs(False)

    def use_graphs(self, graph: bool) -> None:
        steps: list[Callable[..., None]] = [self._run_update, self._fill_buffer, self._apply_gradients]
        steps = [Graphed(step, self._device) if graph else step for step in steps]
        self._full_update, self._before_reduce, self._after_reduce = steps

    def __call__(self, batch: Batch) -> None:
        self._sync_learning_rates()
        with torch.autocast(self._device.type, enabled=False):
            if dist.is_initialized():
                self._before_reduce(**batch)
                dist.all_reduce(self._flat_buffer)
                self._after_reduce()
            else:
                self._full_update(**batch)
        self._update_count += 1
        if self.accumulator and self._update_count % UPDATES_BETWEEN_CHECKS == 0:
            self.accumulator.check_skip_streak()

    def _sync_learning_rates(self) -> None:
        lrs = [self.lr_factor * float(group["lr"]) for group in self.optimizer.param_groups]
        if self._device_lrs is not None and lrs != self._host_lrs:
            self._device_lrs.copy_(torch.tensor(lrs), non_blocking=True)
        self._host_lrs = lrs

    def _step_optimizer(self) -> None:
        groups = self.optimizer.param_groups
        base_lrs = [group["lr"] for group in groups]
        for group, lr in zip(groups, self._host_lrs if self._device_lrs is None else self._device_lrs, strict=True):
            group["lr"] = lr
        self.optimizer.step()
        for group, lr in zip(groups, base_lrs, strict=True):
            group["lr"] = lr

    def compute_gradients(self, **batch: Tensor) -> dict[str, Tensor]:
        """Return this rank's flat gradient of each group for `batch`, without an optimiser step."""
        self.optimizer.zero_grad()
        with torch.autocast(self._device.type, enabled=False):
            self._backward(batch)
        flat = torch.cat([gradient.flatten() for gradient in self._pop_gradients()])
        return dict(zip(self._groups, flat.split(self._group_sizes), strict=True))

    def _pop_gradients(self) -> list[Tensor]:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        self.optimizer.zero_grad()
        return gradients

    def _run_update(self, **batch: Tensor) -> None:
        self._fill_buffer(**batch)
        self._apply_gradients()

    def _fill_buffer(self, **batch: Tensor) -> None:
        if self._statistics:
            torch.cat([statistic.flatten() for statistic in self._statistics], out=self._old_statistics)
        metrics = self._backward(batch)
        if self.accumulator is None:
            self._allocate_buffer(list(metrics))
        with torch.no_grad():
            gradients = self._pop_gradients()
            torch._foreach_copy_(self._gradient_views + self._statistic_views, gradients + self._statistics)
            self._metrics.copy_(torch.stack([value.float() for value in metrics.values()]))
            # Ranks may have unequal batch sizes, so each rank's means are weighted by its sequence count.
            self._sequence_count.fill_(1)
            if dist.is_initialized():
                self._flat_buffer.mul_(batch["action"].shape[1])

    @torch.no_grad()
    def _apply_gradients(self) -> None:
        assert self.accumulator
        if dist.is_initialized():
            self._flat_buffer.div_(self._sequence_count.clone())
        by_group = self._gradients.split(self._group_sizes)
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in by_group])
        values = torch.cat([self._metrics, norms])
        finite = values.isfinite().all() & self._new_statistics.isfinite().all()
        self.accumulator.add_values(values, finite)
        for gradient, norm, group in zip(by_group, norms, self._groups.values(), strict=True):
            gradient.mul_((group.clip / norm).clamp(max=1))
        for parameter, gradient in zip(self.parameters, self._gradient_views, strict=True):
            parameter.grad = gradient
        # Fused Adam leaves weights, moments and step counts unchanged when this flag is set.
        self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        self._step_optimizer()
        self.optimizer.zero_grad()
        if self._statistics:
            self._new_statistics.copy_(torch.where(finite, self._new_statistics, self._old_statistics))
            torch._foreach_copy_(self._statistics, self._statistic_views)

    def _allocate_buffer(self, metric_names: list[str]) -> None:
        norm_names = [f"grad_norm_{name}" for name in self._groups]
        self.accumulator = MetricAccumulator(metric_names + norm_names, self._device)
        sizes = [sum(self._group_sizes), len(self._old_statistics), len(metric_names), 1]
        self._flat_buffer = torch.zeros(sum(sizes), device=self._device)
        self._gradients, self._new_statistics, self._metrics, self._sequence_count = self._flat_buffer.split(sizes)
        self._gradient_views = _split_like(self._gradients, self.parameters)
        self._statistic_views = _split_like(self._new_statistics, self._statistics)


def _split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return views of `flat` with the shapes and strides of `tensors`, as fused Adam requires for channels-last."""
    chunks = flat.split([tensor.numel() for tensor in tensors]) if tensors else ()
    return [chunk.as_strided(tensor.shape, tensor.stride()) for chunk, tensor in zip(chunks, tensors, strict=True)]


def _keep_current_settings(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the moments of `saved` with `optimizer`'s settings, since learning rates, device and heads may differ.

    An optional head must be a separate group or come last in its group, because parameters are matched by index.
    """
    groups, moments = optimizer.state_dict()["param_groups"], dict[int, Any]()
    names = [group["name"] for group in groups]
    by_name = {group.get("name", name): group for group, name in zip_longest(saved["param_groups"], names) if group}
    for group in groups:
        saved_group = by_name.get(group["name"], {"params": []})
        pairs = zip(group["params"], saved_group["params"], strict=False)
        moments |= {index: saved["state"][saved_index] for index, saved_index in pairs if saved_index in saved["state"]}
        if "initial_lr" in group and "initial_lr" in saved_group:  # A scheduler resumes from the saved learning rate.
            group["lr"] = saved_group["lr"]
    return {"state": moments, "param_groups": groups}
