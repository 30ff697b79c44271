"""Distractors that change the scene itself: its colours, or the camera."""

from typing import cast

import gymnasium as gym
import numpy as np

from lit_wm.common.seeding import derive_seed
from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.scene import Info, PosableScene

PALETTE_COUNT, COLOUR_STD = 100, 0.2
VIEW_PERIOD, AZIMUTH_DEGREES, ELEVATION_DEGREES = 100, 18.0, 12.0


class ColourAndCameraDistractor(Distractor):
    """Renders each frame again with `scene`, a second instance of the scene, so that the clean frame is preserved.

    `color_hard` samples one of 100 fixed palettes per episode. `moving_view` moves the camera along the same path
    in every episode. This wrapper replaces the whole frame, so it must be the innermost distractor.
    """

    seed_name = "Restaged"  # Stored runs derived their palette seeds from this name.

    def __init__(self, env: gym.Env, scene: PosableScene, recolour: bool, move_view: bool) -> None:
        super().__init__(env)
        self._scene, self._recolour, self._move_view = scene, recolour, move_view
        if hasattr(scene, "render_fine_layers"):  # The layers must match the frame that is shown.
            self.render_fine_layers = scene.render_fine_layers

    def begin(self, rng: np.random.Generator) -> None:
        if self._recolour:
            palette = np.random.default_rng(derive_seed("palette", int(rng.integers(PALETTE_COUNT))))
            self._scene.shift_colours(*palette.normal(0, COLOUR_STD, (3, 3)))

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        self._scene.copy_state_from(cast(PosableScene, self.unwrapped))
        if self._move_view:
            offset = compute_camera_offset(time * self._scene.action_repeat)
            self._scene.orbit_camera(np.radians(AZIMUTH_DEGREES * offset), np.radians(ELEVATION_DEGREES * abs(offset)))
        image[:], layers[:] = self._scene.render(), self._scene.render_layers()
        return {}

    def close(self) -> None:
        self._scene.close()
        super().close()


def compute_camera_offset(sim_step: int) -> float:
    """Return a triangle wave of `sim_step`: 1 at step 0, and -1 half a period later."""
    return abs(4 * (sim_step / VIEW_PERIOD % 1) - 2) - 1
