"""`.hdf5` files: ALOHA's and ACT's with one episode each, and robomimic's, V-D4RL's and Minari's with many."""

import io
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lit_wm.common.files import to_natural_sort_key
from lit_wm.datamodules.recordings import minari
from lit_wm.datamodules.recordings.cameras import (
    add_default_camera,
    convert_frames,
    describe_codecs,
    find_cameras,
    infer_camera_format,
)
from lit_wm.datamodules.recordings.source import (
    Contents,
    CorruptEpisodeError,
    EpisodeMetadata,
    EpisodeSource,
    Selection,
    align_steps,
    concatenate_columns,
    find_episode_spans,
    shift_to_next_step,
    to_actions,
)
from lit_wm.envs.frames import ImageSize, to_frame, to_height_width
from lit_wm.envs.image_format import ImageFormat

ALOHA_CAMERAS = "observations/images/"
FIRST_STEP, LAST_STEP = 0, 2
"""dm_env's step types."""


def _open_file(path: Path) -> Any:
    import h5py

    return h5py.File(path, "r")


def list_sources(name: str, path: Path, selection: Selection) -> list[EpisodeSource]:
    with _open_file(path) as file:
        if "episode_0/actions" in file:
            return minari.list_sources(name, path, selection)
        if isinstance(file.get("data"), Mapping):  # An h5py.Group.
            demos = sorted(file["data"], key=lambda demo: to_natural_sort_key(Path(demo)))
            readers = {f"{name}, {demo}": partial(read_robomimic, path, selection, f"data/{demo}") for demo in demos}
        elif "step_type" in file:
            spans = find_episode_spans(file["step_type"][()].ravel() == FIRST_STEP)
            readers = {f"{name}, from row {span.start}": partial(read_vd4rl, path, selection, span) for span in spans}
        else:
            readers = {name: partial(read_aloha, path, selection)}
    return [EpisodeSource(episode_name, [path], read) for episode_name, read in readers.items()]


def read_aloha(path: Path, selection: Selection) -> Contents:
    """Read an ALOHA episode, in which action[t] follows frame t. Frames are raw or JPEG."""
    with _open_file(path) as file:
        arrays = _find_datasets(file)
        cameras = {name.removeprefix(ALOHA_CAMERAS): name for name in arrays if name.startswith(ALOHA_CAMERAS)}
        if not cameras:
            others = "data/ (robomimic), step_type (V-D4RL) or episode_0/actions (Minari)"
            raise CorruptEpisodeError(f"it has no {ALOHA_CAMERAS} (ALOHA), {others}")
        other_keys = [name for name in arrays if name not in cameras.values()]
        action_keys = selection.select_action_keys(other_keys, path)
        vectors = [key for key in other_keys if key.startswith("observations/")]
        keys = selection.select_observation_keys(cameras, vectors, path)
        image_keys = [cameras[key] for key in keys.images]
        _check_file_complete(file, [*image_keys, *keys.vectors, *action_keys])
        action = shift_to_next_step(to_actions([file[key][()] for key in action_keys]))
        vector = concatenate_columns(file[key][()] for key in keys.vectors)
        is_bgr = any(file[key].ndim < 3 for key in image_keys[:1])  # OpenCV encoded RGB frames as BGR.
        formats = {key: _infer_format(key, file[cameras[key]]) for key in keys.images}
    frames = [_iterate_frames(path, cameras[key], formats[key], selection.image_size) for key in keys.images]
    metadata = EpisodeMetadata(keys, is_bgr=is_bgr, codecs=describe_codecs(formats, selection.image_size))
    return Contents(frames, action, None, vector, metadata)


