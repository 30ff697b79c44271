"""R2-Dreamer's representation loss, which is the Barlow Twins objective between features and embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_wm.engine.compilation import piece

REDUNDANCY_WEIGHT = 5e-4
MIN_NORM = 1e-6
"""Lower bound on the norm that divides a centred column, so that a constant column has a correlation of 0."""


def compute_barlow_loss(prediction: Tensor, target: Tensor, redundancy_weight: float) -> Tensor:
    """Return the squared distance from the identity of the correlation matrix of `prediction` and `target` [N, E].

    The off-diagonal entries are weighted by `redundancy_weight`.
    """
    with torch.autocast(prediction.device.type, enabled=False):
        left, right = (F.normalize(x - x.mean(0), dim=0, eps=MIN_NORM) for x in (prediction.float(), target.float()))
        correlation = left.T @ right
        identity = torch.eye(len(correlation), device=correlation.device)
        return ((identity + redundancy_weight * (1 - identity)) * (correlation - identity) ** 2).sum()


class BarlowHead(nn.Module):
    """A linear projection from a branch's features to the size of its embeddings."""

    def __init__(self, feature_size: int, embedding_size: int, redundancy_weight: float = REDUNDANCY_WEIGHT) -> None:
        super().__init__()
        self.projection = nn.Linear(feature_size, embedding_size, bias=False)
        self.redundancy_weight = redundancy_weight

    @piece
    def compute_loss(self, feature: Tensor, embedding: Tensor) -> Tensor:
        """Return the loss over all rows of `feature` [T, B, F]. The target `embedding` [T, B, E] is detached."""
        prediction, target = self.projection(feature).flatten(0, 1), embedding.detach().flatten(0, 1)
        return compute_barlow_loss(prediction, target, self.redundancy_weight)
