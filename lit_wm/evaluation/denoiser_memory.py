"""The recurrent state of a denoiser that runs beside any policy, in any environment's units and at its step rate."""

from typing import Any

import gymnasium as gym
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvSpec
from lit_wm.envs.action_codec import ActionCodec
from lit_wm.envs.config import RECORDINGS
from lit_wm.networks.recurrent_denoiser import RecurrentDenoiser


def get_trained_repeat(trained_env: EnvSpec, default: int) -> int:
    """Return the simulator steps in one step of the world model, or `default` if its recordings do not state them."""
    return (trained_env.recorded_repeat or default) if trained_env.task == RECORDINGS else trained_env.action_repeat


def describe_mismatch(trained_env: EnvSpec, action_space: gym.Space | None, action_repeat: int) -> str | None:
    """Return why the world model of `trained_env` cannot predict an environment with these properties, if so."""
    if (trained_repeat := get_trained_repeat(trained_env, action_repeat)) % action_repeat:
        return f"its action repeat {trained_repeat} is not a multiple of this environment's {action_repeat}"
    if action_space is None:
        return None
    if trained_env.action_format:
        matches = action_space == trained_env.action_codec.space
    else:
        try:
            codec = ActionCodec(action_space)
            matches = (codec.size, codec.classes) == (trained_env.action_size, trained_env.action_classes)
        except LitWMError:
            matches = False
    return None if matches else f"its actions are {trained_env.action_codec.space}, not {action_space}"


class DenoiserMemory:
    """Holds the state of `network` for a batch of episodes, whose steps each last `action_repeat` simulator steps.

    If one step of the world model spans several of those, each frame is predicted from the frame that many steps
    earlier, with the mean of the actions between them.
    """

    def __init__(self, network: RecurrentDenoiser, trained_env: EnvSpec, action_repeat: int) -> None:
        self._network, self._codec = network, trained_env.action_codec
        self._step_count = get_trained_repeat(trained_env, action_repeat) // action_repeat
        self._features: Tensor | None = None  # [step_count + 1, B, F], which ends with the current frame's.
        self._actions: Tensor  # [step_count, B, A], which ends with the one before the current frame.

    def start_episodes(self, mask: ArrayLike | None = None) -> None:
        """Make the current frame the first of its episode, in all episodes or in those that `mask` [B] selects."""
        if mask is None:
            self._features = None
        elif self._features is not None:
            self._features[:, torch.as_tensor(mask, dtype=torch.bool)] = 0

    def advance_step(self, action: Any) -> None:
        """Move to the next frame, which follows `action`: one action or a batch, in the environment's units."""
        if self._features is None:
            raise LitWMError("The denoiser has no previous frame. Omit the action at the start of an episode.")
        encoded = self._codec.encode(action, batch_shape=(self._actions.shape[1],))
        self._features, self._actions = self._features.roll(-1, 0), self._actions.roll(-1, 0)
        self._actions[-1] = torch.from_numpy(encoded)

    def denoise_views(self, views: list[Tensor], rows: slice = slice(None)) -> list[Tensor]:
        """Return the current frame's `views` denoised, for the episodes `rows`. A repeated call replaces the frame."""
        if self._features is None:
            feature, action = self._network.get_initial_state(len(views[0]), views[0].device)
            self._features = feature.repeat(self._step_count + 1, 1, 1)
            self._actions = action.repeat(self._step_count, 1, 1)
        feature, action = self._features[0, rows], self._actions[:, rows].mean(0)
        action = action * feature.any(-1, keepdim=True)  # No action precedes an episode's first frame.
        denoised, self._features[-1, rows] = self._network.denoise_views(views, feature, action)
        return denoised
