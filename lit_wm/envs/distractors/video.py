"""Video backgrounds: grey as in AD3, or in colour as in SCMA."""

from collections.abc import Callable, Iterator, Sequence

import gymnasium as gym
import numpy as np
from scipy.ndimage import uniform_filter

from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.distractors.clips import Clip, load_colour_frames
from lit_wm.envs.scene import Info, Layer

NEIGHBOURHOOD = 3, 3, 1
FrameSource = Callable[[np.random.Generator], Iterator[np.ndarray]]
"""Returns an infinite iterator over the grey frames (uint8, [H, W]) of one episode."""


class Video(Distractor):
    """Replaces the backdrop and, with `cover_floor`, the floor."""

    def __init__(self, env: gym.Env, cover_floor: bool, blend_edges: bool) -> None:
        super().__init__(env)
        self._last_covered_layer = Layer.FLOOR if cover_floor else Layer.BACKDROP
        blend_edges = blend_edges and env.has_wrapper_attr("render_fine_layers")
        self._render_fine_layers = env.get_wrapper_attr("render_fine_layers") if blend_edges else None

    def replace_background(self, image: np.ndarray, layers: np.ndarray, frame: np.ndarray) -> None:
        covered, frame = layers <= self._last_covered_layer, np.broadcast_to(frame, image.shape)
        edges = np.zeros_like(covered)
        if self._render_fine_layers:
            fine_covered = self._render_fine_layers() <= self._last_covered_layer
            coverage = fine_covered.reshape(len(image), 2, -1, 2).mean((1, 3))
            edges = (coverage > 0) & (coverage < 1) & (covered | (layers == Layer.AGENT) | (layers == Layer.FLOOR))
            background = _average_neighbours(image, covered & (coverage == 1))[edges]
            image[edges] = (image[edges] + coverage[edges, None] * (frame[edges] - background)).round().clip(0, 255)
        np.copyto(image, frame, where=(covered & ~edges)[..., None])
        layers[covered] = Layer.VIDEO


def _average_neighbours(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return each pixel's mean colour over its neighbours in `mask`, or over all of `mask` if it has none."""
    weight = mask[..., None].astype(np.float32)
    sums = uniform_filter(np.dstack([image * weight, weight]), NEIGHBOURHOOD)
    mean_colour = image[mask].sum(0) / max(mask.sum(), 1)
    return (sums[..., :3] + 1e-3 * mean_colour) / (sums[..., 3:] + 1e-3)


class GreyVideo(Video):
    """Shows one frame of `frame_source` for each observation.

    A walking agent keeps its floor, in grey, because nothing else shows its speed to a tracking camera.
    """

    def __init__(self, env: gym.Env, frame_source: FrameSource, blend_edges: bool = True) -> None:
        super().__init__(env, not env.get_wrapper_attr("walks_on_floor"), blend_edges)
        self._frame_source = frame_source

    def begin(self, rng: np.random.Generator) -> None:
        self._frames = self._frame_source(rng)

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        self.replace_background(image, layers, next(self._frames)[..., None])
        floor = layers == Layer.FLOOR
        image[floor] = image[floor].mean(axis=-1, keepdims=True)
        return {}


class ColourVideo(Video):
    """Samples one of `clips` per episode, and loops it from its first frame."""

    def __init__(self, env: gym.Env, clips: Sequence[Clip], cover_floor: bool, blend_edges: bool = True) -> None:
        super().__init__(env, cover_floor, blend_edges)
        self._clips = clips

    def begin(self, rng: np.random.Generator) -> None:
        size, limit, repeat = map(self.get_wrapper_attr, ("image_size", "time_limit", "action_repeat"))
        self._frames = load_colour_frames(self._clips[int(rng.integers(len(self._clips)))], size, limit // repeat + 2)

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        self.replace_background(image, layers, self._frames[time % len(self._frames)])
        return {}
