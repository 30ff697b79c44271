"""Replaying a function as a CUDA graph."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lit_wm.engine.streams import get_named_stream

WARM_UP_CALLS = 3

_live_graphs: dict[torch.device, WeakSet[torch.cuda.CUDAGraph]] = defaultdict(WeakSet)


class Graphed[R]:
    """Calls `function(**tensors)` eagerly `WARM_UP_CALLS` times per set of shapes, then captures and replays it.

    The warm-up calls count as normal calls, so no state is restored. Each replay copies the inputs into the graph
    and clones the result. Any other tensor that `function` reads must only be modified in place.
    """

    def __init__(self, function: Callable[..., R], device: torch.device) -> None:
        self._function = function  # The graph holds no references to the tensors that it reads, so this must.
        self._device, self._stream = device, get_named_stream(device, "capture")
        self._call_counts: Counter[tuple] = Counter()
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, dict[str, Tensor], R]] = {}

    def __call__(self, **inputs: Tensor) -> R:
        shapes = tuple((name, tensor.shape) for name, tensor in inputs.items())
        self._call_counts[shapes] += 1
        with torch.cuda.device(self._device):
            if self._call_counts[shapes] <= WARM_UP_CALLS:
                return self._run_warm_up(inputs)
            if shapes not in self._graphs:
                self._graphs[shapes] = self._capture_graph(inputs)
            graph, static_inputs, result = self._graphs[shapes]
            for name, tensor in inputs.items():
                static_inputs[name].copy_(tensor)
            graph.replay()
        return apply_to_collection(result, Tensor, Tensor.clone)  # The next graph to run may use its memory.

    def _run_warm_up(self, inputs: dict[str, Tensor]) -> R:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(**inputs)
        torch.cuda.synchronize()
        return result

    def _capture_graph(self, inputs: dict[str, Tensor]) -> tuple[torch.cuda.CUDAGraph, dict[str, Tensor], R]:
        static_inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        graph = torch.cuda.CUDAGraph()
        with _suspend_garbage_collection():
            # The graphs of one device never run concurrently, so they share a memory pool.
            pool = next((other.pool() for other in _live_graphs[self._device]), None)
            # thread_local, because NCCL's watchdog thread makes CUDA calls during the capture.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result = self._function(**static_inputs)
        _live_graphs[self._device].add(graph)
        return graph, static_inputs, result


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, because destroying an old graph during a capture invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
