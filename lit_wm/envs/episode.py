"""Episodes in memory and on disk.

Row t contains an observation, the action that led to it and the reward for that action. Row 0 has
zero action and reward. `discount` is 0 in the last row of a terminated episode, else 1.
Version 2 adds `vector`, and `cameras`: the number of images concatenated along the width of `image`.
Version 3 allows 0 cameras, and adds `action_classes`: the sizes of the one-hots that end an action.
"""

import hashlib
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import open_atomic_file

Episode = dict[str, np.ndarray]

FORMAT_VERSION = 3
MIN_ACTION_CHANGES, MIN_DISTINCT_ACTIONS = 32, 8
FILENAME_PATTERN = re.compile(r"(\d{8})-(\d+)\.npz")
LAYOUT_KEYS = ("cameras", "action_classes")
STORED_KEYS = ("image", "action", "reward", "discount", "sim_steps", "qpos", "twin_action", "vector", *LAYOUT_KEYS)
SAMPLE_DIRECTORY, SAMPLE_FRAMES = "sample", 12_000
"""A run on recordings stores a sample of them in this directory, because SCMA's warm start needs clean frames."""


def compute_return(episode: Episode) -> float:
    return float(episode["reward"].sum(dtype=np.float64))


def compute_success_rate(episodes: Iterable[Episode]) -> dict[str, float]:
    """Return {"success": the fraction of `episodes` that succeeded at any step}, or {} if none reports success."""
    flags = [episode["success"].any() if "success" in episode else None for episode in episodes]
    return {"success": sum(map(bool, flags)) / len(flags)} if set(flags) - {None} else {}


def make_layout_arrays(action: np.ndarray, camera_count: int, action_classes: list[int]) -> Episode:
    """Return the arrays that describe an episode's layout, if it is not one camera and one plain kind of `action`."""
    arrays = {} if camera_count == 1 else {"cameras": np.full(len(action), camera_count, np.uint8)}
    if action_classes and (action_classes != [action.shape[1]] or action_classes == [1]):
        arrays["action_classes"] = np.tile(np.int16(action_classes), (len(action), 1))
    return arrays


def make_episode_filename(episode_id: int, row_count: int) -> str:
    return f"{episode_id:08d}-{row_count}.npz"


def list_episode_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.npz") if FILENAME_PATTERN.fullmatch(path.name))


def has_format_version(path: Path) -> bool:
    """Return whether lit_wm wrote `path`. The name is not sufficient: a user's file can be named 20240310-2.npz."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "format_version.npy" in archive.namelist()
    except OSError, zipfile.BadZipFile:
        return False


def select_sample_indices(lengths: list[int]) -> list[int]:
    """Return evenly spaced indices into `lengths` that total about `SAMPLE_FRAMES`, to cover all skill levels."""
    count = min(len(lengths), max(1, SAMPLE_FRAMES * len(lengths) // sum(lengths)))
    return np.linspace(0, len(lengths) - 1, count).round().astype(int).tolist()


def load_run_sample(run_dir: Path) -> list[Episode]:
    """Return a sample of the training episodes in `run_dir`, with up to about `SAMPLE_FRAMES` frames."""
    for name in ("episodes", SAMPLE_DIRECTORY):
        if paths := [path for path in list_episode_files(run_dir / name) if has_format_version(path)]:
            lengths = [int(path.stem.split("-")[1]) for path in paths]
            return [load_episode(paths[index]) for index in select_sample_indices(lengths)]
    return []


def save_episode(path: Path, episode: Episode) -> None:
    arrays = {key: episode[key] for key in STORED_KEYS if key in episode}
    is_version_3 = "action_classes" in arrays or not arrays["image"].size
    write_arrays(path, arrays, 3 if is_version_3 else 2 if {"vector", "cameras"} & set(arrays) else 1)


def write_arrays(path: Path, arrays: Episode, version: int = FORMAT_VERSION) -> None:
    # One value per row, because Dreamer's loaders slice every array along time.
    arrays = arrays | {"format_version": np.full(len(arrays["action"]), version, np.uint8)}
    with open_atomic_file(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def load_episode(path: Path, keys: Iterable[str] = STORED_KEYS) -> Episode:
    """Return the arrays in `path` for `keys`. Missing keys are skipped."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            check_format_version(path, arrays)
            return {key: arrays[key] for key in keys if key in arrays}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise LitWMError(f"The episode {path} is missing or damaged ({error}).") from error


def check_format_version(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    if "format_version" in arrays and (version := int(arrays["format_version"][0])) > FORMAT_VERSION:
        raise LitWMError(f"The episode {path} has format_version {version}. Upgrade lit_wm to read it.")


def compute_trajectory_id(action: np.ndarray) -> str | None:
    """Return a hash of `action`, which identifies its episode at any frame size and from any camera.

    Return None if the actions vary too little to tell episodes apart.
    """
    rows = np.asarray(action[1:], np.float32).reshape(len(action) - 1, -1)
    change_count, distinct_count = (rows[1:] != rows[:-1]).any(1).sum(), len(np.unique(rows, axis=0))
    if change_count < MIN_ACTION_CHANGES and distinct_count < MIN_DISTINCT_ACTIONS:
        return None
    return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


def compute_episode_id(episode: Episode) -> str:
    """Return the trajectory id of `episode`, or else the content id that its file gets when read as a recording."""
    arrays = (episode[key].tobytes() for key in ("action", "reward", "vector", "image") if key in episode)
    return compute_trajectory_id(episode["action"]) or hashlib.sha256(b"".join(arrays)).hexdigest()[:16]
