"""Runs episodes across ranks, for training, evaluation and testing."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, chain
from typing import Any

import torch

from lit_wm.common.errors import SimulationDiverged
from lit_wm.common.seeding import derive_seed
from lit_wm.datamodules import OnlineDataModule
from lit_wm.engine import distributed
from lit_wm.engine.protocols import SupportsPolicy
from lit_wm.envs.config import DISTRACTORS_BY_SETTING, Split
from lit_wm.envs.episode import Episode
from lit_wm.envs.policies import Policy, RawObservationPolicy, make_random_policy

log = logging.getLogger("lit_wm")


def get_rank_seeds(seeds: Sequence[int]) -> Sequence[int]:
    return seeds[distributed.get_rank_slice(len(seeds))]


def collect_episodes(
    data: OnlineDataModule,
    policy: Policy | RawObservationPolicy,
    seeds: Sequence[int],
    split: Split,
    on_step: Callable[[int], object],
) -> list[Episode | SimulationDiverged]:
    """Return the episodes of this rank's slice of `seeds`. It uses no collective, so any thread may call it."""
    if not (rank_seeds := get_rank_seeds(seeds)):
        return []
    scale, threads = data.env.action_repeat * len(seeds) / len(rank_seeds), torch.get_num_threads()
    torch.set_num_threads(1)  # Idle PyTorch threads spin on the cores that the simulators need.
    try:
        return data.pool.run_episodes(rank_seeds, policy, split, lambda count: on_step(round(count * scale)))
    finally:
        torch.set_num_threads(threads)


def gather_episodes(outcomes: list[Episode | SimulationDiverged]) -> list[Episode | None]:
    """Return the `outcomes` of all ranks, on every rank, with None for each diverged episode."""
    for outcome in outcomes:
        if isinstance(outcome, SimulationDiverged):
            log.warning("Dropped an episode whose simulation diverged: %s", outcome)
    return distributed.gather_items([None if isinstance(o, SimulationDiverged) else o for o in outcomes])


def run_episodes(
    data: OnlineDataModule,
    agent: SupportsPolicy | None,
    seeds: Sequence[int],
    split: Split,
    on_step: Callable[[int], None],
) -> list[Episode | None]:
    """Return the episodes of all `seeds`, of which each rank runs a slice. If `agent` is None, actions are random."""
    rank_seeds = get_rank_seeds(seeds)
    if agent and rank_seeds:
        policy = agent.policy(len(rank_seeds), explore=split == "training")
    else:
        policy = make_random_policy(rank_seeds, data.spec)
    return gather_episodes(collect_episodes(data, policy, seeds, split, on_step))


def get_evaluation_seeds(data: OnlineDataModule, purpose: str, count: int) -> list[int]:
    """Return `count` seeds for `purpose`. They are consecutive, so that they cover the scenes evenly."""
    return [derive_seed(data.seed, purpose) + index for index in range(count)]


def evaluate_policy(
    data: OnlineDataModule, agent: SupportsPolicy, purpose: str, on_step: Callable[[int], None]
) -> dict[int, Episode]:
    """Return episodes of `agent` without exploration, by seed. The seeds depend only on `data.seed` and `purpose`."""
    split: Split = "test" if purpose == "test" else "validation"
    data.check_clips_held_out(split)
    torch.manual_seed(derive_seed(data.seed, purpose, "actions", distributed.get_rank()))
    seeds = get_evaluation_seeds(data, purpose, data.state.evaluation_episode_count)
    batches = batched(seeds, data.num_envs if data.env.is_vector else max(data.num_envs, 10), strict=False)
    episodes = chain.from_iterable(run_episodes(data, agent, batch, split, on_step) for batch in batches)
    return {seed: episode for seed, episode in zip(seeds, episodes, strict=True) if episode is not None}


@contextmanager
def disable_distractors(data: OnlineDataModule) -> Iterator[None]:
    """Make `data` run its task with no distractor within this block. Its simulators are restarted."""
    distracted_env = data.env
    unset: dict[str, Any] = dict.fromkeys(DISTRACTORS_BY_SETTING)
    data.teardown("test")
    data.env = replace(distracted_env, distractors=(), **unset)
    try:
        yield
    finally:
        data.teardown("test")
        data.env = distracted_env
