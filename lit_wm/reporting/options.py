"""The argparse options of `sweep` and `report`. It does not import PyTorch, so that `--help` is fast."""

from argparse import ArgumentParser
from pathlib import Path


def add_sweep_options(parser: ArgumentParser) -> None:
    from lit_wm.reporting.published import list_table_names

    add, tables = parser.add_argument, list_table_names()
    parser.epilog, parser.allow_abbrev = "Other flags are passed to every fit command.", False
    add("--table", nargs="+", choices=tables, metavar="TABLE", help=", ".join(tables))
    add("--out", type=Path, default="runs/sweep", help="The parent directory of the runs.")
    add("--seeds", type=int, default=4, help="The number of seeds, starting at 0.")
    add("--seed_list", type=int, nargs="+", metavar="SEED", help="Overrides --seeds.")
    add("--parallel", type=int, default=1, help="The number of concurrent jobs.")
    methods_help = "Such as AD3+, TIA, 'AD3+ without codes', or a class path such as my_file.MyMethod."
    add("--methods", nargs="+", metavar="METHOD", help=methods_help)
    add("--configs", nargs="+", help="Any configs, or with --table only those columns.")
    grid_help = "A setting and its values. Repeat it to run every combination."
    add("--grid", nargs="+", action="append", default=[], metavar=("SETTING", "VALUE"), help=grid_help)
    add("--data.videos", dest="videos", help="The clips for runs with a video distractor.")
    add("--job", type=int, help="Run only the job with this index, as in a SLURM array.")
    add("--list", action="store_true", help="Print the jobs and their commands, and run nothing.")


def add_report_options(parser: ArgumentParser) -> None:
    from lit_wm.reporting.published import list_table_names

    add, tables = parser.add_argument, list_table_names()
    parser.usage = "%(prog)s [paths ...] [options]"
    add("paths", nargs="*", type=Path, help="Run directories, result files, or their parent directories.")
    out_help = "NAME.md or NAME.csv, with the plot in NAME.png. NAME.tex, with NAME.pdf. Or NAME.pdf, with both."
    add("--out", type=Path, default="lit_wm_report.md", help=out_help)
    add("--steps", type=float, nargs="+", default=[], help="By default the last that all seeds reached.")
    add("--minutes", type=float, nargs="+", default=[], help="Compare after this much training.")
    add("--metric", default="eval/return", help="Any scalar in TensorBoard.")
    table_help = f"Compare with a paper's table: {', '.join(tables)}."
    add("--table", nargs="+", default=[], choices=tables, metavar="TABLE", help=table_help)
    add("--compact", action="store_true", help="A column for each method, and a panel for each environment.")
    add("--aggregate", action="store_true", help="Add the mean over tasks. --table implies it.")
    rename_help = "Show a method or a world under another name. It can be repeated."
    add("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help=rename_help)
    add("--best", choices=["max", "min", "none"], help="The score to set in bold. By default max for a return.")
    add("--save", type=Path, help="The output directory for a result file per run.")
