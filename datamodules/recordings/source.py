"""The types and helpers that the readers of all formats share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.envs.frames import ImageSize, join_cameras
from lit_wm.envs.keys import Keys, choose_key, choose_observation, split_keys

MAX_ACTION_CLASSES = 1024


class CorruptEpisodeError(Exception):
    """One episode is unusable. The message gives the reason."""


@contextmanager
def report_as_corrupt() -> Iterator[None]:
    """Convert a codec's LitWMError, which would stop the run, to an error of the episode that is being read."""
    try:
        yield
    except LitWMError as error:
        raise CorruptEpisodeError(str(error)) from error


class Selection(NamedTuple):
    """The arrays to read from a recording. `keys` and `action_key` may be comma-separated lists."""

    keys: str | None
    action_key: str
    image_size: ImageSize
    swap_red_blue: bool | None = None
    is_legacy: bool = False
    """Whether `data.reader_version` is 1."""

    def select_observation_keys(self, images: Collection[str], vectors: Collection[str], path: object) -> Keys:
        return choose_observation(self.keys, images, vectors, str(path))

    def select_action_keys(self, available: Collection[str], path: object) -> list[str]:
        keys = split_keys(self.action_key.replace(" ", ",")) or [self.action_key]
        if keys == ["action"] and "action" not in available and "actions" in available:
            return ["actions"]
        return [choose_key("data.action_key", key, available, str(path)) for key in keys]


class EpisodeMetadata(NamedTuple):
    keys: Keys
    terminated: bool = False
    action_repeat: int = 0
    """0 if the file does not store it."""
    action_range: list[list[float]] | None = None
    """The declared bounds, which may be infinite. Actions are clipped to them."""
    is_bgr: bool = False
    """Whether the format's recorder writes the channels in BGR order."""
    action_classes: list[int] | None = None
    """The sizes of the one-hots that end an action, if the file states them."""
    codecs: dict[str, Any] | None = None
    """The stored forms of the `action` codec and the `observation` codec, if the file states its spaces."""


class LegacyEpisode(NamedTuple):
    """An episode as `data.reader_version` 1 reads it. Its observations are those of a `Contents` from row `start`."""

    start: int
    action: np.ndarray
    reward: np.ndarray | None


class Contents(NamedTuple):
    """One decoded episode. Row t holds the action that led to frame t. Actions are not yet scaled."""

    cameras: Sequence[Iterable[np.ndarray]]
    """The frames of each camera, resized to `image_size`."""
    action: np.ndarray
    """[T, A] floats, or [T] integers for discrete actions."""
    reward: np.ndarray | None
    vector: np.ndarray | None
    metadata: EpisodeMetadata
    legacy_episodes: Sequence[LegacyEpisode] = ()
    """Their ids also identify this episode, because earlier checkpoints list only those."""

    def iterate_frames(self, swap_red_blue: bool | None) -> Iterator[np.ndarray]:
        if not self.cameras:
            yield from np.zeros((len(self.action), 0), np.uint8)
        swap_red_blue = self.metadata.is_bgr if swap_red_blue is None else swap_red_blue
        for views in zip(*self.cameras, strict=True):
            yield join_cameras(views)[..., :: -1 if swap_red_blue else 1]


class EpisodeSource(NamedTuple):
    """An episode that has not been read yet."""

    name: str
    files: list[Path]
    read: Callable[[], Contents]
    read_arguments: tuple = ()
    """Any further values that determine the result of `read`. They are part of the cache key."""


def concatenate_columns(columns: Iterable[np.ndarray]) -> np.ndarray | None:
    rows = [np.asarray(column, np.float32).reshape(len(column), -1) for column in columns]
    return np.concatenate(rows, 1) if rows else None


def to_actions(columns: list[np.ndarray]) -> np.ndarray:
    """Return [T] integers if `columns` is one column of small integers, and otherwise [T, A] floats."""
    first = np.asarray(columns[0])
    is_integer = len(columns) == 1 and first.dtype.kind in "iub" and first.size == len(first)
    if is_integer and (np.abs(first.astype(float)) < MAX_ACTION_CLASSES).all():
        return first.ravel().astype(np.int64)
    return np.asarray(concatenate_columns(columns))


def prepend_zero_row(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(values[:1]), values])


def shift_to_next_step(values: np.ndarray) -> np.ndarray:
    """Move row t of `values` to row t + 1. The first row becomes zero, and the last is dropped."""
    return prepend_zero_row(values)[:-1]


def align_steps(
    action: np.ndarray, reward: np.ndarray | None, is_legacy: bool, has_final_frame: bool = False
) -> tuple[np.ndarray, np.ndarray | None, LegacyEpisode]:
    """Return `action` and `reward`, whose row t follows frame t, in the rows of `Contents`, and their legacy form.

    With `has_final_frame`, the frame after the last action is known, so the episode has one more row.
    """
    legacy = LegacyEpisode(0, shift_to_next_step(action), None if reward is None else _add_final_reward(reward))
    if is_legacy:
        return legacy.action, legacy.reward, legacy
    if has_final_frame:
        return prepend_zero_row(action), None if reward is None else prepend_zero_row(reward), legacy
    return legacy.action, None if reward is None else _select_final_reward(reward), legacy


def _add_final_reward(rewards: np.ndarray) -> np.ndarray:
    shifted = shift_to_next_step(rewards.astype(np.float32))
    shifted[-1] += rewards[-1]
    return shifted


def _select_final_reward(rewards: np.ndarray) -> np.ndarray:
    """Shift `rewards` by one row. Of the last two, the last row gets the one that is further from the median.

    The final reward has no frame of its own, and in a sparse task it is often the only one.
    """
    rewards = rewards.astype(np.float32).ravel()
    shifted, median = shift_to_next_step(rewards), np.median(rewards)
    shifted[-1] = max(rewards[-2:][::-1], key=lambda reward: (abs(reward - median), abs(reward)))
    return shifted


def find_episode_spans(is_first: np.ndarray, min_rows: int = 2) -> list[slice]:
    """Return the slice of each episode that `is_first` delimits. By default single frames are omitted."""
    boundaries = sorted({0, *np.flatnonzero(is_first).tolist(), len(is_first)})
    return [slice(start, end) for start, end in pairwise(boundaries) if end - start >= min_rows]
