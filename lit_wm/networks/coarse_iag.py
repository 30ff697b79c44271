"""An implicit action generator on blurred frames, which is not in the AD3 paper. Images are [N, 3, H, W] in [0, 1].

Thin limbs move by whole pixels between frames, so a sharp frame difference carries little motion information. A blurred
one is nearly linear in the motion, so a code that is uncorrelated with the agent's actions does not encode that motion.

Dense networks learn the appearance of a recurring distractor, such as a twin. Unseen video has no recurring appearance,
so a global optical flow encodes its camera motion.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STATE_SIDE, DENSE_SIDE, WIDTH = 16, 8, 128
DENSE_SIZE = 3 * DENSE_SIDE**2
FLOW_SIZE = 2 * 4
"""A horizontal and a vertical displacement at each corner of the frame."""
TYPICAL_CHANGE, TYPICAL_FLOW = 0.02, 1 / 32
"""Between consecutive frames: a blurred pixel's change, and the displacement as a fraction of the frame's side."""
LOSS_GAIN = 40.0
"""Scales the loss so that both generators can use the same weight for the independence penalty."""


def _blur_images(images: Tensor, side: int) -> Tensor:
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear", antialias=True)


class Blur(nn.Module):
    """The encoder. It has no weights, so the state cannot collapse."""

    def forward(self, images: Tensor) -> Tensor:
        return _blur_images(images, STATE_SIDE).contiguous()


def _make_interpolation_matrix(source_side: int, reference: Tensor) -> Tensor:
    """Return linear interpolation as a matrix [`source_side`, `reference` side]: a fast, deterministic backward."""
    return F.interpolate(torch.eye(source_side, device=reference.device)[None], reference.shape[-1], mode="linear")[0]


def _upsample_grid(grid: Tensor, reference: Tensor) -> Tensor:
    interpolation = _make_interpolation_matrix(grid.shape[-1], reference)
    return (interpolation.T @ (grid @ interpolation)).float()


def _compute_image_gradients(images: Tensor) -> Tensor:
    """Return [N, 2, 3, H, W]: the change in `images` under a rightward and a downward flow of `TYPICAL_FLOW`."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    right, down = padded[..., 1:-1, :-2] - padded[..., 1:-1, 2:], padded[..., :-2, 1:-1] - padded[..., 2:, 1:-1]
    return torch.stack([right, down], 1) * (TYPICAL_FLOW * images.shape[-1] / 2)


def _warp_images(images: Tensor, flow: Tensor) -> Tensor:
    side = images.shape[-1]
    centres = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    sources = torch.stack(torch.meshgrid(centres, centres, indexing="xy")) - 2 * TYPICAL_FLOW * flow
    return F.grid_sample(images, sources.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def measure_flow(before: Tensor, after: Tensor) -> Tensor:
    """Return the least-squares flow [N, FLOW_SIZE] per quadrant, damped where it fits poorly, as at a scene cut."""
    gradients, change = _compute_image_gradients((before + after) / 2), (after - before)[:, None]
    correlation, gradient_energy, change_energy = (
        F.avg_pool2d(product.sum(2), before.shape[-1] // 2) for product in (gradients * change, gradients**2, change**2)
    )
    return (correlation / (gradient_energy + change_energy / 4 + 2.5e-4)).flatten(1)


class _StateProjection(nn.Sequential):
    def __init__(self, outputs: int) -> None:
        centring = nn.BatchNorm1d(DENSE_SIZE, eps=TYPICAL_CHANGE**2, affine=False)
        super().__init__(centring, nn.Linear(DENSE_SIZE, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs, bias=False))

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(_blur_images(_blur_images(images, STATE_SIDE), DENSE_SIDE).flatten(1))


class TAID(nn.Module):
    """Encodes the change in a few learnt coordinates of the state, and the optical flow.

    It ignores `actions`, with which it could encode the agent's motion and still cancel the correlation.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.coordinates = _StateProjection(outputs)
        flow_norm = nn.BatchNorm1d(FLOW_SIZE, affine=False)
        self.from_flow = nn.Sequential(flow_norm, nn.Linear(FLOW_SIZE, outputs, bias=False))

    def forward(self, state: Tensor, actions: Tensor, next_state: Tensor) -> Tensor:
        before, after = self.coordinates(torch.cat([state, next_state])).float().chunk(2)
        return after - before + 0.1 * self.from_flow(measure_flow(state, next_state))  # Similar initial scales.


class FIAD(nn.Module):
    """Predicts a change that is linear in the actions, with state-dependent gains. It also accepts larger images."""

    def __init__(self, actions_size: int) -> None:
        super().__init__()
        self.from_state, self.from_actions = _StateProjection(2 * WIDTH), nn.Linear(actions_size, WIDTH)
        self.change, self.flow = nn.Linear(WIDTH, DENSE_SIZE), nn.Linear(actions_size, FLOW_SIZE)
        for parameter in self.flow.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor, actions: Tensor) -> Tensor:
        gain, drift = self.from_state(images).chunk(2, -1)
        change = self.change((1 + gain.tanh()) * self.from_actions(actions) + drift)
        change = TYPICAL_CHANGE * _upsample_grid(change.unflatten(1, (3, DENSE_SIDE, DENSE_SIDE)), images)
        flow = _upsample_grid(self.flow(actions).unflatten(1, (2, 2, 2)), images)
        if self.training:  # To first order, since the warp has no deterministic gradient on a GPU.
            return images + (_compute_image_gradients(images) * flow[:, :, None]).sum(1) + change
        return _warp_images(images, flow) + change


def compute_change_loss(predicted: Tensor, before: Tensor, after: Tensor, valid: Tensor) -> Tensor:
    """Return the RMS error of `predicted`, relative to the batch's change. Unlike in an MSE, no scene cut dominates."""
    error, change = (((estimate - after) ** 2).flatten(1).mean(-1) for estimate in (predicted, before))
    return LOSS_GAIN * ((error / ((change * valid).mean() + 1e-8) + 0.1).sqrt() * valid).mean()
