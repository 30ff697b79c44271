"""Networks that predict a scalar from a feature: reward, value and continuation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_wm.networks.dense import MLP

BINS, BIN_LIMIT = 255, 20.0
REWARD_RANGE = 1.0, 10.0
"""The range of the largest absolute reward after scaling. The loss weights are tuned for it."""


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    # Not sign(x) * expm1(|x|), whose gradient at 0 is 0.
    return torch.where(x < 0, -torch.expm1(-x), torch.expm1(x))


def to_two_hot(x: Tensor, bins: Tensor) -> Tensor:
    """Return weights on the two evenly spaced `bins` adjacent to each `x`, whose weighted mean is `x`."""
    spacing = (bins[-1] - bins[0]) / (len(bins) - 1)
    return F.relu(1 - (x.clamp(bins[0], bins[-1])[..., None] - bins).abs() / spacing)


class RewardScale(nn.Module):
    """The divisor that brings the largest absolute reward so far into `REWARD_RANGE`. It is 1 inside that range."""

    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("largest", torch.zeros(1))

    def track_rewards(self, reward: Tensor) -> None:
        """In training mode, update the running maximum of the absolute `reward`."""
        if self.training:
            self.largest.copy_(torch.maximum(self.largest, reward.abs().max().nan_to_num(0, 0)))

    def forward(self) -> Tensor:
        largest = self.largest[0]
        return torch.where(largest > 0, largest / largest.clamp(*REWARD_RANGE), 1)


class GaussianHead(nn.Module):
    """Predicts a scalar under a unit-variance Gaussian."""

    def __init__(self, feature_size: int, width: int, depth: int, normed: bool = False) -> None:
        super().__init__()
        self.mlp = MLP(feature_size, 1, width, depth, normed)

    def forward(self, feature: Tensor) -> Tensor:
        return self.mlp(feature)[..., 0]

    def compute_loss(self, feature: Tensor, *targets: Tensor) -> Tensor:
        """Return half the squared error of the prediction from `feature`, summed over `targets`."""
        return 0.5 * ((self(feature) - torch.stack(targets)) ** 2).sum(0)


class TwoHotHead(nn.Module):
    """Predicts a scalar of any scale, as a distribution over bins of its symlog. The initial prediction is 0."""

    def __init__(self, feature_size: int, width: int, depth: int, normed: bool = False) -> None:
        super().__init__()
        self.mlp = MLP(feature_size, BINS, width, depth, normed)
        nn.init.zeros_(self.mlp.layers[-1].weight)  # type: ignore[arg-type]

    def forward(self, feature: Tensor) -> Tensor:
        return symexp((self.mlp(feature).softmax(-1) * _make_bins(feature.device)).sum(-1))

    def compute_loss(self, feature: Tensor, *targets: Tensor) -> Tensor:
        weights = to_two_hot(symlog(torch.stack(targets)), _make_bins(feature.device)).sum(0)
        return -(weights * self.mlp(feature).log_softmax(-1)).sum(-1)


def _make_bins(device: torch.device) -> Tensor:
    return torch.linspace(-BIN_LIMIT, BIN_LIMIT, BINS, device=device)


ScalarHead = GaussianHead | TwoHotHead


class BernoulliHead(nn.Module):
    """Predicts a probability."""

    def __init__(self, feature_size: int, width: int, depth: int, normed: bool = False) -> None:
        super().__init__()
        self.mlp = MLP(feature_size, 1, width, depth, normed)

    def forward(self, feature: Tensor) -> Tensor:
        return torch.sigmoid(self.mlp(feature)[..., 0])

    def compute_loss(self, feature: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.mlp(feature)[..., 0], target, reduction="none")
