"""Decoded episodes on disk, so that each is decoded once and none has to fit in memory."""

import hashlib
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import get_cache_directory, open_atomic_file
from lit_wm.datamodules.recordings.source import (
    Contents,
    CorruptEpisodeError,
    EpisodeMetadata,
    EpisodeSource,
    Selection,
)
from lit_wm.envs.episode import Episode, compute_trajectory_id, make_layout_arrays
from lit_wm.envs.frames import to_height_width
from lit_wm.envs.keys import Keys

FORMAT_VERSION = 5


class CachedEpisode:
    """An episode whose actions and rewards are in memory, and whose frames are memory-mapped on demand."""

    def __init__(self, source: EpisodeSource, selection: Selection) -> None:
        file_stats = [(str(p.resolve()), (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in source.files]
        identity = FORMAT_VERSION, source.name, file_stats, source.read_arguments, tuple(selection)
        key, directory = hashlib.sha256(repr(identity).encode()).hexdigest()[:32], get_cache_directory("recordings")
        self.name, self._frames_path, table_path = source.name, directory / f"{key}.rgb", directory / f"{key}.npz"
        self._selection = selection
        if not self._load_table(table_path):
            with filelock.FileLock(directory / f"{key}.lock"):  # Another rank or run may be decoding it.
                if not self._load_table(table_path):
                    self._write_cache(source.read(), table_path)
                    self._load_table(table_path)

    def _load_table(self, table_path: Path) -> bool:
        """Load all arrays but the frames from `table_path`. Return False if a cache file is missing or corrupt."""
        try:
            with table_path.open("rb") as file, np.load(file) as arrays:
                self.action, self.content_id = arrays["action"], str(arrays["ids"][0])
                self.ids: set[str] = set(arrays["ids"].tolist())
                """A module that has trained on any of these has seen this episode, perhaps at another size."""
                keys, *fields = json.loads(str(arrays["facts"]))
                self.metadata = EpisodeMetadata(Keys(*keys), *fields)
                self.reward: np.ndarray | None = arrays.get("reward")
                self.vector: np.ndarray | None = arrays.get("vector")
            height, width = to_height_width(self._selection.image_size)
            self._frame_shape = height, width * len(self.metadata.keys.images), 3
            return self._frames_path.stat().st_size == len(self) * math.prod(self._frame_shape)
        except OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile:
            return False

    def __len__(self) -> int:
        return len(self.action)

    def _write_cache(self, contents: Contents, table_path: Path) -> None:
        arrays = _collect_arrays(contents.action, contents.reward, contents.vector)
        versions = [(range(len(contents.action)), arrays)]
        for start, action, reward in contents.legacy_episodes:
            rows = range(start, start + len(action))
            vector = None if contents.vector is None else contents.vector[rows.start : rows.stop]
            versions.append((rows, _collect_arrays(action, reward, vector)))
        digests = [(rows, hashlib.sha256(b"".join(x.tobytes() for x in table.values()))) for rows, table in versions]
        with open_atomic_file(self._frames_path) as file:
            frame_count = 0
            for frame in _wrap_read_errors(contents.iterate_frames(self._selection.swap_red_blue)):
                file.write(pixels := frame.tobytes())
                for digest in (digest for rows, digest in digests if frame_count in rows):
                    digest.update(pixels)
                frame_count += 1
            _check_arrays(arrays, frame_count)
        ids = [digest.hexdigest()[:16] for _, digest in digests]
        ids += filter(None, (compute_trajectory_id(table["action"]) for rows, table in versions if len(rows) > 1))
        with open_atomic_file(table_path) as file:
            np.savez(file, ids=ids, facts=json.dumps(contents.metadata), **arrays)  # type: ignore[arg-type]

    def open_episode(self, action: np.ndarray) -> Episode:
        """Return the episode with the scaled `action`. Its `sim_steps` are 0, so it adds nothing to env_steps."""
        discount = np.ones(len(self), np.float32)
        discount[-1] = not self.metadata.terminated
        try:
            shape = len(self), *self._frame_shape
            image = (
                np.memmap(self._frames_path, np.uint8, "c", shape=shape) if all(shape) else np.zeros(shape, np.uint8)
            )
        except (OSError, ValueError) as error:
            raise LitWMError(f"The cache file {self._frames_path} is corrupt. Run again to rebuild it.") from error
        reward = np.zeros_like(discount) if self.reward is None else self.reward
        steps = np.zeros(len(self), np.int64)
        episode = {"image": image, "action": action, "reward": reward, "discount": discount, "sim_steps": steps}
        episode |= make_layout_arrays(action, len(self.metadata.keys.images), self.metadata.action_classes or [])
        return episode if self.vector is None else episode | {"vector": self.vector}


def _collect_arrays(action: np.ndarray, reward: np.ndarray | None, vector: np.ndarray | None) -> Episode:
    arrays = {
        "action": action,
        "reward": None if reward is None else reward.astype(np.float32).ravel(),
        "vector": vector,
    }
    return {name: values for name, values in arrays.items() if values is not None}


def _check_arrays(arrays: Episode, frame_count: int) -> None:
    for name, values in arrays.items():
        if len(values) != frame_count:
            raise CorruptEpisodeError(f"it has {frame_count} frames but {len(values)} {name}s")
        if not np.isfinite(values).all():
            raise CorruptEpisodeError(f"one of its {name}s is not a finite number")
    if frame_count < 2:
        raise CorruptEpisodeError("it has fewer than two frames")


def _wrap_read_errors(frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Convert an OSError from `frames` to CorruptEpisodeError, to distinguish it from a cache write error."""
    try:
        yield from frames
    except OSError as error:
        raise CorruptEpisodeError(str(error)) from error
