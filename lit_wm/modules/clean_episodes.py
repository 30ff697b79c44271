"""Collects the clean episodes for SCMA's warm start, for an agent that has no saved episodes."""

import logging
import math
import os
from contextlib import closing

from lit_wm.common.seeding import derive_seed
from lit_wm.envs import EnvConfig
from lit_wm.envs.episode import SAMPLE_FRAMES, STORED_KEYS, Episode
from lit_wm.envs.policies import make_random_policy
from lit_wm.envs.pool import SimulatorPool
from lit_wm.evaluation.policy_runner import PolicyRunner
from lit_wm.modules.dreamer import Dreamer
from lit_wm.settings.files import Settings

log = logging.getLogger("lit_wm")
ACTION_NOISE_STDS = (0.0, 0.0, 0.3, 0.6, 1.0, None)
"""One for each batch of episodes, so that they cover all skill levels, as a run's do. None selects random actions."""
MAX_BATCH_SIZE = 16


def collect_clean_episodes(agent: Dreamer, data: Settings) -> list[Episode]:
    """Return up to about `SAMPLE_FRAMES` frames of `agent` in the environment of the settings `data`.

    The seeds are fixed, so that every rank and every run collects the same episodes.
    """
    config = EnvConfig(**{key: data[key] for key in EnvConfig.__dataclass_fields__ if data.get(key) is not None})
    episode_count = SAMPLE_FRAMES * agent.env.action_repeat / agent.env.time_limit
    batch_size = min(MAX_BATCH_SIZE, math.ceil(episode_count / len(ACTION_NOISE_STDS)))
    log.info("Collecting %d clean episodes with the pretrained agent.", batch_size * len(ACTION_NOISE_STDS))
    outcomes = []
    with closing(SimulatorPool(config, os.process_cpu_count() or 1)) as pool:
        for batch_index, noise_std in enumerate(ACTION_NOISE_STDS):
            seeds = [derive_seed(batch_index, "clean episodes", index) for index in range(batch_size)]
            if noise_std is None:
                policy = make_random_policy(seeds, agent.env)
            else:
                runner = PolicyRunner(agent, agent.make_policy_network(), agent.env, noise_std)
                policy = runner.make_detached_policy(batch_size, seed=batch_index)
            outcomes += pool.run_episodes(seeds, policy)
    episodes = [outcome for outcome in outcomes if isinstance(outcome, dict)]
    return [{key: episode[key] for key in STORED_KEYS if key in episode} for episode in episodes]
