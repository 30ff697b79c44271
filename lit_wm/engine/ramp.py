"""A linear schedule that a CUDA graph can capture."""

import torch
from torch import Tensor, nn


class Ramp(nn.Module):
    """Rises from 0 to 1 over `length` training calls, or stays at 0 without a `length`. It counts on the device."""

    calls: Tensor

    def __init__(self, length: int | None) -> None:
        super().__init__()
        self._rate = 1 / length if length else 0
        self.register_buffer("calls", torch.zeros(1))

    def forward(self) -> Tensor:
        level = (self._rate * self.calls[0]).clamp(max=1)
        self.calls.add_(float(self.training))
        return level
