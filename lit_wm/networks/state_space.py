"""The base class of a branch's dynamics model."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from lit_wm.engine.weights import precast_weights
from lit_wm.networks.latent import Latent


class StateSpaceModel(nn.Module, ABC):
    """A feature [..., F] concatenates a sample of `latent` (stoch) and a deterministic state (deter)."""

    def __init__(self, action_size: int, embedding_size: int, deter_size: int, latent: Latent) -> None:
        super().__init__()
        self.latent, self.sizes = latent, (latent.size, deter_size)
        self.input_sizes, self.feature_size = (action_size, embedding_size), sum(self.sizes)

    @abstractmethod
    def observe(
        self,
        embedding: Tensor,
        action: Tensor,
        is_first: Tensor,
        start: Tensor | None = None,
        sample: bool = True,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Filter a sequence, and return the posterior's features [T, B, F] and stats.

        `action[t]` precedes `embedding[t]`. The initial state is `start` [B, F] or zero, and `is_first` resets it to 0.
        """

    @abstractmethod
    def filter_step(self, feature: Tensor, action: Tensor, embedding: Tensor, noise: Tensor | None) -> Tensor:
        """Return the next feature: one step of `observe`, for a policy."""

    @abstractmethod
    def imagine_step(self, feature: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        """Return the next feature, sampled from the prior given `feature` and `action`."""

    @abstractmethod
    def compute_prior_stats(self, feature: Tensor) -> Tensor:
        """Return the stats of the prior over the stoch of `feature`, from its deter."""

    def freeze_weights(self) -> AbstractContextManager[None]:
        """Return a context in which gradients reach the inputs of this model, but not its weights."""
        return precast_weights(self, frozen=True)

    def predict_features(self, feature: Tensor, actions: Tensor, sample: bool = True) -> Tensor:
        """Return the features [T, B, F] of a prior rollout from `feature` [B, F] through `actions` [T, B, A]."""
        features = [feature]
        noises = self._sample_noise(len(actions), len(feature), feature.device, sample)
        for action, noise in zip(actions, noises, strict=True):
            features.append(self.imagine_step(features[-1], action, noise))
        return torch.stack(features)[1:]

    def _sample_noise(self, steps: int, batch: int, device: torch.device, sample: bool) -> Tensor:
        """Return the latent's noise if `sample`, and otherwise zeros, which select the mode."""
        if sample:
            return self.latent.sample_noise(steps, batch, device)
        return torch.zeros(steps, batch, *self.latent.shape, device=device)

    def compute_prior_feature(self, feature: Tensor) -> Tensor:
        """Return `feature` with its stoch replaced by the prior's mode, which does not depend on the step's frame."""
        stoch = self.latent.sample(self.compute_prior_stats(feature), None)
        return torch.cat([stoch, feature[..., self.latent.size :]], -1)

    def compute_kl(self, feature: Tensor, posterior_stats: Tensor) -> Tensor:
        return self.latent.compute_kl(posterior_stats, self.compute_prior_stats(feature))
