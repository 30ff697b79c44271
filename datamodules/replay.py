"""A bounded replay buffer of whole episodes, stored as one ring buffer with a row for each frame."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_wm.engine.batches import Batch, to_rows
from lit_wm.envs.episode import Episode

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]
BeginProgress = Callable[[int], Callable[[], None]]
"""Takes the number of episodes to load, and returns a function to call after each."""


class Span(NamedTuple):
    """The rows of an episode. `start` counts every row ever written, so it does not wrap."""

    episode_id: int
    start: int
    length: int
    terminated: bool


class Replay:
    """Stores up to `capacity` rows, and evicts the oldest episodes when full."""

    def __init__(
        self,
        capacity: int,
        allocate: Allocator = lambda shape, dtype: torch.empty(shape, dtype=dtype),
        privileged_keys: tuple[str, ...] = (),
    ):
        self.capacity, self._allocate, self._privileged_keys = capacity, allocate, privileged_keys
        self.spans: deque[Span] = deque()
        self._fields: Batch = {}
        self._end = 0
        self._windows: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return self._end - self.spans[0].start if self.spans else 0

    def add_episode(self, episode_id: int, episode: Episode) -> None:
        span = Span(episode_id, self._end, len(episode["action"]), bool(episode["discount"][-1] == 0))
        if span.length > self.capacity:
            raise ValueError(f"An episode of {span.length} rows does not fit a replay of {self.capacity}.")
        while len(self) + span.length > self.capacity:
            self.spans.popleft()
        self.spans.append(span)
        self._end += span.length
        self._windows.clear()
        for key, values in to_rows(episode, self._privileged_keys).items():
            self.write_field(span, key, values)

    def write_field(self, span: Span, key: str, values: Tensor) -> None:
        """Set the field `key` of the episode at `span`. A new key, such as a label, is added to every later batch."""
        if key not in self._fields:
            self._fields[key] = self._allocate((self.capacity, *values.shape[1:]), values.dtype)
        field = self._fields[key]
        field[self._to_ring_index(span.start + np.arange(span.length))] = values.to(field.device)

    def read_episode(self, span: Span) -> Batch:
        return self._gather_rows(span.start + np.arange(span.length))

    def find_constant_colour(self, camera: int, camera_count: int) -> list[int] | None:
        """Return the colour that every pixel of `camera` has in every frame, within one level, or None."""
        colour = None
        for span in self.spans:
            pixels = self.read_episode(span)["image"].chunk(camera_count, 2)[camera]
            colour = pixels[0, 0, 0].short() if colour is None else colour
            if any(((frame - colour).abs() > 1).any() for frame in pixels):
                return None
        return None if colour is None else colour.tolist()

    def sample_batch(
        self, rng: np.random.Generator, batch_size: int, length: int, rank_slice: slice = slice(None)
    ) -> Batch:
        """Return `rank_slice` of `batch_size` uniformly sampled sequences, as [length, B, ...]."""
        offsets, totals = self._windows.get(length) or self._count_windows(length)
        window_indices = rng.integers(totals[-1], size=batch_size)[rank_slice]
        starts = window_indices + offsets[np.searchsorted(totals, window_indices, side="right")]
        return self._gather_rows(starts + np.arange(length)[:, None])

    def stream_batches(
        self, rng: np.random.Generator, batch_size: int, length: int, chain_length: int, rank_slice: slice = slice(None)
    ) -> Iterator[Batch]:
        """Yield batches whose sequences continue those of the previous batch, in chains of mean `chain_length`.

        `continues` flags those sequences. They cross episode boundaries, so all rows are about equally likely.
        """
        min_start, max_start = self.spans[0].start, self._end - length
        starts = np.full(batch_size, self._end)
        while True:
            starts = starts + length
            continues = (rng.integers(chain_length, size=batch_size) > 0) & (starts <= max_start)
            starts = np.where(continues, starts, rng.integers(min_start, max_start + 1, size=batch_size))
            batch = self._gather_rows(starts[rank_slice] + np.arange(length)[:, None])
            yield batch | {"continues": torch.from_numpy(continues[None, rank_slice])}

    def _count_windows(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Cache and return each episode's row offset and cumulative count of windows of `length` rows.

        A window crosses into the next episode, where `is_first` resets the model, only if its episode terminated or
        is shorter than `length`. Otherwise terminal steps would be undersampled, and short episodes never sampled.
        """
        _, starts, lengths, terminated = np.array(self.spans).T
        counts = np.where(terminated | (lengths < length), lengths, lengths - length + 1)
        counts = counts.clip(0, np.maximum(self._end - length + 1 - starts, 0))
        totals = counts.cumsum()
        self._windows[length] = starts - (totals - counts), totals
        return self._windows[length]

    def _to_ring_index(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows % self.capacity).to(self._fields["image"].device, non_blocking=True)

    def _gather_rows(self, rows: np.ndarray) -> Batch:
        index = self._to_ring_index(rows.ravel())
        return {key: field.index_select(0, index).unflatten(0, rows.shape) for key, field in self._fields.items()}
