"""Prints a table of the returns, separation scores and code scores of runs, with one value for each seed."""

import argparse
from pathlib import Path

import numpy as np
from harness import print_table

from lit_wm.reporting.experiments import group_results
from lit_wm.reporting.results import Result, find_results

LAST_SCORES = {
    "return": ("eval/return", ".0f"),
    "draws agent": ("separation/task_draws_agent", ".2f"),
    "draws distractor": ("separation/task_draws_distractor", "z.2f"),
    "codes' R²": ("iag/codes_to_twin_motion_r2", "z.2f"),
    "true action's R²": ("iag/twin_action_to_twin_motion_r2", ".2f"),
    "shuffled": ("iag/shuffled_codes_error_ratio", ".2f"),
}


def format_scores(result: Result) -> dict[str, str]:
    """Return the last scores of `result`, and its mean training return, which averages many more episodes."""
    curves = result.curves
    scores = {name: format(curves[tag][-1][1], spec) for name, (tag, spec) in LAST_SCORES.items() if tag in curves}
    return {"training return": f"{np.mean([value for _, value in curves['train/return']]):.0f}"} | scores


def print_scores(paths: list[Path]) -> None:
    rows = []
    for experiment in group_results([result for path in paths for _, result in find_results(path)], "eval/return"):
        results = sorted(experiment.results, key=lambda result: result.config["seed_everything"])
        seed_scores = [format_scores(result) for result in results]
        row = {"world": experiment.setup.environment, "method": experiment.name}
        rows.append(row | {name: ", ".join(scores[name] for scores in seed_scores) for name in seed_scores[0]})
    columns = ["world"] * (len({row["world"] for row in rows}) > 1) + ["method", "training return", *LAST_SCORES]
    columns = [name for name in columns if any(name in row for row in rows)]
    print_table(columns, [[row.get(name, "") for name in columns] for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="Run directories, result files, or directories of either.")
    print_scores(parser.parse_args().paths)