def read_robomimic(path: Path, selection: Selection, demo: str) -> Contents:
    """Read the group `demo`. Action and reward t follow `obs` t. `dones` is ignored, as it also marks a success."""
    size = selection.image_size
    with _open_file(path) as file:
        group = file[demo]
        obs, next_obs = (_find_datasets(group[name]) if name in group else {} for name in ("obs", "next_obs"))
        if not obs:
            raise CorruptEpisodeError("it has no obs group. Create it with robomimic's dataset_states_to_obs.py")
        cameras, vectors = find_cameras(obs), [key for key in obs if obs[key].ndim < 3]
        keys = add_default_camera(selection, cameras).select_observation_keys(cameras, vectors, path)
        candidates = [key for key in _find_datasets(group) if not key.startswith("next_")]
        action = to_actions([group[key][()] for key in selection.select_action_keys(candidates, path)])
        has_next = all(key in next_obs and next_obs[key].shape == obs[key].shape for key in keys.images + keys.vectors)
        spans = {"obs": slice(None)} | ({"next_obs": slice(-1, None)} if has_next and not selection.is_legacy else {})
        reward = group["rewards"][()] if "rewards" in group else None
        action, reward, legacy = align_steps(action, reward, selection.is_legacy, has_next)
        columns = (np.concatenate([group[name][key][span] for name, span in spans.items()]) for key in keys.vectors)
        vector, formats = concatenate_columns(columns), {key: _infer_format(key, obs[key]) for key in keys.images}
    frames = [
        chain(
            *(_iterate_frames(path, f"{demo}/{name}/{key}", formats[key], size, span) for name, span in spans.items())
        )
        for key in keys.images
    ]
    metadata = EpisodeMetadata(keys, action_range=_get_declared_range(action), codecs=describe_codecs(formats, size))
    return Contents(frames, action, reward, vector, metadata, [legacy])


def read_vd4rl(path: Path, selection: Selection, span: slice) -> Contents:
    """Read the rows `span` of a V-D4RL shard, in which action[t] precedes frame t, as in Dreamer."""
    with _open_file(path) as file:
        cameras = find_cameras(arrays := _find_datasets(file))
        keys = add_default_camera(selection, cameras).select_observation_keys(cameras, [], path)
        action = to_actions([file[key][span] for key in selection.select_action_keys(arrays, path)])
        action[0] = 0  # A shard may begin in the middle of an episode.
        last_row = span.stop - 1
        terminated = "discount" in file and file["step_type"][last_row] == LAST_STEP and not file["discount"][last_row]
        reward = file["reward"][span] if "reward" in file else None
        formats = {key: _infer_format(key, file[key], span) for key in keys.images}
    frames = [_iterate_frames(path, key, formats[key], selection.image_size, span) for key in keys.images]
    codecs = describe_codecs(formats, selection.image_size)
    metadata = EpisodeMetadata(keys, bool(terminated), action_range=_get_declared_range(action), codecs=codecs)
    return Contents(frames, action, reward, None, metadata)


def _get_declared_range(action: np.ndarray) -> list[list[float]] | None:
    """Return the format's action range, [-1, 1], or None if `action` is discrete or exceeds it."""
    in_range = action.ndim == 2 and np.abs(action).max() <= 1
    return [[-1.0] * action.shape[1], [1.0] * action.shape[1]] if in_range else None


def _find_datasets(group: Any) -> dict[str, Any]:
    names: list[str] = []
    group.visit(names.append)
    return {name: group[name] for name in names if getattr(group[name], "ndim", 0)}


def _infer_format(key: str, array: Any, span: slice = slice(None)) -> ImageFormat | None:
    return None if array.ndim < 3 else infer_camera_format(key, array, span)


def _check_file_complete(file: Any, keys: list[str]) -> None:
    """Raise CorruptEpisodeError if an array in `keys` is incomplete: ALOHA's recorder preallocates each array."""
    for key in keys:
        array = file[key]
        has_all_chunks = array.id.get_num_chunks() == sum(1 for _ in array.iter_chunks()) if array.chunks else True
        if not (has_all_chunks and array.id.get_storage_size()):
            raise CorruptEpisodeError(f"{key} is only partially written")


def _iterate_frames(
    path: Path, key: str, image_format: ImageFormat | None, size: ImageSize, span: slice = slice(None)
) -> Iterator[np.ndarray]:
    with _open_file(path) as file:
        array = file[key]
        rows = (array[row] for row in range(len(array))[span])
        if array.ndim < 3:
            yield from (_decode_jpeg(row, size) for row in rows)
        else:
            yield from convert_frames(rows, image_format, size)


def _decode_jpeg(padded_jpeg: np.ndarray, size: ImageSize) -> np.ndarray:
    with Image.open(io.BytesIO(padded_jpeg.tobytes()), formats=["JPEG"]) as image:
        image.draft("RGB", to_height_width(size)[::-1])
        return to_frame(image, size)
