"""Transfers the distractors of observed frames onto clean ones, to make training pairs. Frames are [N, 3, H, W].

The distractors are estimated as the difference between a frame and the denoiser's output.
"""

import torch.nn.functional as F
from torch import Tensor

from lit_wm.networks.corruptions import estimate_foreground_mask, paste_where

LOOSE_THRESHOLD, STRICT_THRESHOLD, CHANGE_THRESHOLD = 0.12, 0.25, 0.12
"""On a pixel's mean absolute colour difference: two for the foreground, and one for the denoiser's change."""
MIN_OVERLAY_AREA, MAX_OVERLAY_AREA = 0.02, 0.4
"""A changed region whose fraction of the frame is in this range is treated as an occluder."""
OVERLAY_PROBABILITY, TINT_PROBABILITY = 0.8, 0.35


def transfer_distractors(clean: Tensor, distracted: Tensor, denoised: Tensor, median_colours: Tensor) -> Tensor:
    """Return each frame of `clean` with the background, the tints or the occluder of its frame in `distracted`."""
    change = distracted - denoised
    threshold_noise, tint_noise, flip_noise, overlay_noise = clean.new_empty(4, len(clean), 1, 1, 1).uniform_()
    source_mask = _dilate_mask(estimate_foreground_mask(denoised, median_colours, LOOSE_THRESHOLD))

    def compute_mean_change(mask: Tensor, *axes: int) -> Tensor:
        weight = mask.float()
        return (change * weight).sum(axes, keepdim=True) / (weight.sum(axes, keepdim=True) + 1e-3)

    background = _fill_holes(distracted, source_mask)
    background = paste_where(flip_noise < 0.5, background.flip(3), background)
    background = paste_where(tint_noise < TINT_PROBABILITY, clean + compute_mean_change(~source_mask, 3), background)
    foreground = clean + compute_mean_change(estimate_foreground_mask(denoised, median_colours, STRICT_THRESHOLD), 2, 3)
    clean_mask = estimate_foreground_mask(clean, median_colours, 0.13 + 0.06 * threshold_noise)
    composite = paste_where(clean_mask, foreground, background)

    unchanged = change.abs().mean(1, keepdim=True) <= CHANGE_THRESHOLD
    overlay_mask = _dilate_mask(~_dilate_mask(unchanged))  # Morphological opening, to remove noise and thin lines.
    area = overlay_mask.float().mean((2, 3), keepdim=True)
    use_overlay = (area > MIN_OVERLAY_AREA) & (area < MAX_OVERLAY_AREA) & (overlay_noise < OVERLAY_PROBABILITY)
    return paste_where(use_overlay, paste_where(overlay_mask, distracted, clean), composite).clamp_(-0.5, 0.5)


def _dilate_mask(mask: Tensor) -> Tensor:
    """Return the boolean `mask` dilated by a 3x3 square."""
    padded = F.pad(mask, (1, 1, 1, 1))
    rows = padded[:, :, :-2] | padded[:, :, 1:-1] | padded[:, :, 2:]
    return rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]


def _fill_holes(frames: Tensor, holes: Tensor) -> Tensor:
    """Return `frames` with the pixels in the mask `holes` copied from shifted positions in the same frame."""
    height, width = frames.shape[2:]
    for shift in ((0, width // 2), (0, width // 4), (height // 2, 0)):
        frames, holes = paste_where(holes, frames.roll(shift, (2, 3)), frames), holes & holes.roll(shift, (2, 3))
    return frames
