"""`.npz` files: Dreamer's, TIA's, DrQ-v2's and lit_wm's with one episode each, and DreamerV3's replay chunks."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lit_wm.datamodules.recordings.cameras import (
    add_default_camera,
    convert_frames,
    describe_codecs,
    find_cameras,
    infer_camera_format,
)
from lit_wm.datamodules.recordings.chunks import STEP_ID_KEYS, Segment
from lit_wm.datamodules.recordings.source import (
    Contents,
    CorruptEpisodeError,
    EpisodeMetadata,
    EpisodeSource,
    LegacyEpisode,
    Selection,
    concatenate_columns,
    shift_to_next_step,
    to_actions,
)
from lit_wm.envs.episode import check_format_version
from lit_wm.envs.keys import Keys

AGENT_STATE_KEY = re.compile(r"(enc|dyn|dec)/.*|deter|stoch")
"""The keys under which DreamerV3 stores its model's state in a chunk."""
DRQ_NAME, DRQ_KEYS = re.compile(r"\d{8}T\d{6}_\d+_\d+"), {"observation", "action", "reward", "discount"}
NON_OBSERVATION_KEYS = {
    *("reward", "rewards", "discount", "is_first", "is_last", "is_terminal", "logprob", "reset", "consec"),
    *STEP_ID_KEYS,
    *("format_version", "sim_steps", "action_low", "action_high", "action_classes", "codecs"),
}
CONSTANT_KEYS = {"action_low", "action_high", "action_classes", "codecs"}
"""Arrays of lit_wm's files whose rows are all equal."""
NATIVE_KEYS = {"format_version", "sim_steps"}


def list_sources(
    name: str, path: Path, selection: Selection, chunk_episodes: dict[Path, list[list[Segment]]]
) -> list[EpisodeSource]:
    if path not in chunk_episodes:
        return [EpisodeSource(name, [path], partial(read_episode, path, selection))]
    return [
        EpisodeSource(
            f"{name}, from row {segments[0].span.start}",
            [segment.path for segment in segments],
            partial(read_episode, path, selection, segments),
        )
        for segments in chunk_episodes[path]
    ]


def read_episode(path: Path, selection: Selection, segments: Sequence[Segment] = ()) -> Contents:
    """Read `path`, or `segments`. In a chunk action[t] follows image[t]; in other files it precedes it."""
    arrays = _load_segments(segments) if segments else _load_arrays(path)
    check_format_version(path, arrays)
    cameras = find_cameras(arrays)
    selection = add_default_camera(_add_default_keys(selection, arrays), cameras)
    action_keys = selection.select_action_keys([key for key in arrays if key not in cameras], path)
    vectors = [key for key in arrays if key not in {*cameras, *action_keys, *NON_OBSERVATION_KEYS}]
    keys = selection.select_observation_keys(cameras, vectors, path)
    action, reward = to_actions([arrays[key] for key in action_keys]), arrays.get("reward", arrays.get("rewards"))
    legacy_episodes = _split_at_chunks(action, reward, segments)
    if segments:
        action = shift_to_next_step(action if selection.is_legacy else _clip_actions(arrays, action_keys))
    elif action[:1].any() and not (set(arrays) >= NATIVE_KEYS or _is_aligned(arrays, action_keys)):
        raise CorruptEpisodeError(f"action[0] must be zero (Dreamer's action[t] precedes image[t]); got {action[0]}")
    if "is_first" in arrays and arrays["is_first"][1:].any():
        raise CorruptEpisodeError("it holds more than one episode")
    formats, size = {key: infer_camera_format(key, arrays[key]) for key in keys.images}, selection.image_size
    metadata = _read_metadata(arrays, keys, action_keys, describe_codecs(formats, size))
    metadata = metadata._replace(terminated=_is_terminated(path, arrays, selection.is_legacy))
    frames = [convert_frames(arrays[key], formats[key], size) for key in keys.images]
    vector = concatenate_columns(arrays[key] for key in keys.vectors)
    return Contents(frames, action, reward, vector, metadata, legacy_episodes)


