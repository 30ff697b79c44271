"""A minimal pixel environment with bit-exact frames, which trains in a minute on a CPU."""

from typing import Self

import numpy as np

from lit_wm.envs.frames import ImageSize
from lit_wm.envs.scene import Layer, PosableScene

BACKGROUND, BODY = np.array([30, 50, 90]), np.array([250, 190, 90])
SPEED, NOISE_STD, HALF_WIDTH = 0.1, 0.05, 0.1
PAN_PER_RADIAN = 0.2
GOAL_WIDTH = np.array([0.35, 0.7])


class SyntheticReach(PosableScene):
    """A square moves in the lower half of the frame, with the action as its velocity.

    The reward is up to 1 per step near the centre of that half. The initial position is random and each step adds
    noise, so an open-loop policy gets a low return. A twin fits in the upper half.
    """

    domain = "synthetic"
    time_limit = 50
    twin_shift = (-0.5, 0.0)

    def __init__(self, image_size: ImageSize = 16, action_repeat: int = 2, layers: bool = False) -> None:
        super().__init__(image_size, 2, action_repeat, layers)
        self._position, self._pan = np.zeros(2, np.float32), np.zeros(2)
        self._background, self._body = BACKGROUND, BODY

    def reset_state(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._position = rng.uniform(-1, 1, 2).astype(np.float32)

    def step_physics(self, action: np.ndarray) -> tuple[float, bool]:
        displacement = SPEED * action + NOISE_STD * self._rng.normal(size=2)
        self._position = np.clip(self._position + displacement, -1, 1).astype(np.float32)
        return float(np.exp(-((self._position / GOAL_WIDTH) ** 2).sum())), False

    def render(self) -> np.ndarray:  # type: ignore[override]
        image = self._background + self._compute_coverage()[..., None] * (self._body - self._background)
        return image.round().astype(np.uint8)

    def render_layers(self) -> np.ndarray:
        return np.where(self._compute_coverage() > 0, Layer.AGENT, Layer.BACKDROP).astype(np.uint8)

    def get_qpos(self) -> np.ndarray:
        return self._position.copy()

    def get_state(self) -> dict[str, np.ndarray]:
        return {"position": self.get_qpos()}

    def get_pose(self) -> np.ndarray:
        return self.get_qpos()

    def render_pose(self, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._position = qpos
        return self.render(), self._compute_coverage() > 0

    def copy_state_from(self, other: Self) -> None:
        self._position, self._pan = other._position, np.zeros(2)

    def shift_colours(self, sky: np.ndarray, floor: np.ndarray, body: np.ndarray) -> None:
        self._background, self._body = np.clip([BACKGROUND + 255 * sky, BODY + 255 * body], 0, 255)

    def orbit_camera(self, azimuth: float, elevation: float) -> None:
        """Translate the view, because the scene is two-dimensional."""
        self._pan = -PAN_PER_RADIAN * np.array([azimuth, elevation])

    def _compute_coverage(self) -> np.ndarray:
        """Return the fraction of each pixel that the square covers, so that sub-pixel motion is visible."""
        centre = np.array([0.5, 0.75]) + self._position * (np.array([0.5, 0.25]) - HALF_WIDTH) + self._pan
        rows, columns = (
            np.clip(HALF_WIDTH * side + 0.5 - np.abs(np.arange(side) + 0.5 - coordinate * side), 0, 1)
            for side, coordinate in zip(self.frame_shape, centre[::-1], strict=True)
        )
        return np.outer(rows, columns)
