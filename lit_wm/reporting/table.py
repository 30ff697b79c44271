"""The rows of a report's table."""

from typing import Any

import numpy as np

from lit_wm.reporting.experiments import Axis, Experiment
from lit_wm.reporting.protocol import list_protocol_differences
from lit_wm.reporting.published import METHODS, PublishedResult, Setup, find_published_result
from lit_wm.reporting.statistics import Summary, summarise_scores

Row = dict[str, Any]
"""The values of the columns, and these keys, which are not printed:

- `setup`, and `scores`, the score of each seed.
- `point_index`, the index of its evaluation point.
- `scope`, each environment that its score covers, with the point in it. Rows are comparable if it is equal.
- `paper`, the published result that it is compared with.
"""
PUBLISHED = "published (other assets)"
NOT_RUN, QUOTED_ONLY = "not run", "quoted only"
SUMMARY_COLUMNS = ("mean", "std", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high")
IGNORED_FOR_BASELINE = (
    *("module", "data.distractors", "data.videos", "data.held_out_clips", "data.motion"),
    *("model.inverse_dynamics_weight", "model.cnn_depth"),  # AD3 overrides both.
)


def make_rows(
    experiments: list[Experiment],
    points: list[tuple[Axis, float]],
    cells: list[PublishedResult],
    display_names: dict[str, str],
) -> list[Row]:
    """Return a row for each of `experiments` at `points` (default: last common step), and for `cells` with no run."""
    rows = []
    for experiment in experiments:
        last_point: tuple[Axis, float] = "steps", experiment.get_common_span("steps")[1]
        for index, (axis, position) in enumerate(points or [last_point]):
            row = _make_measured_row(experiment, axis, position, experiments) | {"point_index": index}
            rows.append(row | _compare_with_paper(experiment, row.get("steps"), cells))
    for setup in (cell.setup for cell in cells):
        if setup not in [experiment.setup for experiment in experiments]:
            world, method = (display_names.get(name, name) for name in (setup.environment, setup.method))
            row = {"world": world, "method": method, "setup": setup, "scope": ((setup.environment, None),)}
            row["note"] = NOT_RUN if setup.method in METHODS else QUOTED_ONLY
            rows.append(row | quote_paper(setup, find_published_result(setup)))
    return sorted(rows, key=lambda row: row["setup"].environment)


def _compare_with_paper(experiment: Experiment, steps: float | None, cells: list[PublishedResult]) -> Row:
    """Return the published score for `experiment`, and its protocol differences if its environment is in `cells`.

    Outside `cells` no differences are listed, so the score is given only if the environment's settings are equal.
    """
    setup = experiment.setup
    if experiment.metric != "eval/return":
        return {}
    if not (peers := [cell for cell in cells if cell.setup.environment == setup.environment]):
        return quote_paper(setup, find_published_result(setup, experiment.settings))
    paper = find_published_result(setup)
    differences = list_protocol_differences(experiment, steps, (paper or peers[0]).table)
    return quote_paper(setup, paper) | {"protocol": differences}


def quote_paper(setup: Setup, paper: PublishedResult | None) -> Row:
    """Return the entries that quote `paper` in the row of `setup`."""
    if paper is None:
        return {}
    prefix = "" if paper.setup.method == setup.method else f"{paper.setup.method}: "
    suffix = f" at {paper.env_steps:,} steps" if paper.env_steps else ""
    return {"paper": paper, PUBLISHED: prefix + paper.score + suffix}


def _make_measured_row(experiment: Experiment, axis: Axis, position: float, experiments: list[Experiment]) -> Row:
    scores, after = experiment.interpolate_scores(axis, position), f"{position:,.10g} {axis}"
    row: Row = {"world": experiment.environment, "method": experiment.name, "seeds": len(scores), axis: position}
    row |= {"after": after, "differences": experiment.note or None, "setup": experiment.setup}
    row["scope"] = ((experiment.setup.environment, after),)
    if np.isnan(scores).any():
        return row | {"note": "not measured there"}
    other: Axis = "minutes" if axis == "steps" else "steps"
    pairs = zip(experiment.get_curves(axis), experiment.get_curves(other), strict=True)
    row[other] = np.mean([np.interp(position, x, other_x) for (x, _), (other_x, _) in pairs])
    row |= to_columns(summarise_scores(scores))
    if experiment.metric == "eval/return" and (clean := _find_clean_return(experiment, row["steps"], experiments)) > 0:
        row["share_of_clean"] = row["mean"] / clean
    return {key: value for key, value in row.items() if value == value} | {"scores": scores}


def to_columns(summary: Summary) -> Row:
    """Return the values of `summary` that are not NaN, by column."""
    values = summary.mean, summary.std, *summary.mean_interval, summary.iqm, *summary.iqm_interval
    return {name: value for name, value in zip(SUMMARY_COLUMNS, values, strict=True) if not np.isnan(value)}


def mark_best_rows(rows: list[Row], direction: str) -> None:
    """Set `is_best` on the `rows` with the "max" or "min" mean, as `direction` says, of several with one scope."""
    measured, select_best = [row for row in rows if "mean" in row], {"max": max, "min": min}[direction]
    for row in measured:
        peers = [other for other in measured if (other["world"], other["scope"]) == (row["world"], row["scope"])]
        has_rival = any(other["method"] != row["method"] for other in peers)
        row["is_best"] = has_rival and row["mean"] == select_best(other["mean"] for other in peers)


def _find_clean_return(experiment: Experiment, steps: float, experiments: list[Experiment]) -> float:
    """Return the score at `steps` of the only Dreamer that equals `experiment` without distractors, or NaN.

    For SCMA and its subclasses, the baseline is its pretrained agent, at that agent's step count.
    """
    settings = experiment.settings
    if settings["module"] == "SCMA" or settings.get("pretrained.module", "IAG") != "IAG":
        settings = {key.removeprefix("pretrained."): v for key, v in settings.items() if key.startswith("pretrained.")}
        steps = settings.get("steps") or np.nan

    def is_baseline(other: Experiment) -> bool:
        shared_keys = (key for key in other.settings.keys() & settings.keys() if key not in IGNORED_FOR_BASELINE)
        is_clean_dreamer = other.settings["module"] == "Dreamer" and not other.setup.distractors
        is_same_task = other.setup.task == experiment.setup.task
        return is_clean_dreamer and is_same_task and all(other.settings[key] == settings[key] for key in shared_keys)

    baselines = list(filter(is_baseline, experiments)) if experiment.setup.distractors else []
    return baselines[0].interpolate_scores("steps", steps).mean() if len(baselines) == 1 else np.nan
