"""The `report` command: a table and a plot over seeds."""

import logging
import re
from argparse import Namespace
from collections import Counter
from itertools import count
from pathlib import Path

from lit_wm.cli.options import make_parser
from lit_wm.common.errors import LitWMError, make_unknown_name_error
from lit_wm.common.outputs import check_replaceable, open_output_file
from lit_wm.common.seeding import derive_seed
from lit_wm.reporting import aggregates, formats, layouts, table
from lit_wm.reporting.experiments import Axis, Experiment, group_results
from lit_wm.reporting.plot import make_table_figure, plot_compact_curves, plot_curves, save_figures
from lit_wm.reporting.published import EXTENDED_SUFFIX, PublishedResult, list_published_results
from lit_wm.reporting.results import Result, find_results

log = logging.getLogger("lit_wm")
FORMATTERS = {".md": formats.to_markdown, ".tex": formats.to_latex}
PLOT_SUFFIXES = {".md": ".png", ".csv": ".png", ".tex": ".pdf", ".pdf": ".pdf"}


def run_command(argv: list[str]) -> int:
    options = make_parser("report").parse_intermixed_args(argv)
    output_path = options.out.expanduser()
    if output_path.suffix not in PLOT_SUFFIXES:
        raise LitWMError(f"--out must end in .md, .csv, .tex or .pdf, not {output_path.name}.")
    if not (options.paths or options.table):
        raise LitWMError("report needs at least one run directory or result file, or --table.")
    plot_path = output_path.with_suffix(PLOT_SUFFIXES[output_path.suffix])
    for path in [output_path, plot_path] if options.paths else [output_path]:
        check_replaceable(path)
    experiments = group_results(_gather_results(options.paths, options.metric), options.metric)
    rows = _make_rows(experiments, options)
    notes = layouts.list_protocol_notes(rows)
    lines = (
        layouts.format_compact_table(rows, bool(options.table)) if options.compact else layouts.format_full_table(rows)
    )
    print(formats.to_markdown(lines, notes), end="")
    figures = [(plot_compact_curves if options.compact else plot_curves)(experiments)] if experiments else []
    if plot_path == output_path:
        figures.append(make_table_figure(lines, notes))
    else:
        text = formats.to_csv(rows) if output_path.suffix == ".csv" else FORMATTERS[output_path.suffix](lines, notes)
        with open_output_file(output_path) as file:
            file.write(text.encode())
    if figures:
        save_figures(figures, plot_path)
    log.info("Wrote %s", " and ".join(map(str, dict.fromkeys([output_path, *[plot_path] * bool(figures)]))))
    for experiment in experiments:
        if experiment.duplicates:
            log.warning(
                "Skipped %d runs of %s on %s: each duplicates the seed of a run that is at least as long.",
                *(len(experiment.duplicates), experiment.name, experiment.setup.environment),
            )
        if options.save:
            _save_results(experiment, options.save.expanduser())
    return 0


def _make_rows(experiments: list[Experiment], options: Namespace) -> list[table.Row]:
    cells, display_names = list_published_results(options.table), dict(options.rename)
    _apply_display_names(display_names, experiments, cells)
    points: list[tuple[Axis, float]] = [("steps", x) for x in dict.fromkeys(options.steps)]
    points += [("minutes", x) for x in dict.fromkeys(options.minutes)]
    rows = table.make_rows(experiments, points, cells, display_names)
    if options.table:
        rows += aggregates.aggregate_rows(rows, aggregates.group_by_table(options.table))
    elif options.aggregate:
        if not (aggregate_rows := aggregates.aggregate_rows(rows, aggregates.group_by_distractors(experiments))):
            log.warning("--aggregate added no row: no method has scores on two tasks with comparable environments.")
        rows += aggregate_rows
    if (direction := options.best or ("max" if options.metric.endswith("/return") else "none")) != "none":
        table.mark_best_rows(rows, direction)
    return rows


def _apply_display_names(names: dict[str, str], experiments: list[Experiment], cells: list[PublishedResult]) -> None:
    """Give `experiments` the `names` of `--rename`, which must refer to them or to `cells` and keep rows distinct."""
    setups = [source.setup for sources in (experiments, cells) for source in sources]
    valid_names = {name for setup in setups for name in (setup.method, setup.environment)}
    valid_names |= {experiment.name for experiment in experiments}
    for old_name, new_name in names.items():
        if old_name not in valid_names:
            raise make_unknown_name_error("method or world in --rename", old_name, sorted(valid_names))
        if not (new_name.strip() and new_name.isprintable()):
            raise LitWMError(f"--rename {old_name} needs one line of printable text, not {new_name!r}.")
    for experiment in experiments:
        experiment.display_names = names
    row_names = Counter((experiment.name, experiment.environment) for experiment in experiments)
    for (name, environment), row_count in row_names.items() if names else ():
        if row_count > 1:
            raise LitWMError(f"--rename gives {row_count} rows of {environment} the same name, {name!r}.")


def _gather_results(paths: list[Path], metric: str) -> list[Result]:
    results: dict[Path, Result] = {}
    for path in map(Path.expanduser, paths):
        path_results = {source.resolve(): result for source, result in find_results(path)} if path.exists() else {}
        if not path_results:
            raise LitWMError(f"{path} holds no run with a checkpoint, and no result file.")
        results |= path_results
    skipped = [str(path) for path, result in results.items() if metric not in result.curves]
    if results and len(skipped) == len(results):
        tags = sorted({tag for result in results.values() for tag in result.curves if not tag.startswith("train/")})
        raise LitWMError(f"No run has logged {metric}. --metric can be: {', '.join(tags)}.")
    for name in skipped:
        log.warning("Skipped %s, which has not logged %s.", name, metric)
    return [result for result in results.values() if metric in result.curves]


def _save_results(experiment: Experiment, directory: Path) -> None:
    """Write each result of `experiment` to `directory`. A file is overwritten only by a later state of its run."""
    method = experiment.setup.method.replace(EXTENDED_SUFFIX, " plus")
    stem = re.sub(r"\W+", "_", f"{experiment.setup.environment} {method}".lower())
    digest = f"{derive_seed(repr(sorted(experiment.settings.items()))):016x}"[-6:]
    for result in [*experiment.results, *experiment.duplicates]:
        name = f"{stem}-{digest}-seed{result.config['seed_everything']}"
        paths = (directory / f"{name}{'_again' * repeat}.json" for repeat in count())
        result.save_json(next(path for path in paths if not path.exists() or result.extends_file(path)))
