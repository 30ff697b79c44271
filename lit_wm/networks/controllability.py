"""The pixels that the agent's actions affect."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_wm.networks.conv import Shape, get_standard_size

RATE = 0.005
"""The weight of each batch in the moving average of the covariance."""


class ControllabilityMap(nn.Module):
    """Tracks the covariance of each pixel's change with the preceding action."""

    covariance: Tensor

    def __init__(self, shape: Shape, action_size: int) -> None:
        super().__init__()
        self.radius = max(1, get_standard_size(shape) // 32)
        self.register_buffer("covariance", torch.zeros(action_size, *shape, 3))

    @torch.no_grad()
    def update_covariance(self, image: Tensor, action: Tensor, is_first: Tensor) -> None:
        """Update the moving average from the sequences `image`, `action` and `is_first`, each [T, B, ...]."""
        if not self.training:
            return
        centred = (action[1:] - action[1:].mean((0, 1))) * ~is_first[1:, :, None]
        # Summation by parts: the difference over time moves from the frames to the far smaller actions.
        weights = -F.pad(centred, (0, 0, 0, 0, 1, 1)).diff(dim=0) / (1 if image.is_floating_point() else 255)
        with torch.autocast(image.device.type, enabled=False):
            estimate = weights.flatten(0, 1).T @ image.flatten(0, 1).flatten(1).float() / centred.shape[:2].numel()
        self.covariance.lerp_(estimate.view_as(self.covariance).float().nan_to_num(0, 0, 0), RATE)

    def forward(self) -> Tensor:
        """Return a map [H, W]: near 1 where the squared covariance is far above its mean, and near 0 far below it."""
        energy = self.covariance.square().sum((0, 3))[None]
        energy = F.avg_pool2d(energy, 2 * self.radius + 1, 1, self.radius, count_include_pad=False)[0] + 1e-20
        return energy / (energy + energy.mean())
