"""SCMA on suite tasks under the cpu preset: each trained agent, under each distractor, with each variant of the losses.

A run that already exists in --runs is resumed, or only read if it has a test.json.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from harness import format_mean_and_error, get_core_count, print_table, run_cli

from lit_wm.settings.files import read_config

DISTRACTORS = ["video_hard", "color_hard", "moving_view", "occlusion"]
DENOISERS = ["unadapted", "warm_start", "adapted"]
TEST_EPISODE_COUNT = 16
ADDED_LOSSES = ["kl", "inverse_dynamics", "anchor", "transplant", "embedding"]
EQUATION_5: dict[str, Any] = {f"{name}_weight": 0 for name in ADDED_LOSSES}
EQUATION_5 |= {"noisy_fade_updates": None, "clean_floors": False}
EQUATION_5 |= {"self_consistency_weight": 1, "noisy_weight": 1, "reward_weight": 1, "exploration_noise": 0.3}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no_reward": {"reward_weight": 0, "choose_by": "actions"},
    "no_world_model": {f"{name}_weight": 0 for name in ("reward", "kl", "inverse_dynamics", "embedding")},
    "equation_5": EQUATION_5 | {"warm_start_updates": 0, "choose_by": None},
    "equation_5_warm": EQUATION_5 | {"choose_by": None},
}


def run_test_once(run_dir: Path) -> dict[str, Any]:
    if not (run_dir / "test.json").exists():
        run_cli("test", "--run_dir", run_dir, "--evaluation.episodes", TEST_EPISODE_COUNT, thread_count=1)
    return json.loads((run_dir / "test.json").read_text())


def run_adaptation(options: argparse.Namespace, agent_dir: Path, distractor: str, variant: str) -> dict[str, Any]:
    task = read_config(agent_dir / "config.yaml")["data"]["task"]
    run_dir = options.runs / f"{task}-{distractor}-{variant}"
    if not (run_dir / "test.json").exists():
        flags = ["--model", json.dumps(VARIANTS[variant])]
        flags += ["--data.videos", options.videos] if options.videos and distractor == "video_hard" else []
        configs = ["--config", f"scma_{task}_{distractor}", "--config", "cpu", "--model.pretrained", agent_dir]
        run_cli("fit", *configs, *flags, "--seed_everything", options.seed, "--run_dir", run_dir, thread_count=1)
    result = run_test_once(run_dir)
    returns = {"clean": run_test_once(agent_dir)["returns"]}
    returns |= {name: result.get(f"returns_{name}") for name in DENOISERS}
    labels = {"task": task, "distractor": distractor, "variant": variant}
    details = {name: result[name] for name in ("chosen", "seed", "trained_steps", "launch")}
    return labels | {name: np.round(values, 1).tolist() for name, values in returns.items() if values} | details


def format_row(run: dict[str, Any]) -> list[str]:
    returns = [format_mean_and_error(run[name]) if name in run else "" for name in ("clean", *DENOISERS)]
    fraction = np.mean(run[run["chosen"]]) / np.mean(run["clean"])
    return [run["task"], run["distractor"], run["variant"], *returns, run["chosen"], f"{fraction:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", type=Path, nargs="+", help="Runs of Dreamer on clean frames, one for each task.")
    parser.add_argument("--runs", type=Path, default=Path("runs/denoising"))
    parser.add_argument("--videos", type=Path)
    parser.add_argument("--distractors", nargs="+", choices=DISTRACTORS, default=DISTRACTORS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--results", type=Path, help="The output directory, with one JSON file for each run.")
    options = parser.parse_args()
    with ThreadPoolExecutor(get_core_count()) as executor:
        list(executor.map(run_test_once, options.agents))
        jobs = product(options.agents, options.distractors, options.variants)
        runs = list(executor.map(lambda job: run_adaptation(options, *job), jobs))
    print_table(["task", "distractor", "losses", "clean", *DENOISERS, "chosen", "share"], list(map(format_row, runs)))
    for run in runs if options.results else []:
        options.results.mkdir(parents=True, exist_ok=True)
        (options.results / "{task}-{distractor}-{variant}.json".format(**run)).write_text(json.dumps(run) + "\n")


if __name__ == "__main__":
    main()