def _read_metadata(
    arrays: dict[str, np.ndarray], keys: Keys, action_keys: list[str], inferred_codecs: dict[str, Any]
) -> EpisodeMetadata:
    # The last action of an episode may be repeated fewer times.
    action_repeat = int(arrays["sim_steps"][1:-1].max(initial=0)) if "sim_steps" in arrays else 0
    constants = {key: rows[0].tolist() for key, rows in arrays.items() if key in CONSTANT_KEYS}
    codecs = inferred_codecs | json.loads(constants.get("codecs", "{}"))
    if action_keys != ["action"]:
        constants, codecs["action"] = {}, None
    action_range = [constants["action_low"], constants["action_high"]] if "action_low" in constants else None
    return EpisodeMetadata(keys, False, action_repeat, action_range, False, constants.get("action_classes"), codecs)


def _is_terminated(path: Path, arrays: dict[str, np.ndarray], is_legacy: bool) -> bool:
    if "is_terminal" in arrays:
        return bool(arrays["is_terminal"][-1])
    # Other recorders also write a discount of 0 at a time limit.
    is_drq = bool(DRQ_NAME.fullmatch(path.stem)) and set(arrays) >= DRQ_KEYS and not is_legacy
    return (is_drq or set(arrays) >= NATIVE_KEYS) and not arrays["discount"][-1].any()


def _clip_actions(arrays: dict[str, np.ndarray], action_keys: list[str]) -> np.ndarray:
    """Return a chunk's actions as its environment received them. DreamerV3 stores its samples before it clips them."""
    columns = {key: arrays[key] for key in action_keys}
    if "action" in columns and columns["action"].dtype.kind == "f":
        columns["action"] = columns["action"].clip(-1, 1)
    return to_actions([columns[key] for key in action_keys])


def _split_at_chunks(action: np.ndarray, reward: np.ndarray | None, segments: Sequence[Segment]) -> list[LegacyEpisode]:
    boundaries = accumulate((segment.row_count for segment in segments), initial=0)
    return [
        LegacyEpisode(start, shift_to_next_step(action[start:stop]), None if reward is None else reward[start:stop])
        for start, stop in pairwise(boundaries)
    ]


def _is_aligned(arrays: dict[str, np.ndarray], action_keys: list[str]) -> bool:
    """Return whether `action_keys` name other arrays, such as the joints, in a file whose own action[0] is zero."""
    return "action" in arrays and not arrays["action"][:1].any() and not {"action", "actions"} & set(action_keys)


def _add_default_keys(selection: Selection, arrays: dict[str, np.ndarray]) -> Selection:
    """Return `selection` with default keys: all observations for a run's episodes, and `image` for other files."""
    cameras = [key for key in arrays if key == "image" or key.startswith("camera")]
    if selection.keys:
        return selection
    if set(arrays) >= NATIVE_KEYS and "is_terminal" not in arrays:  # `Record` writes that, and a run does not.
        return selection._replace(keys=",".join([*cameras, *{"vector"} & set(arrays)]))
    return selection._replace(keys="image") if "image" in cameras else selection


def _load_segments(segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    parts = [
        {key: rows[span] for key, rows in _load_arrays(path).items() if not AGENT_STATE_KEY.fullmatch(key)}
        for path, span in segments
    ]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the non-scalar arrays in `path`. Object arrays are skipped, and never unpickled."""
    arrays = {}
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        for key in archive:
            try:
                arrays[key] = archive[key]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
    if set(arrays) >= NATIVE_KEYS and "cameras" in arrays:
        image, camera_count = arrays.pop("image"), int(arrays.pop("cameras")[0])
        views = np.split(image, camera_count, 2) if camera_count else []
        arrays |= {f"camera{index}": view for index, view in enumerate(views)}
    return {key: rows for key, rows in arrays.items() if rows.ndim}
