"""The layout and the value range of a camera, inferred from its space and checked against its real images."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.envs.frames import CHANNEL_COUNTS, SMALLEST_SIDE, InvalidImageError, is_image

ValueRange = tuple[float, float]
FLOAT_RANGES: list[ValueRange] = [(0, 1), (-1, 1), (0, 255)]
INTEGER_RANGES: list[ValueRange] = [(0, 255), (0, 65_535)]
RANGE_TOLERANCE, MAX_UNUSED_FACTOR = 0.01, 64
MAX_GRID_CODE, MAX_GRID_SIDE = 16, 32
DEPTH_OCTAVES, OCTAVES_PER_HUE_CYCLE = (-8, 16), 4


class ImageFormat(NamedTuple):
    """Converts images of `shape` to uint8 RGB. Of a stack it keeps the newest frame, since the model is recurrent."""

    shape: Sequence[int]
    channel_axis: int | None
    """-1 or -3, or None if a frame has only rows and columns. Earlier axes of `shape` are stacks."""
    channels: Sequence[int]
    """The start and the stop of the newest frame's one or three channels."""
    value_range: ValueRange | None
    """The values of black and white, or None for depth."""
    is_float: bool

    def accepts_image(self, image: np.ndarray) -> bool:
        """Return whether `image` has this format, after any batch axes."""
        has_layout = list(image.shape[-len(self.shape) :]) == list(self.shape)
        return has_layout and (image.dtype.kind == "f") == self.is_float and self._is_in_range(image)

    def _is_in_range(self, image: np.ndarray) -> bool:
        if self.value_range is None or (image.dtype == np.uint8 and tuple(self.value_range) == (0, 255)):
            return True
        return _contains_extremes(self.value_range, float(image.min()), float(image.max()))

    def convert_image(self, image: np.ndarray) -> np.ndarray:
        """Return `image` [..., *shape] as uint8 [..., H, W, 3]."""
        if not self.accepts_image(image):
            expected = f"shape {tuple(self.shape)} and values in {list(self.value_range or [])}"
            actual = f"{image.dtype} of shape {image.shape}, from {image.min()} to {image.max()}"
            raise LitWMError(f"A camera began with images of {expected}, and now gives {actual}. Correct its space.")
        frame_rank = 2 if self.channel_axis is None else 3
        newest: list[Any] = [..., *[-1] * (len(self.shape) - frame_rank), *[slice(None)] * frame_rank]
        frame = image[*newest]
        if self.channel_axis != -1:
            frame = frame[..., None] if self.channel_axis is None else np.moveaxis(frame, self.channel_axis, -1)
        frame = frame[..., slice(*self.channels)]
        if self.value_range is None:
            return _colour_depth(frame[..., 0])
        low, high = self.value_range
        if frame.dtype != np.uint8 or (low, high) != (0, 255):
            frame = (255 * ((frame.astype(np.float32) - low) / (high - low)).clip(0, 1)).round().astype(np.uint8)
        return frame.repeat(3, -1) if frame.shape[-1] == 1 else frame


def _colour_depth(depth: np.ndarray) -> np.ndarray:
    """Return colours that resolve `depth` in any unit: red rises with its logarithm, and green and blue cycle."""
    distance = np.nan_to_num(np.abs(depth.astype(np.float32)))
    octave = np.log2(distance.clip(*np.exp2(DEPTH_OCTAVES, dtype=np.float32)))
    phase = 2 * np.pi * octave / OCTAVES_PER_HUE_CYCLE
    colour = [(octave - DEPTH_OCTAVES[0]) / np.ptp(DEPTH_OCTAVES), (1 + np.sin(phase)) / 2, (1 + np.cos(phase)) / 2]
    return (255 * np.stack(colour, -1) * (distance > 0)[..., None]).round().astype(np.uint8)


def is_camera(shape: Sequence[int], dtype: np.dtype | None) -> bool:
    """Return whether arrays of `shape` and `dtype` are images or stacks of them, and not tables or feature grids."""
    is_large = sum(side >= MAX_GRID_SIDE for side in shape) >= 2
    if len(shape) == 2:
        return is_large or (is_image(shape) and dtype == np.uint8)
    if len(shape) < 3 or (dtype == np.bool and not is_large):
        return False
    channel_count, *sides = sorted(shape[-3:])
    if is_image(shape[-3:]):
        return is_large or channel_count != 4 or dtype == np.uint8
    return min(shape[-3], shape[-1]) == channel_count < min(sides) and min(sides) >= SMALLEST_SIDE


