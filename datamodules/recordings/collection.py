"""All episodes under one path, checked for consistency and with their actions scaled."""

import hashlib
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mode
from typing import Literal, cast

import numpy as np
from tqdm import tqdm

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import check_not_lfs_pointer
from lit_wm.datamodules.recordings.cache import CachedEpisode
from lit_wm.datamodules.recordings.formats import find_sources
from lit_wm.datamodules.recordings.source import EpisodeSource, Selection
from lit_wm.envs.action_codec import ActionRange, get_default_range, to_unit_range
from lit_wm.envs.episode import Episode
from lit_wm.envs.keys import KeySelectionError
from lit_wm.envs.nested import to_one_hots

log = logging.getLogger("lit_wm")
MAX_REPORTED_ERRORS, MAX_KEY_ERRORS, MAX_THREADS = 4, 3, 16
RANGE_TOLERANCE = 1e-3
MIN_NORMALISED_MAGNITUDE = 0.5
"""Actions whose largest absolute value is below this are assumed not to be normalised to [-1, 1]."""

SIZE_GETTERS: dict[str, Callable[[CachedEpisode], int]] = {
    "action size": lambda episode: episode.action.shape[1],
    "vector size": lambda episode: 0 if episode.vector is None else episode.vector.shape[1],
    "camera count": lambda episode: len(episode.metadata.keys.images),
}
"""The sizes that must be equal in all episodes."""

ActionClasses = tuple[int, int] | Literal["continuous"]
"""The encoding of integer actions: one-hot, as (first class, class count), or as one continuous value."""


def _encode_integer_actions(episodes: list[CachedEpisode], classes: ActionClasses | None) -> tuple[int, int] | None:
    """Encode integer actions in place, and return (first class, class count): by default 0 to the largest action."""
    if classes == "continuous" or not episodes:
        for episode in episodes:
            episode.action = episode.action[:, None].astype(np.float32)
        return None
    actions = np.concatenate([episode.action[1:] for episode in episodes])
    low, high = int(actions.min()), int(actions.max())
    first, count = classes or (min(low, 0), max(2, high + 1 - min(low, 0)))
    if low < first or high >= first + count:
        raise LitWMError(f"Recorded actions must be in [{first}, {first + count - 1}]; got [{low}, {high}].")
    for episode in episodes:
        episode.action = (episode.action[:, None] == first + np.arange(count)).astype(np.float32)
        episode.action[0] = 0
    return first, count


