"""Vector observations, such as joint positions. They are symlog-transformed, so they may have any scale."""

import torch
from torch import Tensor, nn

from lit_wm.networks.dense import MLP
from lit_wm.networks.heads import symlog


class VectorEncoder(nn.Module):
    """Appends an embedding of the vector to that of the image."""

    def __init__(self, size: int, width: int, normed: bool) -> None:
        super().__init__()
        self.embedding_size, self.mlp = width, MLP(size, width, width, 1, normed)

    def forward(self, image_embedding: Tensor, vector: Tensor) -> Tensor:
        return torch.cat([image_embedding, self.embed_vector(vector).to(image_embedding.dtype)], -1)

    def embed_vector(self, vector: Tensor) -> Tensor:
        return self.mlp(symlog(vector))


class VectorDecoder(MLP):
    def compute_loss(self, feature: Tensor, vector: Tensor) -> Tensor:
        return ((self(feature) - symlog(vector)) ** 2).sum(-1).mean()


class EmptyEncoder(nn.Identity):
    """The image encoder of an agent with no camera, whose frames have a width of 0."""

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.new_zeros(*pixels.shape[:-3], 0)


class EmptyDecoder(nn.Module):
    """The image decoder of an agent with no camera."""

    def __init__(self, feature_size: int, shape: tuple[int, int], depth: int, out_channels: int, normed: bool) -> None:
        super().__init__()
        self.shape = *shape, out_channels

    def forward(self, feature: Tensor) -> Tensor:
        return feature.new_zeros(*feature.shape[:-1], *self.shape)
