"""Converting episodes to batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_wm.envs import EnvSpec
from lit_wm.envs.episode import Episode

Batch = dict[str, Tensor]
"""Time-major: [T, B, ...]."""


def to_rows(episode: Episode, privileged: tuple[str, ...] = ()) -> Batch:
    """Return the training tensors [T, ...] of `episode`, and the ground-truth arrays that `privileged` names."""
    keys = ["image", "action", "reward", "discount", *{"vector"} & set(episode), *privileged]
    rows = {key: torch.from_numpy(episode[key]) for key in keys}
    return rows | {"is_first": torch.arange(len(episode["action"])) == 0}


def stack_sequences(sequences: Sequence[Batch], device: torch.device | None = None) -> Batch:
    """Return `sequences`, each [T, ...], as one batch [T, B, ...] on `device`."""
    return {key: torch.stack([sequence[key] for sequence in sequences], 1).to(device) for key in sequences[0]}


def make_random_batch(env: EnvSpec, length: int, size: int) -> Batch:
    """Return a random batch [`length`, `size`, ...] for `env`, for checks and benchmarks."""
    shape = length, size
    return ({"vector": torch.rand(*shape, env.vector_size)} if env.vector_size else {}) | {
        "image": torch.randint(256, (*shape, *env.frame_shape, 3), dtype=torch.uint8),
        "action": torch.rand(*shape, env.action_size),
        "reward": torch.rand(shape),
        "discount": torch.ones(shape),
        "is_first": torch.zeros(shape, dtype=torch.bool),
    }
