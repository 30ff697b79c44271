"""The inference networks of an agent: from a frame and a recurrent state to an action."""

import torch
from torch import Tensor, nn

from lit_wm.networks.actors import Actor
from lit_wm.networks.branch import Branch
from lit_wm.networks.conv import to_pixels, to_uint8_image
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.detail import denoise_views
from lit_wm.networks.recurrent_denoiser import RecurrentDenoiser


class RecurrentPolicy(nn.Module):
    """Each step takes a uint8 frame [B, H, W, 3] with the last feature and action, and returns the next two.

    Both are zero at the start of an episode. An agent that observes vectors also takes a `vector` [B, V].
    """

    def __init__(self, branch: Branch, actor: Actor, denoiser: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder, self.vectors, self.rssm, self.actor = branch.encoder, branch.vectors, branch.rssm, actor
        self.denoiser = nn.Identity() if denoiser is None else denoiser
        self.recurrent_denoiser = None
        if isinstance(denoiser, Denoiser) and denoiser.gate:
            self.recurrent_denoiser = RecurrentDenoiser(denoiser, branch)

    def get_initial_state(self, episode_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        feature = torch.zeros(episode_count, self.rssm.feature_size, device=device)
        return feature, torch.zeros(episode_count, self.actor.action_size, device=device)

    def forward(
        self, image: Tensor, feature: Tensor, action: Tensor, vector: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next feature and action deterministically. This is the method that is exported."""
        embedding = self._embed_observation(image, feature, action, vector)
        feature = self.rssm.filter_step(feature, action, embedding, noise=None)
        return feature, self.actor.compute_mode(self.actor(feature))

    def explore_step(
        self,
        image: Tensor,
        feature: Tensor,
        action: Tensor,
        noise_std: float,
        generator: torch.Generator | None = None,
        vector: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        feature = self._filter_step(self._embed_observation(image, feature, action, vector), feature, action, generator)
        policy_noise, exploration_noise = self.actor.sample_noise(2, len(image), image.device, generator)
        sample = self.actor.sample(self.actor(feature), policy_noise)
        return feature, self.actor.perturb_action(sample, noise_std, exploration_noise) if noise_std else sample

    def exploit_step(
        self, image: Tensor, feature: Tensor, action: Tensor, vector: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        feature = self._filter_step(self._embed_observation(image, feature, action, vector), feature, action, None)
        return feature, self.actor.select_evaluation_action(self.actor(feature))

    def _filter_step(
        self, embedding: Tensor, feature: Tensor, action: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        noise = self.rssm.latent.sample_noise(1, len(feature), feature.device, generator)[0]
        return self.rssm.filter_step(feature, action, embedding, noise)

    def _embed_observation(self, image: Tensor, feature: Tensor, action: Tensor, vector: Tensor | None) -> Tensor:
        if self.recurrent_denoiser:
            embedding = self.encoder(self.recurrent_denoiser.denoise_frames(to_pixels(image), feature, action))
        else:
            embedding = self.encoder(self.denoiser(to_pixels(image)))
        return self.vectors(embedding, vector) if self.vectors else embedding


class ImageDenoiser(nn.Module):
    """A denoiser from uint8 frames [..., H, W, 3] of any size to uint8 frames of that size."""

    def __init__(self, denoiser: nn.Module) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, image: Tensor) -> Tensor:
        if not isinstance(self.denoiser, Denoiser):
            return image.clone()
        views = denoise_views(self.denoiser, to_pixels(image).flatten(0, -4).chunk(self.denoiser.cameras, 2))
        return to_uint8_image(torch.cat(views, 2)).reshape(image.shape)


class StatePolicy(nn.Module):
    """A `RecurrentPolicy` that observes no camera, without the argument for its empty frames."""

    def __init__(self, policy: RecurrentPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, feature: Tensor, action: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        assert self.policy.vectors
        feature = self.policy.rssm.filter_step(feature, action, self.policy.vectors.embed_vector(vector), noise=None)
        return feature, self.policy.actor.compute_mode(self.policy.actor(feature))
