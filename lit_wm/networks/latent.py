"""The distribution of the RSSM's stochastic state.

`stats` are a network's raw outputs. Noise is drawn outside any loop; with `noise=None`, `sample` returns the mode.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_STD = 0.1
UNIFORM_MIX = 0.01


def sample_normal_noise(*shape: int, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    if generator is None:
        return torch.randn(*shape, device=device)
    return torch.randn(shape, generator=generator).to(device, non_blocking=True)


def sample_gumbel_noise(*shape: int, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    noise_device = device if generator is None else generator.device
    exponential = torch.empty(shape, device=noise_device).exponential_(generator=generator)
    return -exponential.log().to(device, non_blocking=True)


def mix_with_uniform(logits: Tensor) -> Tensor:
    """Return the softmax of `logits` mixed with a uniform distribution. No probability is 0, which bounds every KL."""
    return (1 - UNIFORM_MIX) * logits.float().softmax(-1) + UNIFORM_MIX / logits.shape[-1]


def sample_one_hot(probabilities: Tensor, gumbel: Tensor | None) -> Tensor:
    """Return a one-hot sample along the last axis (the mode if `gumbel` is None), with straight-through gradients."""
    scores = probabilities if gumbel is None else probabilities.log() + gumbel
    one_hot = scores.argmax(-1, keepdim=True) == torch.arange(scores.shape[-1], device=scores.device)
    return one_hot.float() + (probabilities - probabilities.detach())


class GaussianLatent:
    """A diagonal Gaussian."""

    def __init__(self, size: int) -> None:
        self.shape, self.size, self.stats_size = (size,), size, 2 * size

    def sample_noise(
        self, steps: int, batch: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Tensor:
        return sample_normal_noise(steps, batch, self.size, device=device, generator=generator)

    def sample(self, stats: Tensor, noise: Tensor | None) -> Tensor:
        mean, std = self._compute_moments(stats)
        return mean if noise is None else mean + std * noise

    def compute_kl(self, posterior: Tensor, prior: Tensor) -> Tensor:
        """Return KL(`posterior` || `prior`), summed over dimensions."""
        (mean, std), (prior_mean, prior_std) = self._compute_moments(posterior), self._compute_moments(prior)
        quadratic_term = (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2)
        return (torch.log(prior_std / std) + quadratic_term - 0.5).sum(-1)

    def _compute_moments(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_std = stats.float().chunk(2, -1)
        return mean, F.softplus(raw_std) + MIN_STD


class CategoricalLatent:
    """Several categorical variables, as one flat vector of one-hots."""

    def __init__(self, variables: int, classes: int) -> None:
        self.shape = variables, classes
        self.size = self.stats_size = variables * classes

    def sample_noise(
        self, steps: int, batch: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Tensor:
        return sample_gumbel_noise(steps, batch, *self.shape, device=device, generator=generator)

    def sample(self, stats: Tensor, noise: Tensor | None) -> Tensor:
        return sample_one_hot(self._to_probabilities(stats), noise).flatten(-2)

    def compute_kl(self, posterior: Tensor, prior: Tensor) -> Tensor:
        p, q = self._to_probabilities(posterior), self._to_probabilities(prior)
        return (p * (p.log() - q.log())).sum((-2, -1))

    def _to_probabilities(self, stats: Tensor) -> Tensor:
        return mix_with_uniform(stats.unflatten(-1, self.shape))


Latent = GaussianLatent | CategoricalLatent


def make_latent(size: int, classes: int | None = None) -> Latent:
    return CategoricalLatent(size, classes) if classes else GaussianLatent(size)
