"""The conversion between an environment's actions and the agent's, for training, `act`, `Record` and exports."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from lit_wm.common.errors import LitWMError
from lit_wm.envs import nested

MAX_CLASS_COUNT = 1024
MAX_BOUND = 1e9
"""A larger bound, such as the limit of a dtype, counts as infinite."""
ActionRange = list[list[float]]
"""The lower and upper values, in the environment's units, that map to -1 and 1."""


def to_unit_range(action: np.ndarray, limits: ActionRange) -> np.ndarray:
    """Map `action` from `limits` to [-1, 1]. A dimension with equal limits is only centred."""
    low, high = np.array(limits)
    return (action - (high + low) / 2) / np.where(high > low, (high - low) / 2, 1)


class ActionCodec:
    """The agent's action is a vector: every continuous value in [-1, 1], and then a one-hot for each choice.

    Args:
        space: Box, Discrete, MultiDiscrete and MultiBinary spaces, in any nesting of Dict and Tuple.
        action_range: By default the bounds. An unbounded value gets the interval of width 2 that is nearest to 0.
        joint: Use one one-hot over all combinations of the choices, as `data.env_version` 1 does.
    """

    def __init__(self, space: spaces.Space, action_range: ActionRange | None = None, joint: bool = False) -> None:
        self.space, self._joint, leaves = space, joint, dict(nested.iterate_leaves(space))
        self._boxes = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, spaces.Box)}
        self._choices = {key: choices for key, leaf in leaves.items() if (choices := nested.get_choices(leaf))}
        if len(self._boxes) + len(self._choices) < max(1, len(leaves)):
            raise LitWMError(
                f"An environment must have Box, Discrete, MultiDiscrete or MultiBinary actions, not {space}."
            )
        self._counts = [int(count) for counts, _ in self._choices.values() for count in counts.flat]
        self.classes = [math.prod(self._counts)] if joint and self._counts else self._counts
        """The size of each one-hot."""
        if (largest := max(self.classes, default=0)) > MAX_CLASS_COUNT:
            raise LitWMError(f"A choice of {space} has {largest} classes, and the limit is {MAX_CLASS_COUNT}.")
        self._continuous_size = sum(map(spaces.flatdim, self._boxes.values()))
        self.size = self._continuous_size + sum(self.classes)
        ones = np.ones(sum(self.classes))  # These bounds leave the one-hots unscaled.
        low = np.concatenate([*(box.low.ravel() for box in self._boxes.values()), -ones])
        high = np.concatenate([*(box.high.ravel() for box in self._boxes.values()), ones])
        self._valid_low, self._valid_high = low, high
        self.bounds = np.array([np.where(low < -MAX_BOUND, -np.inf, low), np.where(high > MAX_BOUND, np.inf, high)])
        """The lower and upper bounds of each value, which may be infinite."""
        self.range = (action_range or get_default_range(*self.bounds)) if self._boxes else None
        low, high = np.array(self.range or self.bounds)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        box_spans = _list_spans(map(spaces.flatdim, self._boxes.values()))
        choice_spans = _list_spans(counts.size for counts, _ in self._choices.values())
        self._spans = dict(zip([*self._boxes, *self._choices], box_spans + choice_spans, strict=True))
        self._one_hot_spans = _list_spans(self.classes, self._continuous_size)

    def to_dict(self) -> dict[str, Any]:
        return {"space": nested.describe_space(self.space), "joint": self._joint}

    @classmethod
    def from_dict(cls, fields: dict[str, Any], action_range: ActionRange | None = None) -> Self:
        return cls(nested.build_space(fields["space"]), action_range, fields["joint"])

    def flatten_action(self, action: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Return the environment's `action` in the agent's layout, but neither scaled nor clipped."""

        def read_leaf(key: str, size: int) -> np.ndarray:
            return nested.to_numpy(nested.get_leaf(action, key)).astype(float).reshape(*batch_shape, size)

        try:
            parts = [read_leaf(key, spaces.flatdim(box)) for key, box in self._boxes.items()]
            if indices := [read_leaf(key, start.size) - start.ravel() for key, (_, start) in self._choices.items()]:
                parts.append(self._to_one_hots(np.concatenate(indices, -1)))
        except (LookupError, TypeError, ValueError) as error:
            raise LitWMError(f"{action!r} is not an action of {self.space}.") from error
        return np.concatenate(parts, -1).astype(np.float32)

    def _to_one_hots(self, indices: np.ndarray) -> np.ndarray:
        if self._joint:
            indices = np.ravel_multi_index(tuple(np.moveaxis(indices.astype(int), -1, 0)), self._counts)[..., None]
        return nested.to_one_hots(indices, self.classes)

    def encode(self, action: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Return the agent's action [*`batch_shape`, size] for the environment's `action`, clipped to its bounds."""
        flat = self.flatten_action(action, batch_shape)
        return flat if self.range is None else to_unit_range(flat.clip(*self.bounds), self.range).astype(np.float32)

    def decode(self, action: Any) -> Any:
        """Return the environment's action for the agent's `action` [..., size], with the same leading axes."""
        flat = nested.to_numpy(action)
        scaled = np.minimum(np.maximum(self._centre + self._radius * flat, self._valid_low), self._valid_high)
        indices = self._to_indices(flat) if self.classes else flat

        def make_leaf(key: str, leaf: Any) -> Any:
            if key in self._boxes:
                values = scaled[..., self._spans[key]]
                values = values if leaf.dtype.kind == "f" else values.round()
            else:
                values = indices[..., self._spans[key]] + self._choices[key][1].ravel()
            array = values.reshape(flat.shape[:-1] + leaf.shape).astype(leaf.dtype)
            return array if array.ndim or key in self._boxes else array.item()

        return nested.map_leaves(make_leaf, self.space)

    def _to_indices(self, flat: np.ndarray) -> np.ndarray:
        indices = np.concatenate([flat[..., span].argmax(-1, keepdims=True) for span in self._one_hot_spans], -1)
        return np.stack(np.unravel_index(indices[..., 0], self._counts), -1) if self._joint else indices


def _list_spans(sizes: Iterable[int], start: int = 0) -> list[slice]:
    return [slice(*pair) for pair in pairwise(accumulate(sizes, initial=start))]


def get_default_range(low: np.ndarray, high: np.ndarray) -> ActionRange:
    """Return the bounds `low` and `high`, with an infinite one replaced so that the range is at least 2 wide."""
    low = np.where(np.isfinite(low), low, np.minimum(-1, high - 2))
    return [low.tolist(), np.where(np.isfinite(high), high, np.maximum(1, low + 2)).tolist()]


def make_flat_space(size: int, classes: list[int]) -> spaces.Space:
    """Return an unbounded space for actions of `size` values that end in one-hots of `classes`."""
    box = spaces.Box(-np.inf, np.inf, (size - sum(classes),))
    if not classes:
        return box
    choices = spaces.MultiDiscrete(classes) if len(classes) > 1 else spaces.Discrete(classes[0])
    return spaces.Tuple([box, choices]) if size > sum(classes) else choices
