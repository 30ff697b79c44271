"""The networks of AD3's implicit action generator. Images are [N, 3, H, W] in [0, 1]; states are 4x4."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STATE_SIDE = 4


def _count_stages(image_size: int) -> int:
    return (image_size // STATE_SIDE).bit_length() - 1


def _make_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def _make_upsampling_block(channels: int) -> nn.Sequential:
    layer = nn.ConvTranspose2d(channels, channels, 3, 2, padding=1, output_padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU())


def _tile_vector(vector: Tensor) -> Tensor:
    tiled = vector[:, :, None, None].expand(-1, -1, STATE_SIDE, STATE_SIDE)
    return tiled.contiguous(memory_format=torch.channels_last)


class Residual(nn.Module):
    def __init__(self, channels: int, widen_to: int | None = None) -> None:
        """With `widen_to`, the block also halves the resolution."""
        super().__init__()
        outputs, stride = (widen_to, 2) if widen_to else (channels, 1)
        self.shortcut = _make_conv(channels, outputs, stride) if widen_to else nn.Identity()
        first = _make_conv(channels, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU()
        self.path = nn.Sequential(*first, _make_conv(outputs, outputs), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.path(x))


def make_state_encoder(image_size: int, channels: int) -> nn.Sequential:
    half_channels = channels // 2
    layers = [_make_conv(3, half_channels, 2), nn.BatchNorm2d(half_channels), nn.ReLU(), Residual(half_channels)]
    layers += [Residual(half_channels, widen_to=channels), Residual(channels)]
    for _ in range(_count_stages(image_size) - 2):
        # With its padding argument, AvgPool2d has a wrong CUDA gradient for channels-last input (PyTorch issue 188344).
        layers += [nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 2)), Residual(channels)]
    return nn.Sequential(*layers)


class TAID(nn.Module):
    """Task-relevant action-conditioned inverse dynamics: the raw implicit action between two states.

    If `antisymmetric`, swapping the states negates it, so that it can encode only change and never a pose.
    """

    def __init__(self, channels: int, actions_size: int, outputs: int, width: int, antisymmetric: bool) -> None:
        super().__init__()
        self.antisymmetric = antisymmetric
        self.from_state, self.from_next = _make_conv(channels, channels), _make_conv(channels, channels)
        self.from_action = _make_conv(actions_size, channels)
        hidden = nn.ReLU(), Residual(channels), nn.Flatten(), *_make_dense_layers(channels * STATE_SIDE**2, width)
        self.head = nn.Sequential(*hidden, nn.ReLU(), nn.Linear(width, outputs, bias=not antisymmetric))

    def forward(self, state: Tensor, actions: Tensor, next_state: Tensor) -> Tensor:
        if not self.antisymmetric:
            return self._compute_logits(state, actions, next_state)
        logits = self._compute_logits(
            torch.cat([state, next_state]), torch.cat([actions, actions]), torch.cat([next_state, state])
        )
        return logits[: len(state)] - logits[len(state) :]

    def _compute_logits(self, state: Tensor, actions: Tensor, next_state: Tensor) -> Tensor:
        fused = self.from_state(state) + self.from_action(_tile_vector(actions)) + self.from_next(next_state)
        return self.head(fused).float()


class FIAD(nn.Module):
    """Forward implicit action-conditioned dynamics. `actions` concatenates the agent's action and the implicit one."""

    def __init__(self, channels: int, actions_size: int) -> None:
        super().__init__()
        self.fuse = nn.Sequential(_make_conv(channels + actions_size, channels), nn.BatchNorm2d(channels))
        self.block = Residual(channels)

    def forward(self, state: Tensor, actions: Tensor) -> Tensor:
        change = self.fuse(torch.cat([state, _tile_vector(actions.to(state.dtype))], 1))
        return self.block(F.relu(state + change))


def make_image_decoder(image_size: int, channels: int) -> nn.Sequential:
    """Return a decoder from states to pixel logits [N, 3, `image_size`, `image_size`]."""
    stages = [_make_upsampling_block(channels) for _ in range(_count_stages(image_size))]
    return nn.Sequential(Residual(channels), *stages, nn.Conv2d(channels, 3, 3, padding=1))


class DifferenceDecoder(nn.Module):
    """Predicts logits of each channel's increase and decrease, at every scale from 8 pixels to `image_size`."""

    def __init__(self, image_size: int, channels: int) -> None:
        super().__init__()
        stages = _count_stages(image_size)
        self.trunk = nn.ModuleList([nn.Identity(), *(_make_upsampling_block(channels) for _ in range(stages - 1))])
        self.heads = nn.ModuleList(
            nn.Sequential(_make_upsampling_block(channels), nn.Conv2d(channels, 6, 3, padding=1)) for _ in range(stages)
        )

    def forward(self, state: Tensor) -> list[Tensor]:
        scales = []
        for stage, head in zip(self.trunk, self.heads, strict=True):
            state = stage(state)
            scales.append(head(state))
        return scales


class Projection(nn.Module):
    """Maps predicted and target states into the embedding space of the contrastive loss."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        state_size = channels * STATE_SIDE**2
        hidden = [*_make_dense_layers(state_size, size), nn.ReLU(), *_make_dense_layers(size, size), nn.ReLU()]
        # The predictor's norm cancels a final bias, which Adam would then update from rounding error alone.
        self.projector = nn.Sequential(nn.Flatten(), *hidden, *_make_dense_layers(size, size, affine=False))
        self.predictor = nn.Sequential(*_make_dense_layers(size, size // 2), nn.ReLU(), nn.Linear(size // 2, size))

    def forward(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        query, key = self.predictor(self.projector(predicted)), self.projector(target.detach()).detach()
        return F.normalize(query.float(), dim=-1), F.normalize(key.float(), dim=-1)


def _make_dense_layers(inputs: int, outputs: int, affine: bool = True) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs, affine=affine)]
