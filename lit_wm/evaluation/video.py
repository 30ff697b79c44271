"""The video of `test`: each episode at high resolution, beside the module's reconstructions."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lit_wm.engine.batches import stack_sequences, to_rows
from lit_wm.engine.protocols import SupportsVisualization
from lit_wm.envs import EnvConfig
from lit_wm.envs.config import OTHER_TASKS
from lit_wm.envs.episode import Episode
from lit_wm.envs.frames import LARGEST_SIDE, SMALLEST_SIDE
from lit_wm.envs.pool import SimulatorPool
from lit_wm.evaluation.image_grids import to_uint8

FRAME_HEIGHT, MAX_FRAMES = 256, 1001
TEXT_OUTLINE: dict[str, Any] = {"stroke_width": 1, "stroke_fill": "black"}
PANEL_CAPTIONS = {
    "truth": "camera",
    "cluttered": "camera",
    "clean": "clean",
    "denoised": "denoised",
    "joint": "model",
    "task": "task branch",
    "distractor": "distractor branch",
    "mask": "mask",
}
"""The captions of the panels: the episode's `clean` frames, and entries of `module.draw`."""


class _LargeFrameConfig(EnvConfig):
    largest_side = FRAME_HEIGHT * LARGEST_SIDE // SMALLEST_SIDE


def _get_large_width(episode: Episode) -> int:
    """Return the width of a large frame of `episode`: a multiple of 4, so that half-size panels have even widths."""
    height, width = episode["image"].shape[1:3]
    return 4 * round(FRAME_HEIGHT * (width or height) / height / 4)


def render_large_frames(config: EnvConfig, run_seed: int, seed: int, episode: Episode) -> np.ndarray:
    """Return large frames by replaying `episode` from `seed`, or its stored frames if it cannot be reproduced."""
    depends_on_size = any("." in name or name == "occlusion" for name in config.distractors)
    if config.is_custom or config.task in OTHER_TASKS or depends_on_size:
        return episode["image"]
    settings: dict[str, Any] = asdict(config) | {"image_size": f"{FRAME_HEIGHT}x{_get_large_width(episode)}"}
    settings["observation_key"] = None
    actions, padding = iter(episode["action"][1:]), episode["action"][0]
    with closing(SimulatorPool(_LargeFrameConfig(**settings), 1, run_seed)) as pool:
        (replayed,) = pool.run_episodes([seed], lambda images: next(actions, padding)[None], split="test")
    if isinstance(replayed, dict) and np.array_equal(replayed["qpos"], episode["qpos"]):
        return replayed["image"]
    return episode["image"]


def compose_video_frames(module: object, episode: Episode, large_frames: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each of `large_frames`, with half-size panels to its right in columns of two."""
    rows: dict[str, np.ndarray] = {}
    if isinstance(module, SupportsVisualization) and episode["image"].size:
        prefix = {key: values[:MAX_FRAMES] for key, values in to_rows(episode, module.privileged).items()}
        rows = to_uint8(module.draw(stack_sequences([prefix], module.device)))
        rows |= {"clean": episode["clean"][:, None]} if "clean" in episode else {}
    names, font = [name for name in PANEL_CAPTIONS if name in rows], ImageFont.load_default(12)
    width = _get_large_width(episode)
    panel_width, panel_height = width // 2, FRAME_HEIGHT // 2
    for step, frame in enumerate(large_frames[:MAX_FRAMES]):
        canvas = Image.new("RGB", (width + panel_width * -(-len(names) // 2), FRAME_HEIGHT))
        canvas.paste(_enlarge_frame(frame, (width, FRAME_HEIGHT)))
        for index, name in enumerate(names):
            x, y = width + panel_width * (index // 2), panel_height * (index % 2)
            canvas.paste(_enlarge_frame(rows[name][step, 0], (panel_width, panel_height)), (x, y))
            position = x + 4, y + panel_height - 4
            ImageDraw.Draw(canvas).text(position, PANEL_CAPTIONS[name], "white", font, "ld", **TEXT_OUTLINE)
        yield np.asarray(canvas)


def _enlarge_frame(frame: np.ndarray, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(frame).resize(size, Image.Resampling.NEAREST)
