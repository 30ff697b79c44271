"""Applies a denoiser to frames [N, H, W, 3] of any size, and keeps the detail that its own resolution would lose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_wm.networks.conv import Shape, resize_images
from lit_wm.networks.denoisers import Denoiser

KEEP_DETAIL_BELOW, DROP_DETAIL_ABOVE = 0.08, 0.16
"""Thresholds on the unexplained change to a pixel. Between them, its fine detail is attenuated linearly."""
GAIN_GRID = 4, 4
MIN_GAIN, MAX_GAIN = 0.25, 4.0
"""The gains that count as a change of light. Detail fades out between `MIN_GAIN` and half of it."""
GAIN_PRIOR_VARIANCE = 1e-4
"""In a region whose pixels vary less than this, the gain tends to that of the whole frame."""


def denoise_views(denoiser: Denoiser, views: Sequence[Tensor]) -> list[Tensor]:
    """Return denoised `views`, which are one batch of frames for each camera, at their own sizes."""
    resized = resize_views(views, denoiser.camera_shape)
    return restore_views(views, resized, denoiser(resized))


def resize_views(views: Sequence[Tensor], camera_shape: Shape) -> Tensor:
    """Return `views` resized to `camera_shape` and concatenated along W, as a denoiser takes them."""
    return torch.cat([resize_images(view, camera_shape) for view in views], 2)


def restore_views(views: Sequence[Tensor], resized: Tensor, denoised: Tensor) -> list[Tensor]:
    """Return `denoised`, a denoiser's output for `resized`, as views with the sizes and the detail of `views`."""
    by_camera = zip(views, resized.chunk(len(views), 2), denoised.chunk(len(views), 2), strict=True)
    return [_restore_detail(*images).clamp(-0.5, 0.5) for images in by_camera]


def _restore_detail(view: Tensor, resized: Tensor, denoised: Tensor) -> Tensor:
    """Return `denoised` at the size of `view`, with the detail of `view` where a pixel is unchanged or only relit."""
    if view.shape == resized.shape:
        return denoised
    unchanged, shape = _compute_detail_weight(denoised - resized), (view.shape[1], view.shape[2])
    gain = unchanged + (1 - unchanged) * _estimate_light_gain(resized, denoised)
    # At a gain of 1 this adds the denoiser's change to the view, and at 0 it replaces the view.
    return torch.addcmul(resize_images(denoised - gain * resized, shape), resize_images(gain, shape), view)


def _compute_detail_weight(change: Tensor) -> Tensor:
    largest = change.abs().amax(-1, keepdim=True)
    return ((DROP_DETAIL_ABOVE - largest) / (DROP_DETAIL_ABOVE - KEEP_DETAIL_BELOW)).clamp(0, 1)


def _estimate_light_gain(image: Tensor, denoised: Tensor) -> Tensor:
    """Return each channel's slope in a smooth local regression of `denoised` on `image`, or 0 where it fits poorly."""
    products = torch.cat([image, denoised, image**2, denoised**2, image * denoised], -1)
    local_moments = resize_images(resize_images(products, GAIN_GRID), (image.shape[1], image.shape[2]))
    gain = torch.zeros_like(image[:, :1, :1])
    for moments in (products.mean((1, 2), keepdim=True), local_moments):
        mean, denoised_mean, square, denoised_square, product = moments.chunk(5, -1)
        covariance, variance = product - mean * denoised_mean, square - mean**2
        slope = ((covariance + GAIN_PRIOR_VARIANCE * gain) / (variance + GAIN_PRIOR_VARIANCE)).clamp(0.0, MAX_GAIN)
        residual_variance = denoised_square - denoised_mean**2 - slope * (2 * covariance - slope * variance)
        gain = slope * _compute_detail_weight(2 * residual_variance.clamp(min=0).sqrt())
    residual = denoised - denoised_mean - slope * (image - mean)
    return gain * _compute_detail_weight(residual) * (2 * slope / MIN_GAIN - 1).clamp(0, 1)
