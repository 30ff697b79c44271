"""Conversion of images to frames: uint8 RGB, with several cameras concatenated along the width."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from lit_wm.common.errors import LitWMError

CHANNEL_COUNTS = (1, 3, 4)
SMALLEST_SIDE, LARGEST_SIDE = 16, 128
ImageSize = int | str
"""The side length of a square, or HEIGHTxWIDTH as in 96x128."""


class InvalidImageError(LitWMError):
    """An array has the shape of an image, but its values are not pixels."""


def to_height_width(size: ImageSize) -> tuple[int, int]:
    height, _, width = str(size).partition("x")
    return int(height), int(width or height)


def parse_image_size(
    size: ImageSize | Sequence[int], max_side: int = LARGEST_SIDE, setting: str = "data.image_size"
) -> ImageSize:
    """Validate `size` and return its canonical form: an int if it is square, else "HEIGHTxWIDTH"."""
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size).lower().replace(" ", "")
    sides = to_height_width(text) if re.fullmatch(r"\d+(x\d+)?", text) else (0, 0)
    if not SMALLEST_SIDE <= min(sides) <= max(sides) <= max_side:
        raise LitWMError(f"{setting} must be a side, or HEIGHTxWIDTH, from {SMALLEST_SIDE} to {max_side}, not {size}.")
    return sides[0] if sides[0] == sides[1] else f"{sides[0]}x{sides[1]}"


def is_image(shape: Sequence[int]) -> bool:
    """Return whether `shape` is that of a grey, RGB or RGBA image, with the channels first or last."""
    sides = [side for side in shape if side > max(CHANNEL_COUNTS)]
    return len(sides) == 2 and (len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) in CHANNEL_COUNTS))


def find_channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of `shape` (-3 or -1) with the RGB channels of one or more frames: the shortest. Else None."""
    first, middle, last = shape[-3:]
    if first % 3 == 0 and first < min(middle, last):
        return -3
    return -1 if last % 3 == 0 and last < min(first, middle) else None


def to_rgb(image: np.ndarray) -> np.ndarray:
    image = np.atleast_3d(image)
    image = image if image.shape[-1] in CHANNEL_COUNTS else np.moveaxis(image, 0, -1)
    if image.shape[-1] == 4 and image[..., 3].min() < 255:
        raise InvalidImageError(
            "An image has four channels, and the fourth is not opaque, so it may be a stack of four grey frames. "
            "Pass a single frame, or drop the alpha channel."
        )
    return image.repeat(3, -1) if image.shape[-1] == 1 else image[..., :3]


def to_frame(image: np.ndarray | Image.Image, size: ImageSize) -> np.ndarray:
    """Return `image` resized to `size` without cropping, as a new uint8 RGB array."""
    if isinstance(image, Image.Image) and image.mode.startswith(("I", "F")):
        raise InvalidImageError(f"An image has more than 8 bits per value (mode {image.mode}). Use a colour camera.")
    rgb = image.convert("RGB") if isinstance(image, Image.Image) else Image.fromarray(to_rgb(image))
    return np.array(rgb.resize(to_height_width(size)[::-1], Image.Resampling.BILINEAR, reducing_gap=2))


def resize_images(images: np.ndarray, size: ImageSize) -> np.ndarray:
    """Return the uint8 RGB `images` [..., H, W, 3] at `size`. If they have that size, they are not copied."""
    if images.shape[-3:-1] == to_height_width(size):
        return images
    return to_frame(images, size) if images.ndim == 3 else np.stack([resize_images(row, size) for row in images])


def join_cameras(frames: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(frames), -2)
