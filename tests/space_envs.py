"""Environments with unusual spaces, and batched ones."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_wm.envs import EnvConfig, make_env


def draw_frame(time, side=32):
    """Return a red column, at x = `time`, on a blue ramp."""
    image = np.zeros((side, side, 3), np.uint8)
    image[..., 2], image[:, time % side, 0] = np.linspace(40, 200, side), 255
    return image


class ScriptedEnv(gym.Env):
    """Observes `observe(time)`, and stores the actions that it receives."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, observation_space=None, observe=draw_frame, action_space=None, render_mode=None, **unused):
        self.observation_space = observation_space or spaces.Box(0, 255, (32, 32, 3), np.uint8)
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.observe, self.render_mode = observe, render_mode

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return self.observe(len(self.actions)), 1.0, False, False, {}

    def render(self):
        """Draw nothing under SDL's dummy driver, as highway-env does."""
        return draw_frame(7) * np.uint8(os.environ.get("SDL_VIDEODRIVER") != "dummy")


def make_scripted_env(space=None, observe=draw_frame, action_space=None, **settings):
    arguments = {"observation_space": space, "observe": observe, "action_space": action_space}
    defaults = {"image_size": 32, "time_limit": 9, "action_repeat": 1, "env_kwargs": arguments}
    return make_env(EnvConfig("space_envs.ScriptedEnv", **defaults | settings))


def make_stacked_env(render_mode=None):
    return gym.wrappers.FrameStackObservation(ScriptedEnv(render_mode=render_mode), 4)


def make_blank_env():
    return ScriptedEnv(observe=lambda time: np.zeros((32, 32, 3), np.uint8))


def make_sized_env(sides, label):
    assert label == "1"
    return ScriptedEnv(spaces.Box(0, 255, sides + (3,), np.uint8))  # noqa: RUF005  A list would raise TypeError.


class GoalWrapper(gym.Wrapper):
    """Its inner environment fails unless this wrapper resets it, as Meta-World's do."""

    def __init__(self):
        super().__init__(ScriptedEnv(observe=None))

    def reset(self, **options):
        self.env.observe = draw_frame
        return self.env.reset(**options)


class MixedBandit(gym.Env):
    """Each step pays 1/2 for a throttle near the first cue, and 1/2 for buttons that equal the second."""

    observation_space = spaces.Tuple([spaces.Box(-3, 3, (1,)), spaces.MultiBinary(2)])
    action_space = spaces.Dict(throttle=spaces.Box(-4, 4, (1,)), buttons=spaces.MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_cues(), {}

    def step(self, action):
        closeness = max(0.0, 1 - abs(action["throttle"] - self.cues[0]).item() / 4)
        reward = (closeness + np.mean(action["buttons"] == self.cues[1])) / 2
        return self._sample_cues(), reward, False, False, {}

    def _sample_cues(self):
        self.cues = np.float32(self.np_random.choice([-3, 3], 1)), self.np_random.integers(2, size=2, dtype=np.int8)
        return self.cues


class CountdownEnv(gym.Env):
    """It observes (step, last action), pays the step's number, and terminates at step `length`."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Discrete(3, start=-1)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert self.time < self.length
        self.time += 1
        is_over = self.time == self.length
        return np.float32([self.time, action]), float(self.time), is_over, False, {"success": is_over}


def make_countdown_envs(num_envs, mode="NextStep"):
    """Return a vector environment whose episodes have 3, 4, 5, ... steps."""
    factories = [lambda length=length: CountdownEnv(length) for length in range(3, 3 + num_envs)]
    return gym.vector.SyncVectorEnv(factories, autoreset_mode=mode)


class TensorBatchEnv(gym.Env):
    """Batched by itself, with tensors that have a leading axis of `num_envs`, as in ManiSkill 3."""

    def __init__(self, num_envs=1):
        self.num_envs = num_envs
        self.observation_space = spaces.Dict(rgb=spaces.Box(0, 255, (num_envs, 32, 32, 3), np.uint8))
        self.action_space = spaces.Box(-2, 2, (num_envs, 5))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._make_observation(), {}

    def step(self, action):
        import torch

        assert self.num_envs == 1 or (isinstance(action, torch.Tensor) and action.shape == (self.num_envs, 5))
        self.time += 1
        flags = torch.zeros(self.num_envs, dtype=torch.bool)
        return self._make_observation(), torch.arange(self.num_envs).float(), flags, flags, {"success": flags}

    def _make_observation(self):
        import torch

        return {"rgb": torch.from_numpy(np.stack([draw_frame(self.time + index) for index in range(self.num_envs)]))}
