"""Wrappers that write the episodes of any Gymnasium loop."""

from os import PathLike
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from lit_wm.common.errors import LitWMError
from lit_wm.envs.introspection import find_wrappers
from lit_wm.envs.nested import get_row, to_numpy
from lit_wm.envs.user_env import count_envs, get_single_spaces
from lit_wm.envs.vector import find_final_observation, get_autoreset_mode, was_reset_in_step
from lit_wm.wrappers.episode_writer import EpisodeWriter


class Record(gym.Wrapper):
    """Saves each episode when it ends, or when a `reset` or `close` interrupts it. Return values are unchanged.

    Args:
        env: The environment, with the policy's observations. Of stacked frames, the newest is kept. A vector
            environment gets a `VectorRecord`.
        output_directory: The directory of the episode files. Their names are unique, so several loops can share it.
        observation_key: The images and vectors to save, comma-separated. By default all of them.
    """

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_vector = isinstance(env, gym.vector.VectorEnv) or (isinstance(env, gym.Env) and count_envs(env) > 1)
        return VectorRecord(env, *args, **kwargs) if is_vector else super().__new__(cls)

    def __init__(self, env: gym.Env, output_directory: str | PathLike, observation_key: str | None = None) -> None:
        super().__init__(env)
        self._writer = EpisodeWriter(env, get_single_spaces(env, None), output_directory, observation_key)
        self._autoresets = bool(find_wrappers(env, gym.wrappers.Autoreset))

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._writer.save_episode()
        observation, info = self.env.reset(**options)
        self._writer.begin_episode(observation, self._render_if_needed())
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        flat_action = self._writer.action_codec.flatten_action(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._writer.is_recording:  # A loop may call step after the episode has ended.
            self._writer.add_step(observation, self._render_if_needed(), flat_action, reward, terminated)
        elif self._autoresets:
            self._writer.begin_episode(observation, self._render_if_needed())
        if terminated or truncated:
            self._writer.save_episode()
        return observation, reward, terminated, truncated, info

    def _render_if_needed(self) -> Any:
        return self.env.render() if self._writer.needs_render else None

    def close(self) -> None:
        self._writer.save_episode()
        super().close()


class VectorRecord(gym.vector.VectorWrapper):
    """`Record` for a `VectorEnv` in any autoreset mode, or for a `gym.Env` that is batched by itself."""

    def __init__(self, env: Any, output_directory: str | PathLike, observation_key: str | None = None) -> None:
        self.env, self._count, self._mode = env, count_envs(env), get_autoreset_mode(env)
        if isinstance(env, gym.vector.VectorEnv):
            super().__init__(env)
        else:
            self._observation_space = self._action_space = self._metadata = None
            self._single_observation_space, self._single_action_space = get_single_spaces(env, self._count)
        spaces = get_single_spaces(env, self._count)
        self._writers = [EpisodeWriter(env, spaces, output_directory, observation_key) for _ in range(self._count)]
        if self._mode is AutoresetMode.SAME_STEP and self._writers[0].needs_render:
            raise LitWMError("A same-step autoreset discards each episode's last rendered frame. Use another mode.")

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return self._count

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        mask = (options.get("options") or {}).get("reset_mask", np.ones(self._count, bool))
        observations, info = self.env.reset(**options)
        rendered = self._render_if_needed()
        for index in np.flatnonzero(to_numpy(mask)).tolist():
            self._writers[index].begin_episode(get_row(observations, index), rendered[index])
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        flat_actions = self._writers[0].action_codec.flatten_action(actions, (self._count,))
        observations, rewards, terminated, truncated, info = result = self.env.step(actions)
        rendered, done = self._render_if_needed(), np.logical_or(to_numpy(terminated), to_numpy(truncated))
        for index, writer in enumerate(self._writers):
            observation = get_row(observations, index)
            if not writer.is_recording:  # With a next-step autoreset, this step was the reset.
                if self._mode is AutoresetMode.NEXT_STEP and not done[index]:
                    writer.begin_episode(observation, rendered[index])
                continue
            was_reset = done[index] and was_reset_in_step(self._mode, info)
            if (last := find_final_observation(info, index) if was_reset else observation) is not None:
                writer.add_step(last, rendered[index], flat_actions[index], rewards[index], terminated[index])
            else:
                writer.repeat_observation(flat_actions[index], rewards[index], terminated[index])
            if was_reset:
                writer.begin_episode(observation, rendered[index])
            elif done[index]:
                writer.save_episode()
        return result

    def _render_if_needed(self) -> Any:
        return self.env.render() if self._writers[0].needs_render else [None] * self._count

    def close(self, **options: Any) -> None:
        for writer in self._writers:
            writer.save_episode()
        self.env.close(**options)

    def __enter__(self) -> VectorRecord:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
