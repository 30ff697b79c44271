"""Times the collection of a vector environment against as many separate ones, on CartPole's states."""

import argparse
import time
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
import torch
from harness import get_core_count, print_table, write_json

from lit_wm import Dreamer
from lit_wm.envs import EnvConfig
from lit_wm.envs.policies import Policy
from lit_wm.envs.pool import SimulatorPool
from lit_wm.envs.vector import VectorSimulator

SECONDS = 5.0
CONTROLLER_GAINS = np.array([0.05, 0.15, 1.0, 0.3])


def make_policy(module: Dreamer, env_count: int, balances: bool) -> Policy:
    """Return `module`'s policy. With `balances`, it still runs, but a controller that keeps the pole up acts."""
    policy = module.policy(env_count, explore=True)

    def select_actions(images: np.ndarray, states: np.ndarray) -> np.ndarray:
        actions = policy(images, states)
        return np.eye(2, dtype=np.float32)[(states @ CONTROLLER_GAINS > 0).astype(int)] if balances else actions

    return select_actions


def measure_step_rate(simulator: SimulatorPool | VectorSimulator, env_count: int, balances: bool) -> float:
    """Return the simulator steps that `simulator` collects in a second, after one batch of warm-up."""
    with closing(simulator):
        torch.manual_seed(0)
        module, step_count = Dreamer(simulator.describe_env().spec), 0
        simulator.run_episodes(range(env_count), make_policy(module, env_count, False))
        start_time = time.perf_counter()
        while (seconds := time.perf_counter() - start_time) < SECONDS:
            seeds = range(step_count, step_count + env_count)
            episodes = simulator.run_episodes(seeds, make_policy(module, env_count, balances))
            step_count += sum(int(episode["sim_steps"].sum()) for episode in episodes if isinstance(episode, dict))
    return step_count / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    torch.set_num_threads(1)  # As during a run's collection.
    single, vector = (EnvConfig(f"{prefix}:CartPole-v1", observation_key="state") for prefix in ("gym", "vector"))
    out, rates = parser.parse_args().out, {}
    for count, balances in product((8, 64), (True, False)):
        rates[f"{count}, {'balancing' if balances else 'untrained'}"] = {
            "separate": measure_step_rate(SimulatorPool(single, max(1, get_core_count() - 1)), count, balances),
            "vector": measure_step_rate(VectorSimulator(vector, count), count, balances),
        }
    rows = [[n, *(f"{x:,.0f}" for x in r.values()), f"{r['vector'] / r['separate']:.1f}x"] for n, r in rates.items()]
    print_table(["environments, policy", "separate", "vector", "speed-up"], rows)
    write_json(out, {"steps_per_second": rates})
