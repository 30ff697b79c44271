"""Nested Gymnasium spaces and their values. A leaf's key is its path, such as `sensors/front` or `0`."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

ROOT_KEY = "observation"
"""The key of a space that is not nested."""


def to_numpy(values: Any) -> np.ndarray:
    """Return `values`, which may be a tensor on any device, as an array."""
    return values.numpy(force=True) if is_tensor(values) else np.asarray(values)


def is_tensor(values: Any) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def _list_children(nested: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(nested, Mapping):
        return list(nested.items())
    return list(enumerate(nested)) if isinstance(nested, tuple | spaces.Tuple) else None


def iterate_leaves(nested: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (key, leaf) for `nested`, a space or one of its values."""
    if (children := _list_children(nested)) is None:
        yield prefix.removesuffix("/") or ROOT_KEY, nested
    for name, child in children or []:
        yield from iterate_leaves(child, f"{prefix}{name}/")


def map_leaves(function: Callable[[str, Any], Any], nested: Any, prefix: str = "") -> Any:
    """Return dictionaries and tuples with the structure of `nested`, and with the leaves `function(key, leaf)`."""
    if (children := _list_children(nested)) is None:
        return function(prefix.removesuffix("/") or ROOT_KEY, nested)
    mapped = {name: map_leaves(function, child, f"{prefix}{name}/") for name, child in children}
    return mapped if isinstance(nested, Mapping) else tuple(mapped.values())


def get_leaf(nested: Any, key: str) -> Any:
    """Return the value at `key` in `nested`, or raise LookupError. A Box's value may be a tuple, a Tuple's a list."""
    if key == ROOT_KEY and not isinstance(nested, Mapping):
        return nested
    for name, child in enumerate(nested) if isinstance(nested, list) else _list_children(nested) or []:
        if key == str(name):
            return child
        if key.startswith(f"{name}/"):
            return get_leaf(child, key.removeprefix(f"{name}/"))
    raise LookupError(key)


def get_row(batch: Any, index: int) -> Any:
    """Return the value of environment `index` in the nested `batch`."""
    return map_leaves(lambda _, values: values[index], batch)


def get_choices(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the class count and the first value of each choice in the leaf `space`, or None if it is not discrete."""
    match space:
        case spaces.Discrete():
            return np.asarray(space.n), np.asarray(space.start)
        case spaces.MultiDiscrete():
            return space.nvec, space.start
        case spaces.MultiBinary():
            return np.full(space.shape, 2), np.zeros(space.shape, int)
    return None


def to_one_hots(indices: np.ndarray, class_counts: Sequence[int]) -> np.ndarray:
    """Return the concatenated one-hots of `indices` [..., choices]. Raise ValueError if one is out of range."""
    if ((indices < 0) | (indices >= class_counts) | (indices % 1 != 0)).any():
        raise ValueError(f"the indices {indices} are not within {list(class_counts)} classes")
    classes = np.concatenate([np.arange(count) for count in class_counts])
    return (np.repeat(indices, class_counts, -1) == classes).astype(np.float32)


def remove_batch_axis(space: spaces.Space, count: int) -> spaces.Space:
    """Return the space of one environment: `space` without each leaf's leading axis of length `count`."""
    match space:
        case spaces.Dict():
            return spaces.Dict([(name, remove_batch_axis(child, count)) for name, child in space.items()])
        case spaces.Tuple():
            return spaces.Tuple(remove_batch_axis(child, count) for child in space)
        case spaces.Box() if space.shape[:1] == (count,):
            return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.low.dtype.type)
        case spaces.MultiDiscrete() if space.shape[0] == count:
            return space[0]
        case spaces.MultiBinary() if space.shape[0] == count and space.shape[1:]:
            return spaces.MultiBinary(space.shape[1:])
    return space


def describe_space(space: spaces.Space) -> dict[str, Any]:
    """Return `space` as plain JSON values. An infinite bound is None."""
    fields: dict[str, Any]
    match space:
        case spaces.Dict() | spaces.Tuple():
            children = [[name, describe_space(child)] for name, child in _list_children(space) or []]
            return {"type": "Dict" if isinstance(space, Mapping) else "Tuple", "spaces": children}
        case spaces.Box():
            bounds = (
                [x if math.isfinite(x) else None for x in bound.ravel().tolist()] for bound in (space.low, space.high)
            )
            fields = {"type": "Box", "shape": list(space.shape), "low": next(bounds), "high": next(bounds)}
        case spaces.MultiBinary():
            fields = {"type": "MultiBinary", "shape": list(space.shape)}
        case spaces.Discrete():
            fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            fields = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    return fields | {"dtype": str(space.dtype)}


def build_space(fields: dict[str, Any]) -> spaces.Space:
    """Return the space that `describe_space` described as `fields`."""
    match fields["type"]:
        case "Dict":
            return spaces.Dict([(name, build_space(child)) for name, child in fields["spaces"]])
        case "Tuple":
            return spaces.Tuple(build_space(child) for _, child in fields["spaces"])
        case "Box":
            low, high = (
                np.array([infinity if x is None else x for x in fields[name]], fields["dtype"]).reshape(fields["shape"])
                for name, infinity in [("low", -np.inf), ("high", np.inf)]
            )
            return spaces.Box(low, high, low.shape, fields["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(fields["shape"])
        case "Discrete":
            return spaces.Discrete(fields["n"], start=fields["start"], dtype=fields["dtype"])
    return spaces.MultiDiscrete(fields["n"], fields["dtype"], start=fields["start"])