class Recordings:
    def __init__(self, root: Path, selection: Selection, skip_damaged: bool, classes: ActionClasses | None = None):
        sources, is_unit_range_format = find_sources(root, selection)
        if not sources:
            raise LitWMError(f"{root} holds no episode of two frames or more.")
        self.root, self._selection = root, selection
        results = dict(zip((source.name for source in sources), self._read_sources(sources), strict=True))
        loaded = [result for result in results.values() if isinstance(result, CachedEpisode)]
        integer_episodes = [episode for episode in loaded if episode.action.ndim == 1]
        self.integer_classes = _encode_integer_actions(integer_episodes, classes)
        self._expected_sizes = {name: mode(list(map(getter, loaded)) or [0]) for name, getter in SIZE_GETTERS.items()}
        self.action_size, self.vector_size = self._expected_sizes["action size"], self._expected_sizes["vector size"]
        self.has_rewards = any(episode.reward is not None for episode in loaded)
        errors = {name: message for name, result in results.items() if (message := self._describe_error(result))}
        self.episodes = [episode for episode in loaded if episode.name not in errors]
        self._report_errors(errors, skip_damaged)
        metadata = [episode.metadata for episode in self.episodes]
        self.keys, first_range = metadata[0].keys, metadata[0].action_range
        self.declared_range = first_range if all(entry.action_range == first_range for entry in metadata) else None
        for episode in (episode for episode in self.episodes if episode.metadata.action_range):
            episode.action[1:] = episode.action[1:].clip(*np.array(episode.metadata.action_range))
        self._actions = actions = np.concatenate([episode.action[1:] for episode in self.episodes])
        is_one_hot = self.action_size > 1 and bool(np.isin(actions, (0, 1)).all() and (actions.sum(1) == 1).all())
        self.action_classes = metadata[0].action_classes or [self.action_size] * is_one_hot
        self.discrete = sum(self.action_classes) == self.action_size
        is_native = all(entry.action_repeat for entry in metadata)
        in_unit_range = self.fits_unit_range(None) and (is_native or np.abs(actions).max() >= MIN_NORMALISED_MAGNITUDE)
        self.normalised = self.discrete or bool(is_unit_range_format and in_unit_range and not self.declared_range)
        """Whether the actions need no scaling, unless `data.action_range` is set."""

    @property
    def notes(self) -> list[str]:
        notes = self.keys.notes
        if self.episodes[0].metadata.is_bgr and self._selection.swap_red_blue is None:
            notes.append("Red and blue are swapped back (ALOHA's JPEGs are BGR). Disable: --data.swap_red_blue false.")
        if self.integer_classes:
            remedy = "Set --data.action_range to treat them as continuous."
            notes.append(f"Integer actions are treated as discrete ({self.action_size} classes). {remedy}")
        return notes

    @property
    def rows(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def fingerprint(self) -> str:
        """The hash that identifies the episodes in a version 1 checkpoint."""
        return hashlib.sha256(repr(list(map(len, self.episodes))).encode() + self._actions.tobytes()).hexdigest()

    def find_action_range(self, actions: np.ndarray) -> ActionRange:
        """Return the declared bounds. Where there are none, return a range that covers `actions`."""
        covering = np.array([actions.min(0), actions.max(0)], float)
        covering[:, self.action_size - sum(self.action_classes) :] = [[-1], [1]]
        if self.declared_range is None:
            return covering.tolist()
        low, high = get_default_range(*np.array(self.declared_range))
        return [np.minimum(low, covering[0]).tolist(), np.maximum(high, covering[1]).tolist()]

    def split_joint_actions(self, classes: list[int]) -> None:
        """Convert one-hots over all combinations of `classes`, as version 2 episodes hold, to one for each choice."""
        if len(classes) > 1 and self.action_classes == [math.prod(classes)]:
            for episode in self.episodes:
                indices = np.stack(np.unravel_index(episode.action.argmax(1), classes), 1)
                episode.action = to_one_hots(indices, classes) * episode.action.sum(1, keepdims=True)
                episode.metadata = episode.metadata._replace(action_classes=classes)
            self.action_size, self.action_classes = sum(classes), classes

    def open_episode(self, episode: CachedEpisode, action_range: ActionRange | None) -> Episode:
        action = episode.action.copy()
        action[1:] = self._scale_actions(action[1:], action_range)
        return episode.open_episode(action)

    def fits_unit_range(self, action_range: ActionRange | None) -> bool:
        return bool(np.abs(self._scale_actions(self._actions, action_range)).max() <= 1 + RANGE_TOLERANCE)

    def _scale_actions(self, action: np.ndarray, action_range: ActionRange | None) -> np.ndarray:
        return action if action_range is None or self.discrete else to_unit_range(action, action_range)

    def _read_sources(self, sources: list[EpisodeSource]) -> list[CachedEpisode | Exception]:
        executor, results = ThreadPoolExecutor(min(MAX_THREADS, os.process_cpu_count() or 1)), []
        try:
            reads = executor.map(self._read_source, sources)
            for result in tqdm(reads, "reading recordings", len(sources), unit=" episodes", delay=2, mininterval=2):
                results.append(result)
                # A key missing from one episode is corruption. Missing from all the first few, it is a wrong setting.
                is_check_due = len(results) == min(MAX_KEY_ERRORS, len(sources))
                if is_check_due and all(isinstance(entry, KeySelectionError) for entry in results):
                    raise cast(KeySelectionError, results[0])
        finally:
            executor.shutdown(cancel_futures=True)
        return results

    def _read_source(self, source: EpisodeSource) -> CachedEpisode | Exception:
        try:
            return CachedEpisode(source, self._selection)
        except Exception as error:  # Each format's library raises its own exception types.
            if type(error) is LitWMError:  # Such as a full disk.
                raise
            for path in source.files:
                check_not_lfs_pointer(path)
            return error.with_traceback(None)

    def _describe_error(self, result: CachedEpisode | Exception) -> str | None:
        if isinstance(result, Exception):
            return " ".join(str(result).split())[:300] or repr(result)
        for name, get_size in SIZE_GETTERS.items():
            if get_size(result) != self._expected_sizes[name]:
                return f"its {name} is {get_size(result)}, expected {self._expected_sizes[name]}"
        return "it has no rewards, but other episodes do" if self.has_rewards and result.reward is None else None

    def _report_errors(self, errors: dict[str, str], skip_damaged: bool) -> None:
        lines = [f"{name}: {message}" for name, message in errors.items()]
        if not self.episodes or (errors and not skip_damaged):
            remedy = "Repair them, or pass --data.skip_damaged_episodes true." if self.episodes else "None is usable."
            heading = f"{len(errors)} of the episodes in {self.root} cannot be used. {remedy}"
            ellipsis = ["..."] if len(lines) > MAX_REPORTED_ERRORS else []
            raise LitWMError("\n".join([heading, *lines[:MAX_REPORTED_ERRORS], *ellipsis]))
        for line in lines:
            log.warning("Skipping %s", line)
