"""The cameras of files that declare no observation space. Their image formats are inferred from their arrays."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from lit_wm.datamodules.recordings.source import Selection, report_as_corrupt
from lit_wm.envs.frames import ImageSize, is_image, to_frame
from lit_wm.envs.image_format import ImageFormat, find_value_range, infer_image_format, is_camera
from lit_wm.envs.observation_codec import ObservationCodec

SAMPLE_COUNT = 4
UNBOUNDED = (-math.inf, math.inf)


def find_cameras(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `arrays`, NumPy arrays or HDF5 datasets, whose rows are images or stacks of them."""
    return {key: rows for key, rows in arrays.items() if is_camera(rows.shape[1:], rows.dtype)}


def add_default_camera(selection: Selection, cameras: Mapping[str, Any]) -> Selection:
    """Return `selection` with the only uint8 camera as its default key. Single frames take precedence over stacks."""
    uint8_keys = [key for key, rows in cameras.items() if rows.dtype == np.uint8]
    candidates = [key for key in uint8_keys if is_image(cameras[key].shape[1:])] or uint8_keys
    has_default = not selection.keys and len(candidates) == 1 < len(cameras)
    return selection._replace(keys=candidates[0]) if has_default else selection


def infer_camera_format(key: str, rows: Any, span: slice = slice(None)) -> ImageFormat | None:
    """Return the format of the episode `rows[span]`, or None if it has plain uint8 images, grey or RGB."""
    name, indices, shape = f"The camera {key}", range(len(rows))[span], rows.shape[1:]
    if rows.dtype == np.uint8 and is_image(shape) and 4 not in shape:
        return None
    samples = [rows[index] for index in indices[:SAMPLE_COUNT]]
    if rows.dtype in (np.uint8, np.bool):  # With the bounds (0, 1), dark frames are not refused as grids of codes.
        image_format = infer_image_format(name, samples, (0, 1), legacy=True)
        return image_format._replace(value_range=(0, 255 if rows.dtype == np.uint8 else 1))
    image_format = infer_image_format(name, samples, UNBOUNDED)
    if image_format.value_range is None:
        return image_format
    extremes = np.array([((row := rows[index]).min(), row.max()) for index in indices])  # The samples may be dark.
    value_range = find_value_range(name, rows.dtype, UNBOUNDED, float(extremes.min()), float(extremes.max()))
    return image_format._replace(value_range=value_range)


def describe_codecs(formats: dict[str, ImageFormat | None], size: ImageSize) -> dict[str, Any]:
    """Return `EpisodeMetadata.codecs` for cameras of `formats`. It is empty if they all have plain images."""
    return {"observation": ObservationCodec(formats, {}, size).to_dict()} if any(formats.values()) else {}


def convert_frames(
    images: Iterable[np.ndarray], image_format: ImageFormat | None, size: ImageSize
) -> Iterator[np.ndarray]:
    with report_as_corrupt():
        for image in images:
            yield to_frame(image_format.convert_image(image) if image_format else image, size)
