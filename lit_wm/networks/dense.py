"""Fully connected networks, and the initialisation and activation that the world model shares."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-3


def align_width(width: int) -> int:
    """Return `width` rounded up to a multiple of 8, which tensor cores require."""
    return -(-width // 8) * 8


def init_glorot(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def apply_layer_norm(x: Tensor) -> Tensor:
    """Return `x` normalised without affine weights, so that a recurrent loop accumulates no gradients for them."""
    return F.layer_norm(x, x.shape[-1:], eps=NORM_EPS)


class NormedSiLU(nn.Module):
    """DreamerV3's activation, over the features of [..., F], or the channels of images [N, C, H, W]."""

    def __init__(self, images: bool = False) -> None:
        super().__init__()
        self.axis = 1 if images else -1

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(apply_layer_norm(x.movedim(self.axis, -1))).movedim(-1, self.axis)


class MLP(nn.Module):
    """A perceptron with `depth` hidden layers and an fp32 output."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int, normed: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        sizes, activation = [inputs] + [width] * depth, NormedSiLU if normed else nn.ELU
        hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, align_width(outputs)))
        init_glorot(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[..., : self.outputs].float()
