"""An encoder and a decoder made of matrix products, which a CPU computes far faster than narrow convolutions.

Images are [..., H, W, C], in [-0.5, 0.5]. At each standard size, a frame is cut into the same grid of patches.
"""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from lit_wm.networks.conv import Shape, count_cells, crop_images, get_standard_size, pad_to_cells
from lit_wm.networks.dense import NormedSiLU, init_glorot
from lit_wm.networks.planes import PlaneLayout

GRID = 8
UNITS_PER_CHANNEL = 16
INPUT_GAIN, OUTPUT_GAIN = 4.0, 0.3
"""Frames vary far less than the unit variance that Glorot's initialisation assumes."""


def _make_hidden_layers(inputs: int, depth: int, normed: bool) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, UNITS_PER_CHANNEL * depth), NormedSiLU() if normed else nn.ELU())


def _from_patches(patches: Tensor, side: int, shape: Shape) -> Tensor:
    row_count = count_cells(shape, side)[0]
    return crop_images(rearrange(patches, "... (h w) (i j c) -> ... (h i) (w j) c", h=row_count, i=side, j=side), shape)


class PatchEncoder(nn.Module):
    """One layer maps each patch to `depth` channels, and a second maps all the patches to the embedding.

    The mean of the training frames is subtracted from the input, so that a static background does not dominate.
    """

    mean_frame: Tensor
    batches: Tensor

    def __init__(self, shape: Shape, depth: int, normed: bool = False) -> None:
        super().__init__()
        self.embedding_size = UNITS_PER_CHANNEL * depth
        self.shape, self.side = shape, get_standard_size(shape) // GRID
        self.each = nn.Linear(3 * self.side**2, depth)
        self.whole = _make_hidden_layers(math.prod(count_cells(shape, self.side)) * depth, depth, normed)
        init_glorot(self)
        self.register_buffer("mean_frame", torch.zeros(*shape, 3))
        self.register_buffer("batches", torch.zeros(1))

    def forward(self, image: Tensor) -> Tensor:
        """Return the embedding of `image`, which may also be uint8: its scale is then folded into the weights."""
        scale, offset = (1.0, 0.0) if image.is_floating_point() else (255.0, 127.5)
        patches, mean = self._to_patches(image).float(), self._to_patches(scale * self.mean_frame + offset)
        centred = patches - mean if image.is_floating_point() else patches.sub_(mean)
        if self.training and torch.is_grad_enabled() and self.each.weight.requires_grad:
            deviation = _from_patches(centred.detach().flatten(0, -3).mean(0), self.side, self.shape)
            self.batches += 1
            self.mean_frame += deviation / (scale * self.batches)
        channels = F.linear(centred, INPUT_GAIN / scale * self.each.weight, self.each.bias)
        return self.whole(F.relu(channels).flatten(-2))

    def _to_patches(self, image: Tensor) -> Tensor:
        padded = pad_to_cells(image, self.side)
        return rearrange(padded, "... (h i) (w j) c -> ... (h w) (i j c)", i=self.side, j=self.side)


class PatchDecoder(nn.Module):
    """The layers of `PatchEncoder` in reverse order."""

    def __init__(self, feature_size: int, shape: Shape, depth: int, out_channels: int, normed: bool = False) -> None:
        super().__init__()
        self.shape, self.side = shape, get_standard_size(shape) // GRID
        self.grid = count_cells(shape, self.side)
        self.hidden = _make_hidden_layers(feature_size, depth, normed)
        self.whole = nn.Linear(UNITS_PER_CHANNEL * depth, math.prod(self.grid) * depth)
        self.each = nn.Linear(depth, out_channels * self.side**2)
        init_glorot(self)
        self.each.weight.data *= OUTPUT_GAIN

    def forward(self, feature: Tensor) -> Tensor:
        return _from_patches(self.each(self._decode_patches(feature)), self.side, self.shape).float()

    def decode_planes(
        self, feature: Tensor, layout: PlaneLayout, mask_weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Implement `Branch.decode_planes`. The last layer computes only the pixels of `layout`, in its order."""
        patches = self._decode_patches(feature)
        weight, bias = (  # [C, pixels, depth] and [C, pixels]
            layout.select_pixels(parameter.unflatten(0, (self.side**2, -1)), 0).transpose(0, 1)
            for parameter in (self.each.weight, self.each.bias)
        )
        colours = F.linear(patches, weight[:3].flatten(0, 1), bias[:3].flatten()).unflatten(-1, (3, -1)).float()
        if mask_weight is None:
            return colours, None
        mask_layer = (mask_weight[:, None, None] * weight[3:]).sum(0), (mask_weight[:, None] * bias[3:]).sum(0)
        return colours, F.linear(patches, *mask_layer)[..., None, :].float()

    def _decode_patches(self, feature: Tensor) -> Tensor:
        return F.relu(self.whole(self.hidden(feature))).unflatten(-1, (math.prod(self.grid), -1))
