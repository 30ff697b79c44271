"""Predicting an action from the frames before and after it."""

import torch
from torch import Tensor, nn

from lit_wm.engine.compilation import piece
from lit_wm.networks.dense import MLP


class InverseDynamicsHead(nn.Module):
    def __init__(self, embedding_size: int, action_size: int, width: int) -> None:
        super().__init__()
        self.mlp = MLP(2 * embedding_size, action_size, width, depth=2)

    def forward(self, embedding: Tensor) -> Tensor:
        """Return the actions of rows 1 to T - 1, predicted from `embedding` [T, B, E]."""
        return self.mlp(torch.cat([embedding[:-1], embedding[1:]], -1))

    @piece
    def compute_loss(self, embedding: Tensor, action: Tensor, is_first: Tensor) -> Tensor:
        return (((self(embedding) - action[1:]) ** 2).sum(-1) * ~is_first[1:]).mean()
