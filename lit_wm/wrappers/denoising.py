"""Gymnasium wrappers that apply a trained denoiser to the observations of any policy."""

import copy
from collections.abc import Sequence
from os import PathLike
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from lit_wm.common.errors import LitWMError
from lit_wm.envs.nested import to_numpy
from lit_wm.evaluation.frame_denoiser import Channels, ObservationDenoiser
from lit_wm.networks.denoisers import Denoiser
from lit_wm.wrappers.sources import LoadedDenoiser, load_denoiser

DenoiserSource = str | PathLike | Denoiser


class FrameDenoiser(ObservationDenoiser):
    """Denoises observations of `space`, with any leading batch axes, and preserves their shape and dtype.

    Call it with an observation and the action that led to it. Without an action, it starts an episode.

    Args:
        space: Colour images of any size, alone or stacked along a leading axis or along the channels.
        source: The directory of an SCMA run, a denoiser that was exported from one, or a `Denoiser`.
        key: The key of the image in a Dict observation, or a list of keys. By default the run's image keys.
        channels: The position of the channel axis. By default the shortest axis.
        bgr: Whether the channel order is BGR.
        device: The device that runs the denoiser.
        denoiser: adapted, warm_start or unadapted. By default the one that the run selected.
        memory: Whether to predict each frame from the earlier frames and actions. By default it is used where
            possible, and True raises an error where it is not.
        action_space: The environment's action space, which memory requires to be that of training.
        action_repeat: Simulator steps in one step of the environment. The wrappers read its `action_repeat`
            attribute, if it has one.
    """

    def __init__(
        self,
        space: gym.Space,
        source: DenoiserSource,
        key: str | Sequence[str] | None = None,
        channels: Channels | None = None,
        bgr: bool = False,
        device: str | torch.device = "cpu",
        denoiser: str | None = None,
        memory: bool | None = None,
        action_space: gym.Space | None = None,
        action_repeat: int = 1,
    ) -> None:
        if action_repeat < 1:
            raise LitWMError(f"action_repeat must be at least 1, not {action_repeat}.")
        if isinstance(source, Denoiser):
            loaded = LoadedDenoiser(copy.deepcopy(source), [])
        else:
            loaded = load_denoiser(source, denoiser)
        super().__init__(space, loaded.denoiser and loaded.denoiser.to(device), key or loaded.keys, channels, bgr)
        reason: str | None = "the source has no world model"
        if loaded.memory and memory is not False:
            network, trained_env = loaded.memory
            reason = self.attach_memory(network.to(device), trained_env, action_space, action_repeat)
        if memory and reason:
            raise LitWMError(f"The denoiser cannot use memory=True, because {reason}.")


class Denoise(gym.ObservationWrapper):
    """Denoises each observation. `options` are passed to `FrameDenoiser`, which is the attribute `frame_denoiser`."""

    def __init__(self, env: gym.Env, source: DenoiserSource, **options: Any) -> None:
        super().__init__(env)
        if env.has_wrapper_attr("action_repeat"):
            options.setdefault("action_repeat", env.get_wrapper_attr("action_repeat"))
        self.frame_denoiser = FrameDenoiser(env.observation_space, source, action_space=env.action_space, **options)

    def observation(self, observation: Any) -> Any:
        return self.frame_denoiser(observation)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.frame_denoiser(observation, action), reward, terminated, truncated, info


class VectorDenoise(gym.vector.VectorWrapper):
    """Denoises the frames of all environments in one batch. `options` are passed to `FrameDenoiser`."""

    def __init__(self, env: gym.vector.VectorEnv, source: DenoiserSource, **options: Any) -> None:
        super().__init__(env)
        base_env = env.unwrapped
        if (
            isinstance(base_env, SyncVectorEnv | AsyncVectorEnv)
            and base_env.call("has_wrapper_attr", "action_repeat")[0]
        ):
            options.setdefault("action_repeat", base_env.get_attr("action_repeat")[0])
        options["action_space"] = env.single_action_space
        self.frame_denoiser = FrameDenoiser(env.single_observation_space, source, **options)
        self._autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._has_ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")
        observations, info = self.env.reset(seed=seed, options=options)
        self._has_ended[slice(None) if mask is None else mask] = False
        return self.frame_denoiser.start_episodes(observations, mask), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self.frame_denoiser.advance_step(actions)
        for index in np.flatnonzero(info.get("_final_obs", [])):  # With same-step autoreset.
            final_observation = info["final_obs"][index]
            info["final_obs"][index] = self.frame_denoiser.denoise_current(final_observation, slice(index, index + 1))
        had_ended, self._has_ended = self._has_ended, to_numpy(terminated) | to_numpy(truncated)
        is_first = self._has_ended if self._autoreset_mode == AutoresetMode.SAME_STEP else had_ended
        return self.frame_denoiser.start_episodes(observations, is_first), rewards, terminated, truncated, info
