"""The interface of built-in environments for distractors: segmented frames, and a body that can be posed."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any, Self

import gymnasium as gym
import numpy as np

from lit_wm.envs.frames import ImageSize, to_height_width
from lit_wm.envs.keys import CAMERA, Keys, choose_observation
from lit_wm.envs.spec import EnvSpec

Info = dict[str, Any]
Step = tuple[np.ndarray, float, bool, bool, Info]


class Layer(IntEnum):
    """The content of a pixel, from back to front. A distractor covers only the layers behind its layer."""

    BACKDROP = 0
    FLOOR = 1
    VIDEO = 2
    TWIN = 3
    AGENT = 4
    OCCLUDER = 5


class Scene(gym.Env[np.ndarray, np.ndarray], ABC):
    """A pixel environment with actions in [-1, 1]. One `step` is `action_repeat` simulator steps and one frame.

    `info` holds `sim_steps` (simulator steps taken), `qpos`, `pose` (the visible joints), any `vector` and, when
    `layers` is set, the `Layer` of each pixel.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    render_mode: str | None = "rgb_array"
    domain: str
    time_limit: int = 1000
    terminates: bool = False
    action_range: list[list[float]] | None = None
    """The simulator's own bounds, which -1 and 1 map to, if they differ."""
    walks_on_floor: bool = False

    def __init__(self, image_size: ImageSize, action_size: int, action_repeat: int, layers: bool) -> None:
        self.frame_shape = to_height_width(image_size)
        self.observation_space = gym.spaces.Box(0, 255, (*self.frame_shape, 3), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (action_size,), np.float32)
        self.image_size, self.action_repeat, self.layers = image_size, action_repeat, layers
        self._keys, self.notes, self._has_camera = Keys([], [], []), list[str](), True
        self.raw_spaces = self.observation_space, self.action_space
        self._time = 0

    def select_keys(self, requested: str) -> None:
        """Observe the keys in `requested`: `image`, and those of `get_state`."""
        self._keys = choose_observation(requested, [CAMERA], self.get_state(), f"The task {self.domain}")
        self.notes, self._has_camera = self._keys.notes, bool(self._keys.images)
        if not self._has_camera:
            self.observation_space = gym.spaces.Box(0, 255, (self.frame_shape[0], 0, 3), np.uint8)

    @property
    def env_spec(self) -> EnvSpec:
        return EnvSpec(
            image_size=self.image_size,
            action_size=gym.spaces.flatdim(self.action_space),
            terminates=self.terminates,
            time_limit=self.time_limit,
            action_repeat=self.action_repeat,
            action_range=self.action_range,
            image_keys=self._keys.images,
            vector_keys=self._keys.vectors,
            vector_size=len(self._read_vector()) if self._keys.vectors else 0,
        )

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._time = 0
        self.reset_state(self.np_random)
        return self._render_frame(), self._make_info(0)

    def step(self, action: np.ndarray) -> Step:
        reward, terminated, start = 0.0, False, self._time
        while self._time < min(start + self.action_repeat, self.time_limit) and not terminated:
            step_reward, terminated = self.step_physics(np.clip(action, -1, 1))
            reward += step_reward
            self._time += 1
        truncated = self._time >= self.time_limit and not terminated
        return self._render_frame(), reward, terminated, truncated, self._make_info(self._time - start)

    def describe_renderer(self) -> str:
        return "none needed"

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the task's vector observations by key."""
        return {}

    def _render_frame(self) -> np.ndarray:
        return self.render() if self._has_camera else np.zeros((self.frame_shape[0], 0, 3), np.uint8)

    def _read_vector(self) -> np.ndarray:
        state = self.get_state()
        return np.concatenate([np.ravel(state[key]) for key in self._keys.vectors], dtype=np.float32)

    def _make_info(self, sim_steps: int) -> Info:
        info = {"sim_steps": sim_steps, "qpos": self.get_qpos(), "pose": self.get_pose()}
        if self._keys.vectors:
            info["vector"] = self._read_vector()
        return info | {"layers": self.render_layers()} if self.layers else info

    @abstractmethod
    def reset_state(self, rng: np.random.Generator) -> None:
        """Sample an initial state, with `rng` as the only source of randomness."""

    @abstractmethod
    def step_physics(self, action: np.ndarray) -> tuple[float, bool]:
        """Apply `action` for one simulator step. Return the reward and whether the episode terminated."""

    @abstractmethod
    def render(self) -> np.ndarray:  # type: ignore[override]
        """Return the current frame as a new array."""

    @abstractmethod
    def render_layers(self) -> np.ndarray:
        """Return the `Layer` of each pixel as a new uint8 array."""

    @abstractmethod
    def get_qpos(self) -> np.ndarray:
        """Return all position coordinates as a new float32 array."""

    @abstractmethod
    def get_pose(self) -> np.ndarray:
        """Return the coordinates that are visible in a frame, as a new float32 array."""


class PosableScene(Scene, ABC):
    """A scene that can also render a twin, and render itself with other colours or another camera angle."""

    twin_shift: tuple[float, float] = (0.0, 0.28)
    """The twin's offset, as (down, right) in fractions of the frame."""

    @abstractmethod
    def render_pose(self, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move the body to `qpos`. Return the frame and the body's mask."""

    @abstractmethod
    def copy_state_from(self, other: Self) -> None:
        """Copy the state of `other`, for rendering."""

    @abstractmethod
    def shift_colours(self, sky: np.ndarray, floor: np.ndarray, body: np.ndarray) -> None:
        """Add the RGB offsets `sky`, `floor` and `body` (1 is the full range) to the default colours."""

    @abstractmethod
    def orbit_camera(self, azimuth: float, elevation: float) -> None:
        """Rotate the camera by `azimuth` and `elevation` radians, until the next `copy_state_from`."""
