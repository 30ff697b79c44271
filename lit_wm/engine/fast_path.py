"""The fast path's settings, and their validation against eager gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lit_wm.engine import distributed

Gradients = dict[str, Tensor]
"""One flat vector for each group of networks."""

TECHNIQUES = ("graph", "streams", "compile")
ROUNDING = {"fp32": (2**-20, 0.02), "tf32": (2**-11, 0.1), "bf16": (2**-9, 0.2)}
"""For each precision, the relative size of its rounding errors, and the least tolerance."""
TOLERANCE_FACTOR, MAX_TOLERANCE, MAX_NORM_ERROR, NORM_EPS = 4, 0.6, 0.3, 1e-6
"""Rounding turns a gradient, by up to 0.4 for the IAG in bf16, but changes its norm far less."""


@dataclass(frozen=True)
class FastPath:
    """How an update is executed. No setting changes the mathematics.

    Args:
        graph: On a GPU, capture the update and the acting step as CUDA graphs.
        streams: On a GPU, run the imagination rollout and any second branch on separate CUDA streams.
        compile: Compile the update: each `piece` function on a GPU, and the whole update on a CPU. By default always on
            a GPU, and on a CPU for a run of 10,000 updates or more with vision patches.
        threads: On a CPU, the thread count of an update. By default one with vision patches, and otherwise one per
            core. OMP_NUM_THREADS overrides it.
    """

    graph: bool = True
    streams: bool = True
    compile: bool | None = None
    threads: int | None = None

    def resolve_for(self, device: torch.device) -> FastPath:
        """Return the techniques that apply on `device`, with the default of `compile` resolved."""
        is_cuda = device.type == "cuda"
        should_compile = is_cuda if self.compile is None else self.compile
        return FastPath(self.graph and is_cuda, self.streams and is_cuda, should_compile)


EAGER = FastPath(graph=False, streams=False, compile=False)


def validate_fast_path(
    requested: FastPath,
    compute_gradients: Callable[[FastPath], Gradients],
    get_tolerances: Callable[[Gradients], dict[str, float]],
) -> tuple[FastPath, dict[str, str]]:
    """Return the `requested` techniques that match the eager gradients on every rank, and the errors of the others."""
    if requested == EAGER:
        return requested, {}
    reference = compute_gradients(EAGER)
    tolerances = get_tolerances(reference)

    def find_failure(fast: FastPath) -> str | None:
        try:
            failure = find_gradient_mismatch(compute_gradients(fast), reference, tolerances)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor, Triton and CUDA raise different exception types.
            failure = describe_error(error)
        return distributed.gather_first_not_none(failure)

    if not find_failure(requested):
        return requested, {}
    validated, failures = EAGER, {}
    for name in (name for name in TECHNIQUES if getattr(requested, name)):
        if failure := find_failure(candidate := replace(validated, **{name: True})):
            failures[name] = failure
        else:
            validated = candidate
    return validated, failures


def compute_relative_errors(gradients: Gradients, reference: Gradients) -> dict[str, float]:
    return {
        name: float((gradients[name].to(expected.device) - expected).norm() / (expected.norm() + NORM_EPS))
        for name, expected in reference.items()
        if expected.isfinite().all()  # Otherwise the batch is the cause, and the update will be skipped.
    }


def measure_tolerances(
    network: nn.Module, compute_gradients: Callable[[], Gradients], precision: str, reference: Gradients
) -> dict[str, float]:
    """Return each group's tolerance, from how far noise at `precision` in the weights moves it from `reference`."""
    (scale, minimum), generator = ROUNDING[precision], torch.Generator().manual_seed(0)
    with preserve_state_and_rng(network, next(network.parameters()).device):
        for parameter in network.parameters():
            parameter.detach().mul_(1 + scale * torch.randn(parameter.shape, generator=generator).to(parameter.device))
        errors = compute_relative_errors(compute_gradients(), reference)
    return {name: min(MAX_TOLERANCE, max(minimum, TOLERANCE_FACTOR * error)) for name, error in errors.items()}


def find_gradient_mismatch(gradients: Gradients, reference: Gradients, tolerances: dict[str, float]) -> str | None:
    for name, error in compute_relative_errors(gradients, reference).items():
        norm, expected_norm = float(gradients[name].norm()), float(reference[name].norm())
        if not error <= tolerances[name] or abs(norm - expected_norm) > MAX_NORM_ERROR * (expected_norm + NORM_EPS):
            return f"the gradient of {name} has a relative error of {error:.0%}"
    return None


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:200]


@contextmanager
def preserve_state_and_rng(network: nn.Module, device: torch.device) -> Iterator[Callable[[], None]]:
    """Restore the state of `network` and the RNG states on exit, and whenever the yielded function is called."""
    state = [*network.state_dict().values()]
    saved, cpu_rng_state = [tensor.clone() for tensor in state], torch.get_rng_state()
    cuda_rng_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore_state() -> None:
        for tensor, value in zip(state, saved, strict=True):
            tensor.copy_(value)
        torch.set_rng_state(cpu_rng_state)
        if cuda_rng_state is not None:
            torch.cuda.set_rng_state(cuda_rng_state, device)

    try:
        yield restore_state
    finally:
        restore_state()
