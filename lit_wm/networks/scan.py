"""Linear layers inside a loop over time, with their weight gradients moved out of it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Affine(NamedTuple):
    """A linear layer at one time step. `offset` is its bias plus any term computed before the loop."""

    weight: Tensor
    offset: Tensor

    def apply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + self.offset


class ScanLinear:
    """Holds in `steps` one `Affine` for each of the `offsets` [T, B, out]. Append each step's input to `inputs`.

    Autograd would compute and accumulate a small weight gradient at every step. Here the steps use a detached
    `weight`, and its gradient is one matrix product of all the inputs with the gradients of `offsets`.
    """

    def __init__(self, weight: Tensor, offsets: Tensor) -> None:
        self.inputs: list[Tensor] = []
        tracked_offsets = _WeightGradient.apply(weight, offsets, self.inputs)
        self.steps = [Affine(weight.detach(), offset) for offset in tracked_offsets.unbind()]


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, offsets: Tensor, inputs: list[Tensor]) -> Tensor:
        ctx.inputs = inputs
        return offsets.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:  # type: ignore[override]
        weight_gradient = gradient.flatten(0, 1).T @ torch.cat(ctx.inputs) if ctx.needs_input_grad[0] else None
        return weight_gradient, gradient, None
