"""Finds the episodes in the chunks of DreamerV3's replay. An episode may continue in its chunk's successor."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lit_wm.datamodules.recordings.source import find_episode_spans

STEP_ID_KEYS = {"stepid", "id"}
"""DreamerV3 stores the step ids of a chunk under one of these keys."""
CHUNK_NAME = re.compile(r"\d{8}T\d{6}F\d+-(?P<chunk>\w+)-(?P<successor>\w+)-(?P<rows>\d+)")


class Segment(NamedTuple):
    """The rows of one episode in one chunk."""

    path: Path
    span: slice

    @property
    def row_count(self) -> int:
        return self.span.stop - self.span.start


def drop_superseded_chunks(paths: list[Path]) -> list[Path]:
    """Return `paths` with only the longest copy of each chunk, which DreamerV3 saves repeatedly as it grows."""
    longest = {}
    for path in sorted(paths, key=lambda path: _parse_row_count(path) or 0):
        longest[(path.parent, match["chunk"]) if (match := CHUNK_NAME.fullmatch(path.stem)) else path] = path
    kept = set(longest.values())
    return [path for path in paths if path in kept]


def find_chunk_episodes(paths: list[Path], link_chunks: bool) -> dict[Path, list[list[Segment]]]:
    """Return the segments of each episode, by the chunk in which it begins. Other files in `paths` are omitted."""
    is_first = {path: flags for path in paths if (flags := _read_is_first(path)) is not None}
    segments = {path: [Segment(path, span) for span in find_episode_spans(is_first[path], 1)] for path in is_first}
    successors = _find_successors(is_first) if link_chunks else {}
    continuations = set(successors.values())

    def follow_successors(segment: Segment) -> Iterator[Segment]:
        yield segment
        while segment is segments[segment.path][-1] and segment.path in successors:
            yield (segment := segments[successors.pop(segment.path)][0])  # Each link is used once, so a cycle ends.

    episodes = {}
    for path, own_segments in segments.items():
        linked = (list(follow_successors(segment)) for segment in own_segments[path in continuations :])
        episodes[path] = [episode for episode in linked if sum(segment.row_count for segment in episode) > 1]
    return episodes


def _find_successors(is_first: dict[Path, np.ndarray]) -> dict[Path, Path]:
    """Return the successor of each chunk whose last episode continues there."""
    names = {path: name for path in is_first if len(is_first[path]) and (name := CHUNK_NAME.fullmatch(path.stem))}
    by_id = {(path.parent, name["chunk"]): path for path, name in names.items() if not is_first[path][0]}
    return {
        path: successor for path, name in names.items() if (successor := by_id.get((path.parent, name["successor"])))
    }


def _read_is_first(path: Path) -> np.ndarray | None:
    """Return `is_first` for the valid rows of `path`, or None if it is not a readable chunk."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            is_chunk = "is_first" in archive and bool(STEP_ID_KEYS & set(archive))
            return archive["is_first"][: _parse_row_count(path)].ravel() if is_chunk else None
    except Exception:  # The error recurs, and is reported, when the file is read as one episode.
        return None


def _parse_row_count(path: Path) -> int | None:
    """Return the number of valid rows from a chunk's file name, or None. Its arrays may be padded beyond that."""
    return int(match["rows"]) if (match := CHUNK_NAME.fullmatch(path.stem)) else None