def infer_image_format(
    name: str, samples: Sequence[np.ndarray], bounds: ValueRange, stack_axes: int = 0, legacy: bool = False
) -> ImageFormat:
    """Return the format of the camera `name`.

    Args:
        name: The camera, for error messages.
        samples: Its first few consecutive images.
        bounds: The range that its space declares.
        stack_axes: The number of leading axes that are known to be frame stacks.
        legacy: Trust stack-like shapes and read depth as grey, as `data.env_version` 1 does.
    """
    images = np.stack(samples)
    shape, is_float = images.shape[1:], images.dtype.kind == "f"
    if not is_camera(shape[stack_axes:], images.dtype):
        raise InvalidImageError(f"{name} is declared as an image, but has the shape {shape}.")
    frames = images.reshape(len(images), -1, *shape[stack_axes:])[:, -1]
    while frames.ndim > 4:
        if not (legacy or _is_stack(frames)):
            raise _make_layout_error(name, shape)
        frames = frames[:, -1]
    axis = None if frames.ndim == 3 else -1 if frames.shape[-1] <= frames.shape[-3] else -3
    channels = _find_newest_channels(np.moveaxis(frames, axis, 1), legacy) if axis else (0, 1)
    if channels is None:
        raise _make_layout_error(name, shape)
    finite = frames[np.isfinite(frames)].astype(float)
    extremes = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if axis and max(frames.shape[1:]) < MAX_GRID_SIDE and _is_code_grid(frames[0], bounds):
        codes = f"{frames[0].min()} to {frames[0].max()}"
        raise InvalidImageError(
            f"{name} is a grid of codes from {codes}, not an image. Pass --data.observation_key render."
        )
    if channels[1] - channels[0] == 1 and not legacy and _is_depth(images.dtype, bounds, *extremes):
        return ImageFormat(shape, axis, channels, None, is_float)
    return ImageFormat(shape, axis, channels, find_value_range(name, images.dtype, bounds, *extremes), is_float)


def _make_layout_error(name: str, shape: Sequence[int]) -> InvalidImageError:
    return InvalidImageError(
        f"{name} has the shape {tuple(shape)}, but its values are neither one opaque image nor a stack of consecutive "
        "frames. Give each camera, and any depth, its own key in a Dict, or drop the alpha channel."
    )


def _is_code_grid(image: np.ndarray, bounds: ValueRange) -> bool:
    """Return whether `image` holds a few small integers, as MiniGrid's observations do."""
    is_dark = image.dtype == np.uint8 and image.max() <= MAX_GRID_CODE < bounds[1]
    return bool(is_dark) and len(np.unique(image)) > 2


def _find_newest_channels(planes: np.ndarray, legacy: bool) -> tuple[int, int] | None:
    """Return the range of the newest frame's channels in `planes` [T, C, H, W], or None if it is ambiguous."""
    count = planes.shape[1]
    if count % 3 == 0:
        is_textured_and_moving = np.ptp(planes[0, -1].astype(float)) > 0 and (planes != planes[:, :1]).any()
        if is_textured_and_moving and not legacy and _is_shifting(planes):
            return count - 1, count
        is_colour = legacy or _is_stack(planes.reshape(len(planes), count // 3, -1))
        return (count - 3, count) if is_colour else None
    if count == max(CHANNEL_COUNTS) and np.isin(alpha := np.unique(planes[:, -1]), (1, 255)).all() and len(alpha) == 1:
        return 0, 3
    return (count - 1, count) if _is_stack(planes) else None


def _is_shifting(stacks: np.ndarray) -> bool:
    """Return whether each of `stacks` [T, K, ...] is the previous one, advanced by one frame."""
    return len(stacks) > 1 and all(np.array_equal(new[:-1], old[1:], equal_nan=True) for old, new in pairwise(stacks))


def _is_stack(stacks: np.ndarray) -> bool:
    """Return whether `stacks` [T, K, ...] advance frame by frame, or begin padded with zeros or their first frame."""
    *padding, newest = stacks[0]
    return all(np.array_equal(frame, newest) or not frame.any() for frame in padding) or _is_shifting(stacks)


def _is_depth(dtype: np.dtype, bounds: ValueRange, smallest: float, largest: float) -> bool:
    """Return whether a single channel holds distances, and not grey levels."""
    is_grey = dtype in (np.uint8, np.bool) or (bounds in FLOAT_RANGES and _contains_extremes(bounds, smallest, largest))
    is_signed = smallest < 0 < largest and dtype.kind == "f"
    return not (is_grey or is_signed or -MAX_UNUSED_FACTOR < bounds[0] < 0)


def _contains_extremes(value_range: ValueRange, smallest: float, largest: float) -> bool:
    low, high = value_range
    return low - (margin := RANGE_TOLERANCE * (high - low)) <= smallest and largest <= high + margin


def find_value_range(name: str, dtype: np.dtype, bounds: ValueRange, smallest: float, largest: float) -> ValueRange:
    """Return the values of black and white: the declared `bounds`, unless the real extremes contradict them."""
    width = bounds[1] - bounds[0]
    is_plausible = 0 < width <= INTEGER_RANGES[-1][1] and _contains_extremes(bounds, smallest, largest)
    if dtype == np.uint8:
        return bounds if is_plausible and bounds[1] <= MAX_GRID_CODE else (0, 255)
    candidates = FLOAT_RANGES if dtype.kind == "f" else INTEGER_RANGES
    usual = next((candidate for candidate in candidates if _contains_extremes(candidate, smallest, largest)), None)
    if is_plausible and not (usual and largest > 0 and width > MAX_UNUSED_FACTOR * (usual[1] - usual[0])):
        return bounds
    if usual is None:
        raise InvalidImageError(
            f"{name} declares pixels in {list(bounds)}, but gives {smallest:g} to {largest:g}. Correct its bounds."
        )
    return usual
