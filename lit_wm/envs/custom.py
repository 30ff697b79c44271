"""A user-defined Gymnasium environment, as the agent sees it."""

from typing import Any

import gymnasium as gym
import numpy as np

from lit_wm.envs import user_env
from lit_wm.envs.config import EnvConfig
from lit_wm.envs.introspection import count_stack_axes, describe_frame_skip
from lit_wm.envs.keys import RENDER
from lit_wm.envs.nested import to_numpy
from lit_wm.envs.observation_codec import ObservationCodec
from lit_wm.envs.scene import Info, Layer, Step
from lit_wm.envs.spec import EnvSpec


class CustomEnv(gym.Wrapper):
    """Adds action repeat and the time limit, and converts observations and actions with the codecs."""

    walks_on_floor = False

    def __init__(self, name: str, config: EnvConfig) -> None:
        env, keys = user_env.open_user_env(name, config)
        super().__init__(env)
        self.time_limit, self._time = user_env.get_time_limit(name, env, config), 0
        self.image_size, self.action_repeat = config.image_size, config.action_repeat
        self.raw_spaces, self._with_layers = (env.observation_space, env.action_space), bool(config.distractors)
        self._action_codec = user_env.make_action_codec(env.action_space, config)
        samples = user_env.probe_env(name, env, self._action_codec)
        self._codec = ObservationCodec.from_samples(
            env.observation_space, keys, samples, config.image_size, count_stack_axes(env), config.is_legacy
        )
        with user_env.wrap_api_errors(name):
            frame, info = self.convert_observation(samples[0], 0)
        vector_size = len(info.get("vector", ()))
        self.env_spec = EnvSpec.from_codecs(self._codec, self._action_codec, vector_size, self.time_limit, config)
        self.action_space = gym.spaces.Box(0 if self.env_spec.discrete else -1, 1, (self.env_spec.action_size,))
        self.observation_space = gym.spaces.Box(0, 255, frame.shape, np.uint8)
        self.notes = keys.notes + describe_frame_skip(name, env, config.env_kwargs, config.action_repeat)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        self._time = 0
        return self.convert_observation(self.env.reset(seed=seed, options=options)[0], 0)

    def step(self, action: np.ndarray) -> Step:
        total_reward, sim_steps, terminated, truncated, successes = 0.0, 0, False, False, list[bool]()
        while sim_steps < self.action_repeat and not (terminated or truncated):
            observation, reward, terminated, truncated, env_info = self.env.step(self._action_codec.decode(action))
            total_reward, sim_steps = total_reward + to_numpy(reward).item(), sim_steps + 1
            truncated = bool(truncated) or self._time + sim_steps >= self.time_limit
            successes += [bool(to_numpy(env_info[name]).all()) for name in user_env.SUCCESS_KEYS if name in env_info]
        self._time += sim_steps
        image, info = self.convert_observation(observation, sim_steps)
        if successes:
            info["success"] = any(successes)
        return image, total_reward, bool(terminated), truncated, info

    def convert_observation(self, observation: Any, sim_steps: int) -> tuple[np.ndarray, Info]:
        images, info = self.extract_images(observation), {"sim_steps": sim_steps, "raw_observation": observation}
        frame = self._codec.to_frame(images)
        if self._with_layers and images:
            info["layers"] = self.render_layers(images[0], frame.shape[:2])
        if self._codec.vectors:
            info["vector"] = np.concatenate(self._codec.read_vectors(observation))
        return frame, info

    def extract_images(self, observation: Any) -> list[np.ndarray]:
        return self._codec.read_images(
            observation, to_numpy(self.env.render()) if RENDER in self._codec.images else None
        )

    def render_layers(self, image: np.ndarray, frame_shape: tuple[int, ...]) -> np.ndarray:
        """Label the whole frame as `Layer.AGENT`, because there is no segmentation."""
        return np.full(frame_shape, Layer.AGENT, np.uint8)
