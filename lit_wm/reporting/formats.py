"""Writes a table as CSV, Markdown or LaTeX. Cells and notes are escaped, so that they are never read as markup."""

import csv
import io
import re
from collections.abc import Callable
from typing import Any

from lit_wm.reporting.table import PUBLISHED, SUMMARY_COLUMNS, Row

Lines = list[list[str]]
"""The formatted cells of a table, with the header first."""
CSV_COLUMNS = (
    *("world", "method", "seeds", "steps", "minutes", *SUMMARY_COLUMNS),
    *("share_of_clean", PUBLISHED, "note", "differences", "protocol"),
)
NOTES_HEADING = "Differences from the paper's protocol:"
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
"""Matches the characters that can be markup. An underscore between two letters or digits cannot."""
GREEK_LETTERS = (
    *("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda", "mu", "nu"),
    *("xi", "", "pi", "rho", "varsigma", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega"),
)
"""The LaTeX commands of the lower-case letters, in Unicode order. pdfLaTeX rejects the characters themselves."""
LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # After \\, LaTeX would parse them as its arguments.
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {chr(code): rf"$\{name}$" for code, name in enumerate(GREEK_LETTERS, start=0x3B1) if name}
)


class BoldText(str):
    """The text of a cell that is set in bold."""


def to_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, CSV_COLUMNS)
    writer.writeheader()
    writer.writerows({key: _to_csv_value(row.get(key)) for key in CSV_COLUMNS} for row in rows)
    return text.getvalue()


def _to_csv_value(value: Any) -> Any:
    value = "; ".join(value) if isinstance(value, list) else value
    if isinstance(value, str):  # Escape text that a spreadsheet would evaluate as a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return value if value is None else f"{value:.10g}"


def to_markdown(lines: Lines, notes: list[str]) -> str:
    header, *body = _escape_lines(lines, _escape_markdown, "**{}**")
    table = "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])
    items = "".join(f"- {_escape_markdown(note)}\n" for note in notes)
    return f"{table}\n{NOTES_HEADING}\n\n{items}" if notes else table


def to_latex(lines: Lines, notes: list[str]) -> str:
    """Return `lines` as a `tabular` for the booktabs package, followed by `notes` as comments."""
    header, *body = (" & ".join(line) + r" \\" for line in _escape_lines(lines, _escape_latex, r"\textbf{{{}}}"))
    alignments = "".join("l" if name in ("world", "method", "note", "differences") else "r" for name in lines[0])
    contents = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    comments = [f"% {' '.join(note.split())}" for note in [NOTES_HEADING, *notes]] if notes else []
    return "\n".join([rf"\begin{{tabular}}{{{alignments}}}", *contents, r"\end{tabular}", *comments, ""])


def _escape_lines(lines: Lines, escape_text: Callable[[str], str], bold_template: str) -> Lines:
    return [
        [(bold_template if isinstance(cell, BoldText) else "{}").format(escape_text(cell)) for cell in line]
        for line in lines
    ]


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(LATEX_ESCAPES)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Doubled, these characters form ligatures.
