"""The rows that aggregate a method's scores over several environments."""

from statistics import fmean

from lit_wm.reporting.experiments import Experiment
from lit_wm.reporting.published import expand_table_names, load_tables
from lit_wm.reporting.statistics import summarise_tasks
from lit_wm.reporting.table import Row, quote_paper, to_columns

Groups = dict[str, set[str]]
"""The environments to aggregate over, by the name of the group."""


def group_by_table(table_names: list[str]) -> Groups:
    return {name: {cell.setup.environment for cell in load_tables()[name]} for name in expand_table_names(table_names)}


def group_by_distractors(experiments: list[Experiment]) -> Groups:
    """Return a group for each combination of distractors and observation, and one that joins the distracted ones."""
    groups: Groups = {}
    for setup in (experiment.setup for experiment in experiments):
        name = (" + ".join(setup.distractors) or "clean") + (f" ({setup.observation})" if setup.observation else "")
        groups.setdefault(name, set()).add(setup.environment)
    distracted = {e.setup.environment for e in experiments if e.setup.distractors and not e.setup.observation}
    return dict(sorted(groups.items())) | ({} if distracted in groups.values() else {"all distractors": distracted})


def aggregate_rows(rows: list[Row], groups: Groups) -> list[Row]:
    """Return a row for each of `groups`, method and evaluation point with scores in at least two of its environments.

    A method with no run in a group gets the mean of its published scores.
    """
    aggregates = []
    for name, environments in groups.items():
        members: dict[tuple[str, int | None], list[Row]] = {}
        for row in rows:
            is_quoted = "seeds" not in row and "paper" in row
            if row["setup"].environment in environments and ("scores" in row or is_quoted):
                members.setdefault((row["method"], row.get("point_index")), []).append(row)
        measured_methods = {method for method, point_index in members if point_index is not None}
        aggregates += [
            _make_aggregate_row(name, len(environments), method_rows)
            for (method, point_index), method_rows in members.items()
            if len(method_rows) > 1 and (point_index is not None or method not in measured_methods)
        ]
    return aggregates


def _make_aggregate_row(group_name: str, environment_count: int, rows: list[Row]) -> Row:
    first = rows[0]
    coverage = len(rows) if len(rows) == environment_count else f"{len(rows)} of {environment_count}"
    aggregate: Row = {"world": f"{group_name}, mean over {coverage}", "method": first["method"]}
    aggregate["scope"] = tuple(entry for row in rows for entry in row["scope"])
    if all("paper" in row for row in rows):
        published_mean = fmean(float(row["paper"].score.split()[0]) for row in rows)
        aggregate |= quote_paper(first["setup"], first["paper"]._replace(score=f"{published_mean:.4g}"))
    if "scores" not in first:
        return aggregate | {"note": first["note"]}
    aggregate |= to_columns(summarise_tasks([row["scores"] for row in rows]))
    aggregate["seeds"] = min(row["seeds"] for row in rows)
    aggregate["after"] = " or ".join(dict.fromkeys(row["after"] for row in rows))
    for key in ("steps", "minutes", "share_of_clean"):
        if all(key in row for row in rows):
            aggregate[key] = fmean(row[key] for row in rows)
    return aggregate
