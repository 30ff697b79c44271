"""The conversion of an environment's observations to frames and vectors, for training, `act`, `Record` and exports."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from lit_wm.common.errors import LitWMError
from lit_wm.envs import nested
from lit_wm.envs.frames import ImageSize, is_image, resize_images, to_height_width, to_rgb
from lit_wm.envs.image_format import ImageFormat, infer_image_format
from lit_wm.envs.keys import RENDER, Keys


class VectorFormat(NamedTuple):
    """Converts values of `shape` to float32 rows. Of a stack it keeps the newest, and a choice becomes one-hot."""

    shape: Sequence[int]
    stack_axes: int = 0
    class_counts: Sequence[int] = ()
    starts: Sequence[int] = ()

    def convert_values(self, values: np.ndarray, batch_shape: tuple[int, ...]) -> np.ndarray:
        row_size, stack_size = math.prod(self.shape[self.stack_axes :]), math.prod(self.shape[: self.stack_axes])
        rows = values.reshape(*batch_shape, stack_size, row_size)[..., -1, :]
        with np.errstate(over="ignore"):  # An episode with an infinite value is dropped.
            return nested.to_one_hots(rows - self.starts, self.class_counts) if self.starts else rows.astype(np.float32)


def _infer_vector_format(space: spaces.Space, sample: np.ndarray, stack_axes: int) -> VectorFormat:
    choices = None if isinstance(space, spaces.MultiBinary) else nested.get_choices(space)
    counts, starts = ([np.ravel(x[*[-1] * stack_axes]).tolist() for x in choices]) if choices else ([], [])
    return VectorFormat(sample.shape, stack_axes, counts, starts)


@dataclass(frozen=True)
class ObservationCodec:
    """The format of each observed key, in order. A key without one has plain images, or plain numbers."""

    images: dict[str, ImageFormat | None]
    vectors: dict[str, VectorFormat | None]
    image_size: ImageSize

    @classmethod
    def from_samples(
        cls,
        space: spaces.Space,
        keys: Keys,
        samples: Sequence[Any],
        image_size: ImageSize,
        stack_axes: int = 0,
        legacy: bool = False,
    ) -> Self:
        """Return the codec for `keys` of `space`, from its first few consecutive observations, `samples`."""
        leaves = dict(nested.iterate_leaves(space))

        def read_samples(key: str) -> list[np.ndarray]:
            return [nested.to_numpy(_find_entry(sample, key)) for sample in samples]

        def infer_format(key: str) -> ImageFormat:
            bounds = float(leaves[key].low.min()), float(leaves[key].high.max())
            return infer_image_format(f"The camera {key}", read_samples(key), bounds, stack_axes, legacy)

        images = {key: None if key == RENDER else infer_format(key) for key in keys.images}
        vectors = {key: _infer_vector_format(leaves[key], read_samples(key)[0], stack_axes) for key in keys.vectors}
        return cls(images, dict(vectors), image_size)

    def to_dict(self) -> dict[str, Any]:
        """Return the formats as plain JSON values."""

        def describe_formats(formats: Mapping[str, ImageFormat | VectorFormat | None]) -> dict[str, Any]:
            fields = {key: entry._asdict().items() for key, entry in formats.items() if entry}
            return {key: {name: np.asarray(value).tolist() for name, value in items} for key, items in fields.items()}

        return {"images": describe_formats(self.images), "vectors": describe_formats(self.vectors)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any] | None, keys: Keys, image_size: ImageSize) -> Self:
        images, vectors = (fields["images"], fields["vectors"]) if fields else ({}, {})
        return cls(
            {key: ImageFormat(**images[key]) if key in images else None for key in keys.images},
            {key: VectorFormat(**vectors[key]) if key in vectors else None for key in keys.vectors},
            image_size,
        )

    def _read_entry(self, observation: Any, key: str) -> np.ndarray:
        """Return the value of `key`. The only camera's image, or the only vector, may be given bare."""
        is_nested = isinstance(observation, Mapping | tuple) or (isinstance(observation, list) and key[0].isdigit())
        is_bare = not is_nested and [key] == (list(self.images) or list(self.vectors))
        return nested.to_numpy(observation if is_bare else _find_entry(observation, key))

    def find_batch_shape(self, observation: Any) -> tuple[int, ...]:
        """Return the leading axes of `observation` that the environment's own observations do not have."""
        key, entry = next(iter((self.images or self.vectors).items()))
        values = self._read_entry(observation, key)
        if entry and (
            entry.accepts_image(values) if isinstance(entry, ImageFormat) else values.ndim >= len(entry.shape)
        ):
            return values.shape[: values.ndim - len(entry.shape)]
        return values.shape[: -3 if self.images else -1]

    def read_images(self, observation: Any, rendered: Any = None, strict: bool = True) -> list[np.ndarray]:
        """Return each camera as uint8 RGB [..., H, W, 3], at its own size.

        `rendered` is the image of the key `render`. Unless `strict`, any camera may be given as a plain image.
        """
        images = []
        for key, entry in self.images.items():
            use_rendered = key == RENDER and rendered is not None
            values = nested.to_numpy(rendered) if use_rendered else self._read_entry(observation, key)
            convert = entry.convert_image if entry and (strict or entry.accepts_image(values)) else _convert_plain_image
            images.append(convert(values))
        return images

    def read_vectors(self, observation: Any, batch_shape: tuple[int, ...] = ()) -> list[np.ndarray]:
        rows = []
        for key, entry in self.vectors.items():
            values = self._read_entry(observation, key)
            entry = entry or VectorFormat(values.shape[len(batch_shape) :])
            try:
                rows.append(entry.convert_values(values, batch_shape))
            except ValueError as error:
                raise LitWMError(f"The observation's {key} does not match its space: {error}.") from error
        return rows

    def to_frame(self, images: Sequence[np.ndarray], batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Return `images` resized and concatenated along the width. With no camera, that width is 0."""
        shape = *batch_shape, *to_height_width(self.image_size), 3
        for image in (image for image in images if math.prod(image.shape[:-3]) != math.prod(batch_shape)):
            raise LitWMError(f"Expected {math.prod(batch_shape)} images from each camera, not {image.shape[:-3]}.")
        frames = [resize_images(image, self.image_size).reshape(shape) for image in images]
        return np.concatenate(frames, -2) if frames else np.zeros((*shape[:-2], 0, 3), np.uint8)

    def encode(
        self, observation: Any, batch_shape: tuple[int, ...] = (), rendered: Any = None, strict: bool = False
    ) -> dict[str, np.ndarray]:
        """Return the model's `image` and, if it observes any, `vector`. Both begin with the axes `batch_shape`."""
        inputs = {"image": self.to_frame(self.read_images(observation, rendered, strict), batch_shape)}
        vectors = self.read_vectors(observation, batch_shape)
        return inputs | {"vector": np.concatenate(vectors, -1)} if vectors else inputs


def _find_entry(observation: Any, key: str) -> Any:
    """Return the entry of `observation` at `key`, or at the longest suffix of `key` after a dot or a slash."""
    with suppress(LookupError):
        return nested.get_leaf(observation, key)
    entries = dict(nested.iterate_leaves(observation)) if isinstance(observation, Mapping) else {}
    if matches := [name for name in entries if key == name or key.endswith((f".{name}", f"/{name}"))]:
        return entries[max(matches, key=len)]
    raise LitWMError(f"An observation must be a dictionary with the key {key}; got {', '.join(entries) or 'no keys'}.")


def _convert_plain_image(image: np.ndarray) -> np.ndarray:
    """Return RGB from `image`, or a batch of them: grey or colour, channels first or last, uint8 or in [0, 1]."""
    if image.ndim > 3:
        return np.stack([_convert_plain_image(row) for row in image])
    if not is_image(image.shape):
        raise LitWMError(f"An image must be greyscale or have 3 channels, first or last; got shape {image.shape}.")
    if image.dtype == np.uint8:
        return to_rgb(image)
    limit = 1 if image.dtype.kind == "f" else 255
    if not 0 <= image.min() <= image.max() <= limit:
        raise LitWMError(f"{image.dtype} pixels must lie in [0, {limit}], not [{image.min()}, {image.max()}].")
    return to_rgb((image * (255 / limit)).round().astype(np.uint8))
