"""AD3's Agent Shifted distractor: a twin of the agent replays recorded motion behind it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.distractors.motion import MotionBank
from lit_wm.envs.scene import Info, Layer, PosableScene

SPRITE_CACHE_BYTES = 64 * 2**20


class Sprite(NamedTuple):
    """The twin's pixels in one frame."""

    rows: np.ndarray
    columns: np.ndarray
    colours: np.ndarray
    pose: np.ndarray


class SpriteCache:
    """Sprites by `qpos`, up to `SPRITE_CACHE_BYTES`. Twins with the same appearance may share one cache."""

    def __init__(self) -> None:
        self._sprites: dict[bytes, Sprite] = {}
        self._byte_count = 0

    def get_or_render(self, qpos: np.ndarray, render: Callable[[np.ndarray], Sprite]) -> Sprite:
        """Return the stored sprite of `qpos`, or else `render(qpos)`."""
        if (sprite := self._sprites.get(qpos.tobytes())) is None:
            sprite = render(qpos)
            if self._byte_count < SPRITE_CACHE_BYTES:
                self._sprites[qpos.tobytes()] = sprite
                self._byte_count += sum(part.nbytes for part in sprite)
        return sprite


class ShiftedAgent(Distractor):
    """`twin` is a second instance of the scene, posed from `bank` and rendered by its camera.

    With `random_start`, an episode begins at a random frame of its motion. `info` also contains `twin_qpos`,
    `twin_pose` and `twin_action` (the mean of the twin's actions that led to this frame).
    """

    def __init__(
        self,
        env: gym.Env,
        twin: PosableScene,
        bank: MotionBank,
        shift: Sequence[float] | None,
        random_start: bool,
        sprites: SpriteCache,
    ) -> None:
        super().__init__(env)
        self._twin, self._bank, self._random_start, self._sprites = twin, bank, random_start, sprites
        self._shift = np.round(np.multiply(shift or twin.twin_shift, twin.frame_shape)).astype(int)

    def begin(self, rng: np.random.Generator) -> None:
        self._motion = self._bank.get_motion(self._bank.indices[int(rng.integers(len(self._bank.indices)))])
        self._start = self._motion.sample_start(rng, self._twin.time_limit) if self._random_start else 0

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        previous_step, step = (self._start + index * self._twin.action_repeat for index in (max(time - 1, 0), time))
        row = self._motion.get_row_index(step)
        rows, columns, colours, pose = self._sprites.get_or_render(self._motion.qpos[row], self._render_sprite)
        visible = layers[rows, columns] < Layer.TWIN
        image[rows[visible], columns[visible]] = colours[visible]
        layers[rows[visible], columns[visible]] = Layer.TWIN
        return {
            "twin_qpos": self._motion.qpos[row].copy(),
            "twin_pose": pose.copy(),
            "twin_action": self._motion.compute_mean_action(previous_step, step),
        }

    def close(self) -> None:
        self._twin.close()
        super().close()

    def _render_sprite(self, qpos: np.ndarray) -> Sprite:
        image, mask = self._twin.render_pose(qpos)
        shifted = np.argwhere(mask) + self._shift
        inside = ((shifted >= 0) & (shifted < mask.shape)).all(axis=1)
        rows, columns = shifted[inside].astype(np.uint16).T
        return Sprite(rows, columns, image[mask][inside], self._twin.get_pose())
