"""Runs an external policy on the environment's raw observations, after a denoiser."""

import pkgutil
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvSpec
from lit_wm.envs.action_codec import ActionCodec
from lit_wm.envs.policies import RawObservationPolicy
from lit_wm.evaluation.frame_denoiser import ObservationDenoiser
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.policy import ImageDenoiser, RecurrentPolicy


def import_policy_factory(path: str) -> Any:
    try:
        factory = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        raise LitWMError(f"model.policy: cannot import {path}: {error}") from error
    if not callable(factory):
        raise LitWMError(f"model.policy: {path} must be a function or a class that returns a policy.")
    return factory


class ExternalPolicyRunner:
    """`path` names a policy factory. It is called once per episode, so a policy may be stateful."""

    def __init__(self, path: str, network: RecurrentPolicy, env: EnvSpec, spaces: tuple[gym.Space, gym.Space]) -> None:
        """`network` is the pretrained agent's policy, of which only the denoiser is used."""
        self._path, self._make_policy, self._env = path, import_policy_factory(path), env
        self._denoiser = network.denoiser if isinstance(network.denoiser, Denoiser) else None
        self.recurrent_denoiser, self._observation_space = network.recurrent_denoiser, spaces[0]
        self._action_codec = env.action_codec if env.action_format else ActionCodec(spaces[1])
        self._make_observation_denoiser()  # An unsupported space fails here, before any work.

    def _make_observation_denoiser(self) -> ObservationDenoiser:
        denoise = ObservationDenoiser(self._observation_space, self._denoiser, self._env.image_keys)
        if self.recurrent_denoiser:
            denoise.attach_memory(self.recurrent_denoiser, self._env, None, self._env.action_repeat)
        return denoise

    def policy(self, episodes: int, explore: bool) -> RawObservationPolicy:
        controllers = [(self._make_policy(), self._make_observation_denoiser()) for _ in range(episodes)]
        last_actions: list[Any] = [None] * episodes

        def compute_actions(observations: list[Any]) -> np.ndarray:
            steps = zip(controllers, observations, last_actions, strict=True)
            last_actions[:] = [policy(denoise(observation, action)) for (policy, denoise), observation, action in steps]
            return np.stack([self._convert_action(action) for action in last_actions])

        return RawObservationPolicy(compute_actions)

    def _convert_action(self, action: Any) -> np.ndarray:
        try:
            return self._action_codec.encode(action)
        except LitWMError as error:
            message = f"model.policy {self._path} returned {action!r}, not an action of {self._action_codec.space}."
            raise LitWMError(message) from error

    @torch.no_grad()
    def denoise(self, images: Tensor) -> Tensor:
        if self._denoiser is None:
            return images
        return ImageDenoiser(self._denoiser)(images.to(next(self._denoiser.parameters()).device))
