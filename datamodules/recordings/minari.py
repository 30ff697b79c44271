"""Minari data sets in HDF5, Arrow or Parquet. An episode of T steps has T + 1 observations."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from PIL import Image

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import check_not_lfs_pointer, to_natural_sort_key
from lit_wm.datamodules.recordings.cameras import SAMPLE_COUNT, convert_frames
from lit_wm.datamodules.recordings.source import (
    Contents,
    EpisodeMetadata,
    EpisodeSource,
    Selection,
    prepend_zero_row,
    report_as_corrupt,
    to_actions,
)
from lit_wm.envs import nested
from lit_wm.envs.action_codec import ActionCodec
from lit_wm.envs.image_format import is_camera
from lit_wm.envs.observation_codec import ObservationCodec

METADATA = "metadata.json"
COLUMNS = ("observations", "actions", "rewards", "terminations")
JPEG_SIGNATURE = b"\xff\xd8\xff"
TUPLE_PREFIX = re.compile(r"(?<![^/])_index_(?=\d)")
"""In HDF5, the name of a Tuple's entry is its index after this prefix."""
Leaves = dict[str, Any]
"""Arrays or HDF5 datasets, by the keys that `nested.iterate_leaves` gives the leaves of their space."""


class Location(NamedTuple):
    """An HDF5 file and the group of an episode, or the directory of an Arrow data set and that of an episode."""

    path: Path
    episode: str


def is_arrow_dataset(path: Path) -> bool:
    return (path / METADATA).is_file() and any(path.glob("[0-9]*/part-0.*"))


def list_sources(name: str, path: Path, selection: Selection) -> list[EpisodeSource]:
    """Return the episodes of `path`: an HDF5 file, or the directory of an Arrow or Parquet data set."""
    metadata_path = (path if path.is_dir() else path.parent) / METADATA
    observation_space, action_space = _read_spaces(metadata_path)
    locations = [Location(path, episode) for episode in _list_episodes(path)]
    selection.select_action_keys(["actions"], path)
    action_codec = None if action_space is None else ActionCodec(action_space)
    codec, metadata = _make_observation_codec(locations[0], observation_space, selection)
    if action_codec:
        metadata = metadata._replace(
            action_repeat=1,
            action_range=action_codec.bounds.tolist() if action_codec.range else None,
            action_classes=action_codec.classes,
            codecs=(metadata.codecs or {}) | {"action": action_codec.to_dict()},
        )
    arguments = (json.dumps(metadata),)
    return [
        EpisodeSource(
            f"{name}, {location.episode}",
            sorted((path / location.episode).glob("part-*")) if path.is_dir() else [path],
            partial(_read_episode, location, codec, action_codec, metadata),
            arguments,
        )
        for location in locations
    ]


def _read_spaces(path: Path) -> list[spaces.Space | None]:
    """Return the observation space and the action space in the metadata file `path`. A missing one is None."""
    check_not_lfs_pointer(path)
    try:
        fields = json.loads(path.read_bytes()) if path.exists() else {}
        texts = [fields.get(key) for key in ("observation_space", "action_space")]
        return [_build_space(json.loads(text)) if text else None for text in texts]
    except (AssertionError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise LitWMError(f"Cannot read the spaces in Minari's {path}: {error!r}") from error


def _build_space(fields: dict[str, Any]) -> spaces.Space:
    match fields["type"]:
        case "Dict":
            return spaces.Dict([(name, _build_space(child)) for name, child in fields["subspaces"].items()])
        case "Tuple":
            return spaces.Tuple(map(_build_space, fields["subspaces"]))
        case "Box":
            low, high = (np.array(fields[name], fields["dtype"]) for name in ("low", "high"))
            return spaces.Box(low, high, fields["shape"], fields["dtype"])
        case "Discrete":
            return spaces.Discrete(fields["n"], start=fields["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"], fields["dtype"], start=fields.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(fields["n"])
    return spaces.Text(fields["max_length"])


def _make_observation_codec(
    location: Location, space: spaces.Space | None, selection: Selection
) -> tuple[ObservationCodec, EpisodeMetadata]:
    """Return the codec of all episodes and its metadata, from the first observations of the episode at `location`."""
    with _open_episode(location) as columns:
        stored = {key: list(map(_decode_row, rows[:SAMPLE_COUNT])) for key, rows in columns["observations"].items()}
    space = spaces.Dict([(key, _infer_space(rows[0])) for key, rows in stored.items()]) if space is None else space
    leaves = dict(nested.iterate_leaves(space))
    numeric = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, spaces.Box) or nested.get_choices(leaf)}
    cameras = [
        key for key, leaf in numeric.items() if isinstance(leaf, spaces.Box) and is_camera(leaf.shape, leaf.dtype)
    ]
    keys = selection.select_observation_keys(cameras, [key for key in numeric if key not in cameras], location.path)
    samples = [
        {key: row.reshape(leaves[key].shape) for key, row in zip(numeric, rows, strict=True)}
        for rows in zip(*(stored[key] for key in numeric), strict=False)
    ]
    codec = ObservationCodec.from_samples(space, keys, samples, selection.image_size)
    return codec, EpisodeMetadata(keys, codecs={"observation": codec.to_dict()})


