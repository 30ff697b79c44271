"""Generic corruptions of clean frames in [-0.5, 0.5]. They need no masks, assets or distractor.

Frames are planar, [N, 3, H, W], because a CPU broadcasts slowly along an innermost axis of 3.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CLUTTER_BOX_COUNT = 6
CLUTTER_PERIOD, WARP_PERIOD = 2, 5
"""These expensive corruptions apply to every n-th frame. The periods are coprime, so that they are independent."""


def compute_row_median_colours(frames: Tensor) -> Tensor:
    """Return the median colour [3, H, 1] of each pixel row of `frames`, which estimates the background."""
    return frames.movedim(0, 2).flatten(2).median(2, keepdim=True).values


def estimate_foreground_mask(frames: Tensor, median_colours: Tensor, threshold: Tensor | float) -> Tensor:
    """Return a mask [N, 1, H, W] of where `frames` differ from `median_colours` by more than `threshold`."""
    return (frames - median_colours).abs_().mean(1, keepdim=True) > threshold


def paste_where(mask: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Return `source` where the boolean `mask` is set and `target` elsewhere, faster on a CPU than `torch.where`."""
    return torch.lerp(target, source, mask.to(target.dtype))


def corrupt_frames(frames: Tensor, median_colours: Tensor) -> Tensor:
    """Return `frames`, each with a random combination of recolouring, clutter, lighting, a warp and a cut-out."""
    sampler = _FrameSampler(frames)
    foreground = estimate_foreground_mask(frames, median_colours, 0.13 + 0.08 * sampler.sample_uniform())
    foreground_tint = 0.2 * sampler.sample_normal(3)
    background_tint = sampler.enlarge_grid(0.2 * sampler.sample_normal(3) + 0.3 * sampler.sample_colours(3, 1))
    image = frames + sampler.sample_bernoulli(0.3) * paste_where(foreground, foreground_tint, background_tint)
    cluttered, warped = slice(None, None, CLUTTER_PERIOD), slice(1, None, WARP_PERIOD)
    image[cluttered] = paste_where(foreground[cluttered], image[cluttered], _sample_clutter(image[cluttered]))
    gain = sampler.enlarge_grid(1 + sampler.sample_bernoulli(0.3) * 0.5 * sampler.sample_colours(2, 2))
    image = gain.mul_(image + 0.5).sub_(0.5).clamp_(-0.5, 0.5)
    image[warped] = _warp_image(image[warped])
    has_cut_out = sampler.sample_bernoulli(0.3)
    cut_out = has_cut_out & sampler.sample_box_mask(0.1 + 0.25 * sampler.sample_uniform(2), angle_range=0)
    return paste_where(cut_out, sampler.sample_colours(1, 1), image).clamp_(-0.5, 0.5)


class _FrameSampler:
    """Samples random values for each frame, in shapes that broadcast against `frames`."""

    def __init__(self, frames: Tensor) -> None:
        self.frame_count, self.size, self.device = len(frames), frames.shape[2:], frames.device

    def sample_uniform(self, channels: int = 1, rows: int = 1, columns: int = 1) -> Tensor:
        return torch.rand(self.frame_count, channels, rows, columns, device=self.device)

    def sample_normal(self, channels: int) -> Tensor:
        return torch.randn(self.frame_count, channels, 1, 1, device=self.device)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return self.sample_uniform() < probability

    def sample_colours(self, rows: int, columns: int) -> Tensor:
        """Return colours [N, 3, `rows`, `columns`], with a random saturation for each frame."""
        grey = self.sample_uniform(1, rows, columns) - 0.5
        return grey + 0.8 * self.sample_uniform() * (self.sample_uniform(3, rows, columns) - 0.5)

    def enlarge_grid(self, grid: Tensor) -> Tensor:
        """Return `grid` [N, C, rows, columns] interpolated bilinearly to the frame size, as two matrix products."""
        vertical, horizontal = (
            F.interpolate(torch.eye(count, device=self.device)[None], side, mode="linear")[0]
            for count, side in zip(grid.shape[2:], self.size, strict=True)
        )
        return (grid.mT @ vertical).mT @ horizontal

    def compute_offsets(self, centre: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets x [N, 1, 1, W] and y [N, 1, H, 1] from `centre` [N, 2, 1, 1], in fractions of a frame."""
        rows, columns = ((torch.arange(side, device=self.device) + 0.5) / side for side in self.size)
        return columns - centre[:, :1], rows[:, None] - centre[:, 1:]

    def sample_box_mask(self, half_sides: Tensor, angle_range: Tensor | float) -> Tensor:
        offsets = self.compute_offsets(self.sample_uniform(2))
        x, y = _rotate_points(*offsets, angle_range * (self.sample_uniform() - 0.5))
        return torch.maximum(x.abs_().sub_(half_sides[:, :1]), y.abs_().sub_(half_sides[:, 1:])) < 0


def _rotate_points(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()


def _sample_clutter(frames: Tensor) -> Tensor:
    """Return random backgrounds with the shape of `frames`."""
    sampler = _FrameSampler(frames)
    image = 0.6 * sampler.sample_colours(1, 1)
    for side in (3, 8, 24):
        image = sampler.enlarge_grid(0.5 * sampler.sample_uniform() * sampler.sample_colours(side, side)).add_(image)
    for _ in range(CLUTTER_BOX_COUNT):
        half_sides = 0.01 + 0.4 * sampler.sample_uniform(2) ** 2
        inside = sampler.sample_box_mask(half_sides, angle_range=3 * sampler.sample_bernoulli(0.5)).float()
        image.mul_(1 - 0.7 * inside).addcmul_(inside, sampler.sample_colours(1, 1))
    return image


def _warp_image(image: Tensor) -> Tensor:
    """Return `image` with a small random translation, rotation and zoom."""
    sampler = _FrameSampler(image)
    shift_x, shift_y, angle, zoom = (2 * sampler.sample_uniform(4) - 1).chunk(4, 1)
    x, y = _rotate_points(*sampler.compute_offsets(image.new_full((1, 2, 1, 1), 0.5)), 0.15 * angle)
    grid = 2 * (1 + 0.08 * zoom) * torch.cat([x + 0.05 * shift_x, y + 0.05 * shift_y], 1)
    return F.grid_sample(image, grid.movedim(1, -1), padding_mode="border", align_corners=False)
