"""The policies that simulators run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_wm.common.seeding import derive_seed
from lit_wm.envs.spec import EnvSpec

Policy = Callable[..., np.ndarray]
"""Maps a batch of frames, one per episode, to a batch of actions. It may keep state between calls.

If the environment has vector observations, they are the second argument.
"""


class RawObservationPolicy(NamedTuple):
    """A policy whose `act` takes a list of the environment's raw observations instead of preprocessed frames."""

    act: Callable[[list[Any]], np.ndarray]


def make_random_policy(seeds: Sequence[int], spec: EnvSpec) -> Policy:
    rngs = [np.random.default_rng(derive_seed(seed, "random actions")) for seed in seeds]

    def sample_action(rng: np.random.Generator) -> np.ndarray:
        continuous = rng.uniform(-1, 1, spec.action_size - sum(spec.action_classes))
        return np.concatenate([continuous, *(np.arange(size) == rng.integers(size) for size in spec.action_classes)])

    return lambda *observations: np.stack([sample_action(rng) for rng in rngs]).astype(np.float32)
