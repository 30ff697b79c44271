"""Image augmentation that a CUDA graph can capture."""

import torch
from torch import Tensor

MAX_SHIFT_FRACTION = 4 / 64
GAIN_STD = 0.05


def augment_images(images: Tensor) -> Tensor:
    """Return `images` [N, H, W, C], each with a random shift of up to H / 16 (edge-padded) and brightness gain."""
    count, size, device = len(images), images.shape[1], images.device
    max_shift = round(MAX_SHIFT_FRACTION * size)
    shifts = torch.randint(-max_shift, max_shift + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + shifts).clamp(0, size - 1)
    shifted = images[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return shifted * (1 + GAIN_STD * torch.randn(count, 1, 1, 1, device=device).clamp(-2, 2))
