"""Compiling individual functions of an update. The whole unrolled update takes far longer to compile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch

_backend: ContextVar[str | None] = ContextVar("backend", default=None)


@contextmanager
def use_compile_backend(backend: str | None) -> Iterator[None]:
    """Run `piece` functions compiled with `backend` within this block, or eagerly if it is None."""
    with _backend.set(backend):
        yield


def piece[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark `function` as a compilation unit for `torch.compile(fullgraph=True)`. It must not call another `piece`."""

    @cache
    def compile_function(backend: str) -> Callable[P, R]:
        torch._dynamo.config.recompile_limit = 64  # One variant for each branch and shape.
        # With fallback_random, compiled code draws the same random numbers as eager code.
        options: Any = {"fallback_random": True} if backend == "inductor" else None
        return torch.compile(function, backend=backend, dynamic=False, fullgraph=True, options=options)

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        backend = _backend.get()
        return (compile_function(backend) if backend else function)(*args, **kwargs)

    return call_function
