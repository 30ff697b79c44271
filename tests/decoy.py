"""A distractor for synthetic_reach that is outside the distribution of SCMA's warm-start corruptions."""

import numpy as np

from lit_wm.envs import Distractor
from lit_wm.envs.scene import Info, Layer
from lit_wm.envs.synthetic import BODY


class Decoy(Distractor):
    """Swaps red and blue, and adds a square of the agent's original colour on a random walk in the lower half."""

    def begin(self, rng: np.random.Generator) -> None:
        self.rng, self.corner = rng, rng.integers([8, 0], [14, 14])

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        image[:] = image[..., ::-1].copy()
        top, left = self.corner = np.clip(self.corner + self.rng.integers(-1, 2, 2), [8, 0], [13, 13])
        square = np.s_[top : top + 3, left : left + 3]
        image[square][layers[square] < Layer.AGENT] = BODY
        return {}
