"""Dreamer's image encoder and decoder. Images are [..., H, W, C], in [-0.5, 0.5]."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from lit_wm.networks.dense import NormedSiLU, align_width, init_glorot

DECODER_KERNELS = {16: (6,), 32: (5, 6), 64: (5, 5, 6), 128: (5, 5, 5, 6)}
"""For each standard size, the sizes of the stride-2 kernels from 1x1 up to the last layer, whose size is always 6."""

Shape = tuple[int, int]
"""A frame's height and width."""


def get_standard_size(shape: Shape) -> int:
    """Return the largest standard size that fits in `shape`, which determines the number of layers."""
    return max(size for size in DECODER_KERNELS if size <= min(shape))


def count_cells(shape: Shape, side: int) -> Shape:
    """Return the numbers of rows and columns of `side` x `side` cells that cover `shape`."""
    return -(-shape[0] // side), -(-shape[1] // side)


def pad_to_cells(images: Tensor, side: int) -> Tensor:
    below, right = (-length % side for length in images.shape[-3:-1])
    return F.pad(images, (0, 0, 0, right, 0, below)) if below or right else images


def crop_images(images: Tensor, shape: Shape) -> Tensor:
    return images if images.shape[-3:-1] == shape else images[..., : shape[0], : shape[1], :]


def resize_images(images: Tensor, shape: Shape) -> Tensor:
    """Return the floating-point `images` [N, H, W, C], resized bilinearly to `shape`."""
    if images.shape[1:3] == shape:
        return images
    is_downsampling = shape[0] < images.shape[1] or shape[1] < images.shape[2]
    return F.interpolate(images.movedim(-1, 1), shape, mode="bilinear", antialias=is_downsampling).movedim(1, -1)


def to_pixels(image: Tensor) -> Tensor:
    """Return a uint8 `image` as floats in [-0.5, 0.5], and a floating-point one unchanged."""
    return image if image.is_floating_point() else image.float().div_(255).sub_(0.5)


def to_uint8_image(pixels: Tensor) -> Tensor:
    return (255 * (pixels + 0.5)).round().to(torch.uint8)


def unpack_blocks(blocks: Tensor, channels: int, side: int = 2) -> Tensor:
    """Return `blocks` [N, side * side * channels or more, H, W] as images [N, side * H, side * W, `channels`]."""
    # Sliced after the permutation, so that the gradient is also channels-last.
    values = blocks.permute(0, 2, 3, 1)[..., : side * side * channels]
    return rearrange(values, "n h w (i j c) -> n (h i) (w j) c", i=side, j=side)


def _list_channel_counts(image_size: int, depth: int) -> list[int]:
    return [depth * 2**level for level in range(len(DECODER_KERNELS[image_size]) + 1)]


class Encoder(nn.Module):
    """4x4 convolutions of stride 2, down to 2x2 at a standard size."""

    def __init__(self, shape: Shape, depth: int, normed: bool = False) -> None:
        super().__init__()
        image_size = get_standard_size(shape)
        self.stride = image_size // 4
        channels = _list_channel_counts(image_size, depth)
        self.embedding_size = math.prod(n - 2 for n in count_cells(shape, self.stride)) * channels[-1]
        self.activation = NormedSiLU(images=True) if normed else nn.ReLU()
        # The first layer is computed as a 2x2 one on 2x2 pixel blocks: 3 channels underutilise tensor cores.
        self.first = nn.Conv2d(12, depth, 2)
        self.rest = nn.ModuleList(nn.Conv2d(c, 2 * c, 4, 2) for c in channels[:-1])
        init_glorot(self)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        padded = pad_to_cells(pixels, self.stride).flatten(0, -4)
        blocks = rearrange(padded, "n (h i) (w j) c -> n h w (i j c)", i=2, j=2)
        x = F.pad(blocks, (0, 4)).permute(0, 3, 1, 2)
        x = self.activation(F.conv2d(x, F.pad(self.first.weight, (0, 0, 0, 0, 0, 4)), self.first.bias))
        for layer in self.rest:
            x = self.activation(layer(x))
        return x.permute(0, 2, 3, 1).flatten(1).unflatten(0, pixels.shape[:-3])


class Decoder(nn.Module):
    """Transposed convolutions of stride 2, with the first and the last in faster, equivalent forms."""

    def __init__(self, feature_size: int, shape: Shape, depth: int, out_channels: int, normed: bool = False) -> None:
        super().__init__()
        self.activation = NormedSiLU(images=True) if normed else nn.ReLU()
        self.shape, self.out_channels, image_size = shape, out_channels, get_standard_size(shape)
        side, *kernels = DECODER_KERNELS[image_size]
        extra_cells = count_cells((shape[0] - image_size, shape[1] - image_size), 2 ** (len(kernels) + 1))
        self.start = side + extra_cells[0], side + extra_cells[1]
        channels = _list_channel_counts(image_size, depth)[-2::-1]
        self.project = nn.Linear(feature_size, 8 * channels[0])
        # From 1x1, a transposed convolution is a matrix product.
        self.first = nn.Linear(self.project.out_features, math.prod(self.start) * channels[0])
        self.middle = nn.ModuleList(
            nn.ConvTranspose2d(c, c // 2, kernel, 2) for c, kernel in zip(channels[:-1], kernels, strict=True)
        )
        # A transposed 6x6 layer is a 3x3 one that writes 2x2 pixel blocks.
        self.last = nn.Conv2d(depth, align_width(4 * out_channels), 3, padding=2)
        init_glorot(self)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, feature: Tensor) -> Tensor:
        x = self.first(self.project(feature.flatten(0, -2)))
        x = self.activation(rearrange(x, "n (h w c) -> n c h w", h=self.start[0], w=self.start[1]))
        for layer in self.middle:
            x = self.activation(layer(x))
        images = crop_images(unpack_blocks(self.last(x), self.out_channels), self.shape)
        return images.unflatten(0, feature.shape[:-1]).float()
