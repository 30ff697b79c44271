"""Detects the format of the recordings under a path."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from lit_wm.common.errors import LitWMError, check_extra_installed
from lit_wm.common.files import check_not_lfs_pointer, has_run_layout, to_natural_sort_key
from lit_wm.datamodules.recordings import chunks, dreamer, hdf5, lerobot, minari
from lit_wm.datamodules.recordings.source import Contents, EpisodeSource, Selection

READERS = {".npz": dreamer, ".hdf5": hdf5, ".h5": hdf5}
FORMAT_NAMES = {dreamer: ".npz", hdf5: ".hdf5", minari: "Minari's Arrow or Parquet"}


def find_sources(root: Path, selection: Selection) -> tuple[list[EpisodeSource], bool]:
    """Return the episodes under `root`, and whether their format normalises actions to [-1, 1]."""
    if not root.exists():
        raise LitWMError(f"The recordings {root} do not exist.")
    if (root / lerobot.INFO).exists():
        check_extra_installed("recordings", "pyarrow")
        for path in root.glob("meta/**/*.*"):
            check_not_lfs_pointer(path)
        return lerobot.list_sources(root, selection), False
    paths = chunks.drop_superseded_chunks(list(_iterate_episode_files(root, set())))
    readers = {minari if path.is_dir() else READERS[path.suffix.lower()] for path in paths}
    if not readers:
        raise LitWMError(f"{root} holds no .npz, no .hdf5, no Minari data set and no LeRobot {lerobot.INFO}.")
    if len(readers) > 1:
        first, second, *_ = (name for reader, name in FORMAT_NAMES.items() if reader in readers)
        raise LitWMError(f"{root} holds both {first} and {second} files. Pass a directory with only one format.")
    (reader,) = readers
    list_sources = reader.list_sources
    if reader is dreamer:
        list_sources = partial(list_sources, chunk_episodes=chunks.find_chunk_episodes(paths, not selection.is_legacy))
    else:
        check_extra_installed("recordings", "h5py" if reader is hdf5 else "pyarrow")
    sources: list[EpisodeSource] = []
    for path in paths:
        name = path.name if path == root else str(path.relative_to(root))
        try:
            sources += list_sources(name, path, selection)
        except Exception as error:  # Each format's library raises its own exception types.
            sources.append(EpisodeSource(name, [path], partial(_raise_error, error)))
    return sources, reader is dreamer


def _raise_error(error: Exception) -> Contents:
    """Raise `error` at read time, so that a file that cannot be opened counts as one corrupt episode."""
    raise error


def _iterate_episode_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the episode files and Arrow data sets under `path`. Follow symlinks, and skip the paths in `visited`."""
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    if has_run_layout(path):  # Skip the episodes that a run copied from its pretrained run.
        yield from _iterate_episode_files(path / "episodes", visited)
    elif minari.is_arrow_dataset(path):
        yield path
    elif path.is_dir():
        for entry in sorted(path.glob("[!.]*"), key=to_natural_sort_key):
            yield from _iterate_episode_files(entry, visited) if entry.name != "superseded" else ()
    elif path.suffix.lower() in READERS:
        yield path
