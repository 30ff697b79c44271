"""The distractor base class: a separate random stream, and ground truth in `info`."""

from abc import ABC, abstractmethod

import gymnasium as gym
import numpy as np

from lit_wm.common.seeding import derive_seed
from lit_wm.envs.scene import Info, Layer, Step


class Distractor(gym.Wrapper, ABC):
    """Modifies the frames of a `Scene` created with `layers=True`.

    For measurement only, `info` also contains `clean` (the frame with no distractor), `agent_mask` and
    `distractor_mask`.
    """

    seed_name: str | None = None
    """The name from which the random stream is derived. With None it is the class name."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._rng = np.random.default_rng()
        self._time = 0
        self._image: np.ndarray | None = None

    @abstractmethod
    def begin(self, rng: np.random.Generator) -> None:
        """Sample the random state of the next episode from `rng`."""

    @abstractmethod
    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        """Edit `image` and `layers` of frame index `time` in place. Return additional ground truth for `info`."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        if seed is not None:
            self._rng = np.random.default_rng(derive_seed(seed, self.seed_name or type(self).__name__))
        self._time = 0
        self.begin(self._rng)
        return self._distract_frame(*self.env.reset(seed=seed, options=options))

    def step(self, action: np.ndarray) -> Step:
        image, reward, terminated, truncated, info = self.env.step(action)
        self._time += 1
        image, info = self._distract_frame(image, info)
        return image, float(reward), terminated, truncated, info

    def render(self) -> np.ndarray | None:  # type: ignore[override]
        return self._image

    def _distract_frame(self, clean: np.ndarray, info: Info) -> tuple[np.ndarray, Info]:
        image, layers = clean.copy(), info["layers"]
        info = {"clean": clean} | info | self.paint(image, layers, self._time)
        info["agent_mask"] = layers == Layer.AGENT
        info["distractor_mask"] = (layers > Layer.FLOOR) & (layers != Layer.AGENT)
        self._image = image
        return image, info
