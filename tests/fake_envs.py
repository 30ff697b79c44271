"""Gymnasium environments for tests, selected as `gym:fake_envs:ID`."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from lit_wm.common.errors import SimulationDiverged
from lit_wm.envs import EnvConfig, make_env


def to_action_code(action):
    return np.round((np.asarray(action, np.float32) + 1) * 100).astype(np.uint8)


class Counting(gym.Env):
    """Red encodes the simulator step, green the last action and blue the episode id. Step n has reward n."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, terminate=False):
        self.terminate = terminate
        self.frame = np.zeros((16, 16, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episode_id = 0, self.np_random.integers(256)
        self.terminal_step = 3 + self.episode_id % 30 if self.terminate else None
        self.frame[:] = 0, to_action_code(0), self.episode_id
        return self.frame, {}

    def step(self, action):
        self.time += 1
        self.frame[:] = self.time, to_action_code(action[0] / 2), self.episode_id
        return self.frame, float(self.time), self.time == self.terminal_step, False, {}


class Faulty(Counting):
    def __init__(self, failure_mode):
        super().__init__()
        self.failure_mode = failure_mode

    def step(self, action):
        frame, reward, *rest = super().step(action)
        if self.time == 5:
            if self.failure_mode == "diverge" or (self.failure_mode == "diverge sometimes" and self.episode_id % 2):
                raise SimulationDiverged("velocity overflow")
            if self.failure_mode == "crash":
                raise RuntimeError("injected simulator error")
            if self.failure_mode == "die":
                os.kill(os.getpid(), signal.SIGKILL)
        return frame, reward, *rest


class HangingEnv(Counting):
    """Its step never returns once the file `hang` is in the working directory. It writes its process id there."""

    def step(self, action):
        if Path("hang").exists():
            Path("hang").write_text(str(os.getpid()))
            time.sleep(10**6)
        return super().step(action)


gym.register("Counting-v0", Counting, max_episode_steps=20)
gym.register("Ending-v0", Counting, max_episode_steps=20, kwargs={"terminate": True})
gym.register("Endless-v0", Counting)
for env_name, failure_mode in [
    ("Unstable", "diverge sometimes"),
    ("AlwaysDiverging", "diverge"),
    ("Crashing", "crash"),
    ("Dying", "die"),
]:
    gym.register(f"{env_name}-v0", Faulty, max_episode_steps=20, kwargs={"failure_mode": failure_mode})


class TwoColourEnv(gym.Env):
    """Observes a frame, red on the left and blue on the right, in the format `form`. Stores its last action."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    renderer = None  # Many environments have an unrelated attribute of this name.

    def __init__(self, form="plain", actions=None, render_mode=None):
        self.render_mode, self.action_space = render_mode, actions or gym.spaces.Discrete(3, start=5)
        image = self.render()
        self.observation = {
            "plain": image,
            "channels first": image.transpose(2, 0, 1),
            "floats": (image / 127.5 - 1).astype(np.float32),
            "rgba": np.dstack([image, np.full(image.shape[:2], 255, np.uint8)]),
            "dict": {"joints": np.zeros(3), "cameras": {"front": image}},
            "two cameras": {"front": image, "wrist": 0 * image},
            "state": np.zeros(4),
        }[form]
        self.observation_space = _infer_space(self.observation)

    def render(self):
        return np.repeat(np.array([[[255, 0, 0], [0, 0, 255]]], np.uint8), 30, 0).repeat(25, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.action = action
        return self.observation, 1, False, False, {}


def _infer_space(value):
    if isinstance(value, dict):
        return gym.spaces.Dict({key: _infer_space(inner) for key, inner in value.items()})
    return gym.spaces.Box(*(0, 255) if value.dtype == np.uint8 else (-1, 1), value.shape, value.dtype)


class NoRenderEnv(TwoColourEnv):
    metadata = {"render_modes": []}  # noqa: RUF012


class OldApi(TwoColourEnv):
    def step(self, action):
        return self.observation, 1, False, {}


class Signal(gym.Env):
    """The frame's colour indicates which of three actions has reward 1. Any other may terminate the episode."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        is_correct = action == self.target_action
        observation = self._sample_observation()
        return observation, float(is_correct), not is_correct and self.np_random.random() < 0.2, False, {}

    def _sample_observation(self):
        self.target_action = self.np_random.integers(3)
        return np.full((16, 16, 3), 255 * np.eye(3)[self.target_action], np.uint8)


class MultiKeyEnv(gym.Env):
    """Two cameras and a joint vector each encode one bit. Only the action equal to all three bits has reward 1."""

    action_space = gym.spaces.MultiBinary(3)
    observation_space = gym.spaces.Dict(
        front=gym.spaces.Box(0, 255, (24, 32, 3), np.uint8),
        wrist=gym.spaces.Box(0, 1, (3, 20, 20), np.float32),
        joints=gym.spaces.Box(-9, 9, (2,), np.float32),
        gripper=gym.spaces.Discrete(2),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        is_correct = bool((action == self.bits).all())
        return self._sample_observation(), float(is_correct), False, False, {"is_success": is_correct}

    def _sample_observation(self):
        front, wrist, joint = self.bits = self.np_random.integers(2, size=3)
        return {
            "front": np.full((24, 32, 3), (255 * front, 40, 0), np.uint8),
            "wrist": np.full((3, 20, 20), wrist, np.float32),
            "joints": np.float32([6 * joint - 3, 7]),
            "gripper": 1,
        }


class StepCounterEnv(gym.Env):
    """Observes a greyscale frame whose value is 10 times the step."""

    observation_space, action_space = gym.spaces.Box(0, 255, (16, 16), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((16, 16), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((16, 16), 10 * self.time, np.uint8), 0.0, False, False, {}


class SubprocessEnv(StepCounterEnv):
    def __init__(self):
        child = multiprocessing.get_context("spawn").Process(target=int)
        child.start()
        child.join()
        assert child.exitcode == 0


class TintedEnv(gym.Wrapper):
    """synthetic_reach as a custom environment: 32x48, frame-stacked, with actions in [-5, 5], and tinted if `blue`."""

    def __init__(self, blue=False):
        env = make_env(EnvConfig("synthetic_reach", image_size="32x48"))
        gain, offset = np.array([0.6, 0.8, 1.0] if blue else 1.0), [0, 0, 90 * blue]
        env = gym.wrappers.TransformObservation(env, lambda o: (o * gain + offset).astype(np.uint8), None)
        env = gym.wrappers.RescaleAction(env, np.float32(-5), np.float32(5))
        super().__init__(gym.wrappers.FrameStackObservation(env, 2))


def make_constant_policy():
    """Return a constant policy in the units of `TintedEnv`, which asserts that its observations are raw."""

    def select_action(observation):
        assert observation.shape == (2, 32, 48, 3) and observation.dtype == np.uint8
        return [-5.0, 2.5]

    return select_action


def make_manually_stacked_env():
    stacked, env = gym.wrappers.FrameStackObservation(StepCounterEnv(), 4), StepCounterEnv()
    env.observation_space, env.reset, env.step = stacked.observation_space, stacked.reset, stacked.step
    return env


gym.register("Stacked-v0", lambda: gym.wrappers.FrameStackObservation(StepCounterEnv(), 4), max_episode_steps=9)
gym.register("ManuallyStacked-v0", make_manually_stacked_env, max_episode_steps=9)