def _infer_space(sample: np.ndarray) -> spaces.Space:
    if sample.dtype == np.uint8:
        return spaces.Box(0, 255, sample.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, sample.shape) if sample.dtype.kind in "biuf" else spaces.Space()


def _read_episode(
    location: Location, codec: ObservationCodec, action_codec: ActionCodec | None, metadata: EpisodeMetadata
) -> Contents:
    with _open_episode(location) as columns, report_as_corrupt():
        reward, terminations = (columns[name][nested.ROOT_KEY][()] for name in ("rewards", "terminations"))
        actions = {key: rows[()] for key, rows in columns["actions"].items()}
        action = (
            action_codec.flatten_action(actions, (len(reward),)) if action_codec else to_actions(list(actions.values()))
        )
        observations = {key: columns["observations"][key][()] for key in codec.vectors}
        vectors = codec.read_vectors(observations, (len(reward) + 1,))
    frames = [
        convert_frames(_iterate_images(location, key, image_format.shape), image_format, codec.image_size)
        for key, image_format in codec.images.items()
        if image_format
    ]
    vector = np.concatenate(vectors, 1) if vectors else None
    metadata = metadata._replace(terminated=bool(terminations[-1:].any()))
    return Contents(frames, prepend_zero_row(action), prepend_zero_row(reward), vector, metadata)


def _iterate_images(location: Location, key: str, shape: Any) -> Iterator[np.ndarray]:
    with _open_episode(location) as columns:
        yield from (_decode_row(row).reshape(shape) for row in columns["observations"][key])


def _decode_row(row: Any) -> np.ndarray:
    """Return the observation `row` as an array. It is decoded if it holds the bytes of a JPEG."""
    is_encoded = isinstance(row, bytes) or (isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.ndim == 1)
    if not (is_encoded and bytes(row).startswith(JPEG_SIGNATURE)):
        return np.asarray(row)
    with Image.open(io.BytesIO(bytes(row)), formats=["JPEG"]) as image:
        return np.asarray(image)


def _list_episodes(path: Path) -> list[str]:
    if path.is_dir():
        names = [entry.name for entry in path.iterdir() if entry.name.isdigit()]
    else:
        import h5py

        with h5py.File(path, "r") as file:
            names = list(file)
    return sorted(names, key=lambda name: to_natural_sort_key(Path(name)))


@contextmanager
def _open_episode(location: Location) -> Iterator[dict[str, Leaves]]:
    """Yield the leaves of each of `COLUMNS`."""
    if location.path.is_dir():
        yield _read_arrow_episode(location.path / location.episode)
        return
    import h5py

    with h5py.File(location.path, "r") as file:
        leaves = {name: nested.iterate_leaves(file[location.episode][name]) for name in COLUMNS}
        yield {name: {TUPLE_PREFIX.sub("", key): rows for key, rows in items} for name, items in leaves.items()}


def _read_arrow_episode(directory: Path) -> dict[str, Leaves]:
    """Return the leaves of each of `COLUMNS`, with flat rows. All columns but the first end in a row of padding."""
    import pyarrow.dataset as arrow

    if not (paths := sorted(directory.glob("part-*"))):
        raise FileNotFoundError(f"{directory} has no part-0.arrow or part-0.parquet")
    table = arrow.dataset(paths, format=paths[0].suffix[1:]).to_table(list(COLUMNS))
    columns = {name: (table if name == "observations" else table[:-1])[name].combine_chunks() for name in COLUMNS}
    return {name: dict(nested.iterate_leaves(_to_arrays(column))) for name, column in columns.items()}


def _to_arrays(column: Any) -> Any:
    """Return the Arrow array `column` as a NumPy array or, if it is a struct, as nested dictionaries of them."""
    import pyarrow as pa

    if pa.types.is_struct(column.type):
        return {field.name: _to_arrays(column.field(field.name)) for field in column.type}
    if pa.types.is_fixed_size_list(column.type):
        return _to_arrays(column.flatten()).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)
