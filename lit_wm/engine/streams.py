"""Running independent parts of an update concurrently on a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


@cache
def get_named_stream(device: torch.device, name: str, priority: int = 0) -> torch.cuda.Stream:
    """Return the process-wide stream `name` on `device`. The allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device, priority)


class SideStreams:
    """Named CUDA streams on `device`. With `device=None`, the same code runs sequentially.

    `reads` are the tensors that another stream consumes, whose memory the allocator must not reuse early.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._streams: dict[str, torch.cuda.Stream] = {}

    @contextmanager
    def fork_stream(self, name: str, reads: Iterable[Tensor] = ()) -> Iterator[None]:
        if self._device is None:
            yield
            return
        stream = self._streams[name] = get_named_stream(self._device, name)
        _wait_for_stream(stream, torch.cuda.current_stream(self._device), reads)
        with torch.cuda.stream(stream):
            yield

    def join_stream(self, name: str, reads: Iterable[Tensor] = ()) -> None:
        if self._device is not None:
            _wait_for_stream(torch.cuda.current_stream(self._device), self._streams[name], reads)

    def join_all_streams(self) -> None:
        for name in self._streams:
            self.join_stream(name)


def _wait_for_stream(consumer: torch.cuda.Stream, producer: torch.cuda.Stream, reads: Iterable[Tensor]) -> None:
    consumer.wait_stream(producer)
    for tensor in reads:
        tensor.record_stream(consumer)
