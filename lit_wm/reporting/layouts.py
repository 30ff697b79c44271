"""Lays out the rows of a report as a full or a compact table, with notes on the protocol."""

from lit_wm.reporting.formats import BoldText, Lines
from lit_wm.reporting.table import PUBLISHED, QUOTED_ONLY, Row


def format_full_table(rows: list[Row]) -> Lines:
    """Return a line for each of `rows`, omitting empty columns."""
    templates = {
        "world": "{world}",
        "method": "{method}",
        "seeds": "{seeds}",
        "steps": "{steps:,.0f}",
        "minutes": "{minutes:.1f}",
        "mean": "{mean:.4g}",
        "std": "{std:.3g}",
        "95% interval": "{mean_low:.4g} to {mean_high:.4g}",
        "IQM": "{iqm:.4g}",
        "IQM's interval": "{iqm_low:.4g} to {iqm_high:.4g}",
        "share of clean": "{share_of_clean:.0%}",
        PUBLISHED: f"{{{PUBLISHED}}}",
        "note": "{note}",
        "differences": "{differences}",
    }
    columns = {name: [_format_cell(template, row) for row in rows] for name, template in templates.items()}
    columns["mean"] = [_highlight_best(cell, row) for cell, row in zip(columns["mean"], rows, strict=True)]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def format_compact_table(rows: list[Row], with_paper: bool = False) -> Lines:
    """Return `rows` pivoted to a column per method, and a line per environment and evaluation point.

    With `with_paper`, each method that can be run has a column for its published scores, and cells show their share
    of the clean return. Environments without a run are omitted.
    """
    lines: dict[object, list[Row]] = {}
    for row in (row for row in rows if "seeds" in row):
        lines.setdefault((row["world"], row["scope"]), []).append(row)
    methods = sorted({row["method"] for line in lines.values() for row in line})
    quotes = [row for row in rows if with_paper and "paper" in row and row.get("note") != QUOTED_ONLY]
    paper_methods = sorted({row["paper"].setup.method for row in quotes})
    has_differences = any(row.get("differences") for row in rows)
    table = [["world", "after", *methods, *(f"{name} (paper)" for name in paper_methods)]]
    table[0] += ["differences"] * has_differences
    for line in lines.values():
        scores = {row["method"]: _format_compact_cell(row, with_paper) for row in line}
        environments = _list_environments(line[0])
        published = {q["paper"].setup.method: q["paper"].score for q in quotes if _list_environments(q) == environments}
        differences = "; ".join(f"{row['method']}: {row['differences']}" for row in line if row.get("differences"))
        cells = [*(scores.get(name, "") for name in methods), *(published.get(name, "") for name in paper_methods)]
        table.append([line[0]["world"], line[0]["after"], *cells, *[differences] * has_differences])
    return table


def _list_environments(row: Row) -> list[str]:
    return [environment for environment, _ in row["scope"]]


def _format_compact_cell(row: Row, with_share: bool) -> str:
    text = _format_number(row["mean"]) if "mean" in row else row["note"]
    if "std" in row:
        text += f" ± {_format_number(row['std'])}"
    elif "mean_low" in row:
        text += f", {_format_number(row['mean_low'])} to {_format_number(row['mean_high'])}"
    share = f", {row['share_of_clean']:.0%} of clean" if with_share and "share_of_clean" in row else ""
    return _highlight_best(f"{text} ({row['seeds']}){share}", row)


def _highlight_best(text: str, row: Row) -> str:
    return BoldText(text) if row.get("is_best") else text


def list_protocol_notes(rows: list[Row]) -> list[str]:
    """Return a sentence for each protocol difference in `rows`. It names the rows, unless it applies to all."""
    compared = [row for row in rows if "protocol" in row]
    notes = []
    for text in sorted({text for row in compared for text in row["protocol"]}):
        affected = {(row["method"], row["world"]) for row in compared if text in row["protocol"]}
        others = {(row["method"], row["world"]) for row in compared} - affected
        notes.append(f"{text}{_describe_rows(affected, others)}.")
    return notes


def _describe_rows(affected: set[tuple[str, str]], others: set[tuple[str, str]]) -> str:
    """Return a phrase that distinguishes the (method, world) pairs `affected` from `others`."""
    if not others:
        return ""
    for index in (0, 1):
        if (names := {pair[index] for pair in affected}).isdisjoint(pair[index] for pair in others):
            return f", for {', '.join(sorted(names))}"
    return f", for {', '.join(f'{method} on {world}' for method, world in sorted(affected))}"


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 10 else f"{number:.2g}"


def _format_cell(template: str, row: Row) -> str:
    try:
        return " ".join(template.format_map({key: value for key, value in row.items() if value is not None}).split())
    except KeyError:
        return ""
