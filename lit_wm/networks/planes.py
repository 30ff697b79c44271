"""The pixels of an image loss, laid out so that each channel of each patch is one contiguous plane.

Elementwise kernels vectorise along the innermost axis, which has only 3 values in an image [..., H, W, 3].
"""

import math
from typing import NamedTuple, Self

import torch
from einops import rearrange
from torch import Tensor

from lit_wm.networks.conv import Shape


class PlaneLayout(NamedTuple):
    """Planes are [..., patches, C, pixels of a patch]. `patch_shape` must divide `frame_shape`."""

    frame_shape: Shape
    patch_shape: Shape
    indices: Tensor | None = None
    """The indices of the sampled pixels in each patch, or None for all pixels."""

    @property
    def stride(self) -> int:
        """The number of image pixels per sampled pixel."""
        return 1 if self.indices is None else math.prod(self.patch_shape) // len(self.indices)

    def sample_pixels(self, stride: int, device: torch.device) -> Self:
        """Return a layout with one random pixel in every `stride`, which is reduced until it divides the patch size."""
        pixel_count = math.prod(self.patch_shape)
        stride = max(length for length in range(1, stride + 1) if pixel_count % length == 0)
        if stride == 1:
            return self
        starts = torch.arange(0, pixel_count, stride, device=device)
        return self._replace(indices=starts + torch.randint(stride, starts.shape, device=device))

    def select_pixels(self, values: Tensor, axis: int = -1) -> Tensor:
        """Return the entries of `values` at `indices` along `axis`, which spans all the pixels of a patch."""
        return values if self.indices is None else values.index_select(axis, self.indices)

    def to_planes(self, images: Tensor) -> Tensor:
        """Return the planes of `images` [..., H, W, C]."""
        height, width = self.patch_shape
        planes = rearrange(images, "... (h i) (w j) c -> ... (h w) c (i j)", i=height, j=width)
        return planes.contiguous() if self.indices is None else planes[..., self.indices]

    def to_images(self, planes: Tensor) -> Tensor:
        """Return the images [..., H, W, C] of `planes`. Each sampled pixel is repeated `stride` times."""
        height = self.patch_shape[0]
        filled = planes[..., None].expand(*planes.shape, self.stride).flatten(-2)
        return rearrange(filled, "... (h w) c (i j) -> ... (h i) (w j) c", h=self.frame_shape[0] // height, i=height)
