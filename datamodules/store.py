"""The `episodes` directory of a run."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from itertools import accumulate
from pathlib import Path

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules.replay import BeginProgress, Replay
from lit_wm.envs.episode import (
    FILENAME_PATTERN,
    Episode,
    has_format_version,
    list_episode_files,
    load_episode,
    make_episode_filename,
    save_episode,
)

log = logging.getLogger("lit_wm")
THREAD_COUNT = 4


class EpisodeStore:
    """Writes each episode once, in the background, as `<id>-<rows>.npz`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._executor = ThreadPoolExecutor(THREAD_COUNT)
        self._pending_writes: list[Future] = []

    def get_path(self, episode_id: int, row_count: int) -> Path:
        return self.directory / make_episode_filename(episode_id, row_count)

    def save_episode(self, episode_id: int, episode: Episode) -> None:
        path = self.get_path(episode_id, len(episode["action"]))
        self._pending_writes.append(self._executor.submit(save_episode, path, episode))

    def wait_for_writes(self) -> None:
        """Block until all pending writes are on disk, and re-raise the error of any that failed."""
        while self._pending_writes:
            self._pending_writes.pop(0).result()

    def close(self) -> None:
        self._executor.shutdown()

    def restore_replay(
        self, replay: Replay, entries: list[list[int]], skip_damaged: bool, begin_progress: BeginProgress
    ) -> None:
        """Fill `replay` with the newest episodes that fit, up to the last (id, row count) of `entries`.

        Its capacity may have grown, so older stored episodes are loaded too.
        """
        paths = list_episode_files(self.directory) if entries else []
        stored = [list(map(int, path.stem.split("-"))) for path in paths]
        entries = [e for e in stored if e[0] < entries[0][0] and has_format_version(self.get_path(*e))] + entries
        count = sum(total <= replay.capacity for total in accumulate(row_count for _, row_count in reversed(entries)))
        entries, advance = entries[len(entries) - count :], begin_progress(count)
        episodes = self._executor.map(self._load_episode, entries, buffersize=THREAD_COUNT)
        for (episode_id, _), episode in zip(entries, episodes, strict=True):
            if not isinstance(episode, LitWMError):
                replay.add_episode(episode_id, episode)
            elif skip_damaged:
                log.warning("%s Skipping it.", episode)
            else:
                raise LitWMError(f"{episode} Restore it, or pass --data.skip_damaged_episodes true.")
            advance()

    def _load_episode(self, entry: Sequence[int]) -> Episode | LitWMError:
        try:
            return load_episode(self.get_path(*entry))
        except LitWMError as error:
            return error

    def archive_superseded_episodes(self, first_id: int) -> None:
        """Move episodes with ids from `first_id` to `superseded/`, because the resumed run reuses those ids."""
        archive_directory = self.directory / "superseded" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        for path in list_episode_files(self.directory):
            if int(path.name[:8]) >= first_id and has_format_version(path):
                archive_directory.mkdir(parents=True, exist_ok=True)
                path.rename(archive_directory / path.name)
        for path in self.directory.glob(".*.partial"):
            if FILENAME_PATTERN.fullmatch(path.stem[1:]):
                path.unlink()
