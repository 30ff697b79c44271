"""Learning curves over seeds, against steps and against time."""

from math import ceil
from pathlib import Path
from textwrap import wrap

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Bbox, ScaledTranslation

from lit_wm.common.outputs import open_output_file
from lit_wm.reporting.experiments import Axis, Experiment
from lit_wm.reporting.formats import BoldText, Lines
from lit_wm.reporting.published import find_published_result
from lit_wm.reporting.statistics import summarise_scores

CAPTION = "A line is the mean over n seeds. Its band is the 95% bootstrap interval of that mean; one seed has none."
POINT_COUNT, SOFTWARE = 100, "lit_wm"
MAX_COLUMNS, COLOUR_COUNT = 4, 10
LEGEND_OFFSET_INCHES, LEGEND_LINE_INCHES = 0.45, 0.18
AXIS_LABELS: dict[Axis, str] = {"steps": "simulator steps", "minutes": "minutes of training"}


def plot_curves(experiments: list[Experiment]) -> Figure:
    """Return a figure of `experiments` with a row per environment and a column per axis."""
    environments = sorted({experiment.environment for experiment in experiments})
    figure = Figure(figsize=(11, 3.4 * len(environments)), layout="constrained")
    grid = figure.subplots(len(environments), 2, squeeze=False, sharey="row")
    for environment, panels in zip(environments, grid, strict=True):
        for axis, panel in zip(AXIS_LABELS, panels, strict=True):
            _draw_curves(panel, axis, environment, experiments)
        _label_panel(panels[0], environment, experiments[0].metric)
    return _finish_figure(figure, len(environments))


def plot_compact_curves(experiments: list[Experiment]) -> Figure:
    """Return a figure of `experiments` with a panel per environment, against steps."""
    environments = sorted({experiment.environment for experiment in experiments})
    row_count = ceil(len(environments) / MAX_COLUMNS)
    column_count = ceil(len(environments) / row_count)
    figure = Figure(figsize=(max(7.5, 3.7 * column_count), 3.2 * row_count), layout="constrained")
    for index, environment in enumerate(environments, start=1):
        panel = figure.add_subplot(row_count, column_count, index)
        _draw_curves(panel, "steps", environment, experiments)
        _label_panel(panel, environment, experiments[0].metric)
    return _finish_figure(figure, row_count)


def _draw_curves(panel: Axes, axis: Axis, environment: str, experiments: list[Experiment]) -> None:
    selected = [experiment for experiment in experiments if experiment.environment == environment]
    names = sorted({experiment.name for experiment in experiments})
    if len(names) > COLOUR_COUNT:  # The palette is too small for global colours, so assign them per panel.
        names = [experiment.name for experiment in selected]
    for experiment in selected:
        x, colour = np.linspace(*experiment.get_common_span(axis), POINT_COUNT), f"C{names.index(experiment.name)}"
        summary = summarise_scores(experiment.interpolate_scores(axis, x))
        label = f"{experiment.name}, n = {len(experiment.results)}"
        panel.plot(x, summary.mean, color=colour, label=label, marker="o", markevery=[-1])
        panel.fill_between(x, *summary.mean_interval, color=colour, alpha=0.2, linewidth=0)
        cell = find_published_result(experiment.setup, experiment.settings)
        if cell and axis == "steps" and experiment.metric == "eval/return":
            label = f"{cell.setup.method}, published (other assets)"
            panel.axhline(float(cell.score.split()[0]), color=colour, linestyle=":", label=label)
    panel.set_xlabel(AXIS_LABELS[axis])
    if axis == "steps":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _label_panel(panel: Axes, environment: str, metric: str) -> None:
    # Inside the panel, a legend of several methods would cover their curves.
    origin = panel.transAxes + ScaledTranslation(0, -LEGEND_OFFSET_INCHES, panel.figure.dpi_scale_trans)
    legend = panel.legend(
        panel.lines,
        [str(line.get_label()) for line in panel.lines],  # Automatic labels omit those with a leading underscore.
        fontsize="small",
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=origin,
    )
    for text in (panel.set_title(environment, loc="left"), panel.set_ylabel(metric), *legend.get_texts()):
        text.set_parse_math(False)


def _finish_figure(figure: Figure, row_count: int) -> Figure:
    """Add the caption to `figure`, and extend its height for `row_count` rows of legends."""
    figure.supxlabel(CAPTION, fontsize="small")
    max_line_count = max(len(panel.lines) for panel in figure.axes)
    figure.set_figheight(figure.get_figheight() + row_count * max_line_count * LEGEND_LINE_INCHES)
    return figure


def make_table_figure(lines: Lines, notes: list[str]) -> Figure:
    """Return a figure of the table `lines`, with `notes` below it."""
    widths = [2 + max(map(len, column)) for column in zip(*lines, strict=True)]
    note_lines = [line for note in notes for line in wrap(note, sum(widths))]
    line_count = len(lines) + len(note_lines)
    figure = Figure(figsize=(0.085 * sum(widths), 0.25 * line_count))
    panel = figure.add_axes((0, len(note_lines) / line_count, 1, len(lines) / line_count))
    for index, line in enumerate(reversed(note_lines)):
        figure.text(0.005, (index + 0.3) / line_count, line, parse_math=False, fontsize=9)
    panel.set_axis_off()
    table = panel.table(lines, cellLoc="left", colWidths=widths, bbox=Bbox.unit(), edges="horizontal")
    table.auto_set_font_size(False)
    for (row, column), cell in table.get_celld().items():
        is_bold = row == 0 or isinstance(lines[row][column], BoldText)
        cell.set_text_props(parse_math=False, fontsize=9, fontweight="bold" if is_bold else "normal")
        cell.PAD = 0.02
    return figure


def save_figures(figures: list[Figure], path: Path) -> None:
    """Write `figures` to `path`: the first as a PNG, or each as a page of a PDF."""
    with open_output_file(path) as file:
        if path.suffix == ".png":
            return figures[0].savefig(file, format="png", dpi=100, metadata={"Software": SOFTWARE})
        # Publishers reject Matplotlib's default Type 3 fonts.
        with rc_context({"pdf.fonttype": 42}), PdfPages(file, metadata={"Creator": SOFTWARE}) as pages:
            for figure in figures:
                pages.savefig(figure)
