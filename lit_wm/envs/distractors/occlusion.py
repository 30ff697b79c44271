"""SCMA's occlusion distractor."""

import numpy as np

from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.frames import to_height_width
from lit_wm.envs.scene import Info, Layer

GREY = 128


class Occlusion(Distractor):
    """A grey rectangle hides a quarter of each camera's view, at a random position in each frame."""

    def begin(self, rng: np.random.Generator) -> None:
        self._position_rng = rng

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        height, width = to_height_width(self.get_wrapper_attr("image_size"))
        for offset in range(0, image.shape[1], width):
            top, left = self._position_rng.integers([height // 2 + 1, width // 2 + 1])
            region = np.s_[top : top + height // 2, offset + left : offset + left + width // 2]
            image[region], layers[region] = GREY, Layer.OCCLUDER
        return {}
