"""Information bottlenecks for implicit actions. Each takes the TAID's raw outputs [N, inputs]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_wm.networks.latent import sample_one_hot

CODEBOOK_SIZE = 20


class Code(NamedTuple):
    value: Tensor
    """[N, size], with straight-through gradients."""
    expectation: Tensor
    """`value` before sampling or quantisation."""
    loss: Tensor


class Categorical(nn.Module):
    """`d` one-hot variables of `d` classes."""

    dtype = torch.uint8

    def __init__(self, d: int) -> None:
        super().__init__()
        self.d, self.inputs, self.size = d, d * d, d * d

    def forward(self, raw: Tensor, gumbel: Tensor) -> Code:
        probabilities = raw.unflatten(-1, (self.d, self.d)).softmax(-1)
        value = sample_one_hot(probabilities, gumbel.view_as(probabilities))
        return Code(value.flatten(1), probabilities.flatten(1), raw.new_zeros(()))


class VectorQuantiser(nn.Module):
    """Quantises to the nearest of `CODEBOOK_SIZE` learnt vectors of size `d`."""

    dtype = torch.float32

    def __init__(self, d: int) -> None:
        super().__init__()
        self.inputs = self.size = d
        self.norm = nn.BatchNorm1d(d, affine=False)
        self.codebook = nn.Parameter(torch.randn(CODEBOOK_SIZE, d))

    def forward(self, raw: Tensor, gumbel: Tensor) -> Code:
        vector = self.norm(raw)
        nearest = self.codebook[((vector[:, None] - self.codebook) ** 2).sum(-1).argmin(-1)]
        loss = ((nearest - vector.detach()) ** 2 + (nearest.detach() - vector) ** 2).mean()
        return Code(nearest.detach() + (vector - vector.detach()), vector, loss)


class FiniteScalarQuantiser(nn.Module):
    """`d` scalars, each rounded to one of `d` levels in [-1, 1]. Unlike classes, the levels are ordered."""

    dtype = torch.float32

    def __init__(self, d: int) -> None:
        super().__init__()
        self.inputs = self.size = d
        self.norm = nn.BatchNorm1d(d, affine=False)

    def forward(self, raw: Tensor, gumbel: Tensor) -> Code:
        vector, half_range = torch.tanh(self.norm(raw) / 1.5), (self.size - 1) / 2
        rounded = ((vector.detach() + 1) * half_range).round() / half_range - 1
        return Code(rounded + (vector - vector.detach()), vector, raw.new_zeros(()))


BOTTLENECKS: dict[str, Any] = {"categorical": Categorical, "vq": VectorQuantiser, "levels": FiniteScalarQuantiser}
