"""Labelled image grids of a module's inputs and predictions."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from lit_wm.engine.batches import Batch, stack_sequences, to_rows
from lit_wm.engine.protocols import SupportsVisualization
from lit_wm.envs.episode import Episode
from lit_wm.evaluation.image_descriptions import PREDICTION_STARTS

MAX_CLIP_COUNT, CLIP_LENGTH, FILMSTRIP_COLUMNS = 6, 50, 8
CELL_PIXELS, BORDER_PIXELS, PREDICTION_COLOUR = 64, 3, "#ff50ff"
DISPLAYED_WIDTH, DISPLAYED_HEIGHT, DISPLAYED_FONT_SIZE = 235, 185, 12
"""The screen pixels that a default TensorBoard card leaves for a grid's cells, and the size of a legible label."""


def make_grid(rows: dict[str, np.ndarray], frame_indices: Sequence[int] | int | None = None) -> Image.Image:
    """Return a labelled grid with one row for each entry of `rows`, which are uint8 frames [N, H, W, 3].

    `frame_indices` is the frame index of each column, by default 0 to N - 1. If it is an int, the columns are
    N episodes at that frame index.
    """
    cells = np.stack(list(rows.values()))
    scale, column_count = max(1, CELL_PIXELS // cells.shape[2]), cells.shape[1]
    cells = cells.repeat(scale, 2).repeat(scale, 3)
    if isinstance(frame_indices, int):
        indices: Sequence[int] = [frame_indices] * column_count
        header, footer = ["episode", *range(1, column_count + 1)], f"frame {frame_indices}"
    else:
        indices = range(column_count) if frame_indices is None else frame_indices
        header, footer = ["frame", *indices], ""
    starts = [PREDICTION_STARTS.get(name, np.inf) for name in rows]
    _draw_borders(cells, np.less_equal.outer(starts, indices))
    legend = f"predicted from frame {min(starts)} on" if min(starts) < np.inf else ""
    return _add_labels(cells, list(rows), list(map(str, header)), footer, legend)


def _draw_borders(cells: np.ndarray, is_predicted: np.ndarray) -> None:
    """Draw a border in place on each of `cells` [R, N, H, W, 3] for which `is_predicted` [R, N] is true."""
    is_border = np.ones(cells.shape[2:4], bool)
    is_border[BORDER_PIXELS:-BORDER_PIXELS, BORDER_PIXELS:-BORDER_PIXELS] = False
    cells[is_predicted[..., None, None] & is_border] = ImageColor.getrgb(PREDICTION_COLOUR)


def _add_labels(cells: np.ndarray, row_names: list[str], header: list[str], footer: str, legend: str) -> Image.Image:
    """Return `cells` [R, N, H, W, 3] as one image. `header` is the columns' title, followed by their N labels."""
    mosaic = Image.fromarray(rearrange(cells, "row column h w c -> (row h) (column w) c"))
    cell_height, cell_width = cells.shape[2:4]
    reduction = max(1, mosaic.width / DISPLAYED_WIDTH, mosaic.height / DISPLAYED_HEIGHT)
    size = round(min(DISPLAYED_FONT_SIZE * reduction, 0.8 * min(cell_height, cell_width)))
    padding, line_height = size // 4, _render_label("", size).height
    margin = 2 * padding + max(_render_label(text, size).width for text in [*row_names, header[0], "frame 00"])
    width = margin + max(mosaic.width, _render_label(legend, size).width + padding)
    image = Image.new("RGB", (width, mosaic.height + 2 * line_height))
    image.paste(mosaic, (margin, line_height))
    image.paste("white", (padding, 0), _render_label(header[0], size))
    for index, label in enumerate(_render_label(text, size) for text in header[1:]):
        image.paste("white", (margin + index * cell_width + (cell_width - label.width) // 2, 0), label)
    for index, name in enumerate(row_names):
        top = line_height + index * cell_height + (cell_height - line_height) // 2
        image.paste("white", (padding, top), _render_label(name, size))
    image.paste("white", (padding, image.height - line_height), _render_label(footer, size))
    image.paste(PREDICTION_COLOUR, (margin, image.height - line_height), _render_label(legend, size))
    return image


@lru_cache(256)
def _render_label(text: str, size: int) -> Image.Image:
    """Return a mask of `text` in bold, because TensorBoard's nearest-neighbour scaling drops thin strokes."""
    font = ImageFont.load_default(size)
    mask = Image.new("L", (int(font.getlength(text)) + 2, size * 5 // 4))
    ImageDraw.Draw(mask).text((1, mask.height / 2), text, 255, font, "lm", stroke_width=size / 60)
    return mask


def to_uint8(images: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: (255 * image).round().byte().cpu().numpy() for name, image in images.items()}


def extract_center_clips(
    episodes: list[Episode], max_length: int, device: torch.device, privileged: tuple[str, ...] = ()
) -> Batch:
    """Return a batch of clips of up to `max_length` frames, from the centre of the longest `episodes`."""
    longest = sorted(episodes, key=lambda episode: -len(episode["action"]))[:MAX_CLIP_COUNT]
    length = min(max_length, len(longest[-1]["action"]))
    clips = []
    for episode in longest:
        start = (len(episode["action"]) - length) // 2
        clips.append({key: rows[start : start + length] for key, rows in to_rows(episode, privileged).items()})
    return stack_sequences(clips, device)


def draw_image_rows(module: SupportsVisualization, episodes: list[Episode]) -> dict[str, np.ndarray]:
    """Return `module.draw` on clips of `episodes`, as uint8 [T, B, H, W, 3], after their `clean` frames if any."""
    rows = to_uint8(module.draw(extract_center_clips(episodes, CLIP_LENGTH, module.device, module.privileged)))
    if not rows or not all("clean" in episode for episode in episodes):
        return rows
    clean = extract_center_clips(episodes, CLIP_LENGTH, torch.device("cpu"), ("clean",))["clean"].numpy()
    has_same_shape = all(frames.shape[1:] == clean.shape[1:] for frames in rows.values())
    return {"clean": clean} | rows if has_same_shape else rows


def make_filmstrip(rows: dict[str, np.ndarray]) -> Image.Image:
    """Return a grid of evenly spaced frames from the first sequence of `rows` [T, B, H, W, 3]."""
    indices = np.unique(np.linspace(0, min(map(len, rows.values())) - 1, FILMSTRIP_COLUMNS).astype(int))
    return make_grid({name: frames[indices, 0] for name, frames in rows.items()}, indices.tolist())


def make_video_frames(rows: dict[str, np.ndarray]) -> Iterator[Image.Image]:
    """Yield a grid for each frame index of `rows` [T, B, H, W, 3], with a column for each sequence."""
    for index in range(min(map(len, rows.values()))):
        yield make_grid({name: frames[index] for name, frames in rows.items()}, index)
