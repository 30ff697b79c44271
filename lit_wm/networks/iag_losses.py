"""The terms of the implicit action generator's objective. Images are [N, C, H, W] in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_difference_targets(before: Tensor, after: Tensor, scale_count: int) -> list[Tensor]:
    """Return each channel's increase and decrease from `before` to `after`, max-pooled per scale, coarsest first."""
    targets = [F.relu(torch.cat([after - before, before - after], 1))]
    while len(targets) < scale_count:
        targets.insert(0, F.max_pool2d(targets[0], 2))
    return targets


def compute_pixel_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` per image, minus the entropy of `target` so that the minimum is 0."""
    # In memory order, so that the gradient is channels-last.
    logits, target = logits.permute(0, 2, 3, 1), target.permute(0, 2, 3, 1)
    entropy = -torch.xlogy(target, target) - torch.xlogy(1 - target, 1 - target)
    return (F.binary_cross_entropy_with_logits(logits.float(), target, reduction="none") - entropy).sum((1, 2, 3))


def compute_contrastive_loss(query: Tensor, key: Tensor, temperature: float) -> Tensor:
    """Return the InfoNCE loss [T, B] of `query` and `key` [T, B, D]. A step's other keys are its negatives."""
    with torch.autocast(query.device.type, enabled=False):
        similarity = query @ key.mT / temperature
    return -similarity.log_softmax(-1).diagonal(dim1=1, dim2=2)


def compute_cross_covariance_loss(code: Tensor, known: Tensor) -> Tensor:
    """Return the sum of squared covariances between `code` [N, C] and the standardised `known` [N, K].

    Products of a row with itself are excluded, so that spurious sample correlations are not penalised.
    """
    with torch.autocast(code.device.type, enabled=False):
        x, y = code - code.mean(0), (known - known.mean(0)) / (known.std(0, correction=int(len(known) > 1)) + 1e-3)
        diagonal_terms = ((x**2).sum(1) * (y**2).sum(1)).sum()
        return (((x.T @ y) ** 2).sum() - diagonal_terms) / max(len(x) * (len(x) - 1), 1)
