"""The terms of a world model's objective."""

import torch.nn.functional as F
from torch import Tensor

from lit_wm.networks.conv import to_pixels
from lit_wm.networks.latent import Latent


def compute_image_loss(prediction: Tensor, image: Tensor) -> Tensor:
    """Return half the squared error per frame. The fused `mse_loss` halves the number of passes over the pixels."""
    return F.mse_loss(prediction, to_pixels(image), reduction="sum") * (0.5 / prediction.shape[:-3].numel())


def compute_kl_loss(
    latent: Latent, posterior: Tensor, prior: Tensor, free_nats: float, weight: float, prior_weight: float | None
) -> Tensor:
    """Return the KL clamped at `free_nats` on average (Dreamer) or, with a `prior_weight`, per step (DreamerV3)."""
    if prior_weight is None:
        return weight * latent.compute_kl(posterior, prior).mean().clamp(min=free_nats)
    representation = latent.compute_kl(posterior, prior.detach())
    dynamics = latent.compute_kl(posterior.detach(), prior)
    return (weight * representation.clamp(min=free_nats) + prior_weight * dynamics.clamp(min=free_nats)).mean()
