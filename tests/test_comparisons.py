"""A report compares methods: names, the best score, aggregates over tasks, and the papers' tables."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

from lit_wm.reporting.experiments import group_results
from lit_wm.reporting.formats import BoldText, to_latex, to_markdown
from lit_wm.reporting.plot import plot_compact_curves
from lit_wm.reporting.published import list_table_names
from lit_wm.reporting.results import Result
from lit_wm.reporting.statistics import summarise_tasks

PUBLISHED = "published (other assets)"


def write_results(module, task, scores, distractors=("shifted_agent",), steps=100, **settings):
    """Write a result file to `results` for each of `scores`, as consecutive seeds."""
    for seed, score in enumerate(scores):
        config = {"module": module, "data.task": task, "data.distractors": list(distractors), "seed_everything": seed}
        path = Path("results", f"{len(list(Path().glob('results/*')))}.json")
        Result(config | settings, [], {"eval/return": [(steps, score)], "val/loss": [(steps, score)]}).save_json(path)


def run_report(run_main, *flags):
    """Return the printed Markdown, and the CSV rows by world and method."""
    output = run_main("report", "results", *flags, "--out", "table.csv")
    rows = csv.DictReader(Path("table.csv").read_text(encoding="utf-8").splitlines())
    return output, {(row["world"], row["method"]): row for row in rows}


def list_bold_cells(markdown):
    return re.findall(r"\*\*(.*?)\*\*", markdown)


def test_stratified_bootstrap_resamples_seeds_and_not_tasks():
    constant = summarise_tasks([np.array([0.0, 0]), np.array([100.0, 100])])
    assert constant.mean == 50 and constant.mean_interval.tolist() == [50, 50]
    # Both tasks resample their lowest seed twice with probability 1/16, which exceeds 2.5%.
    summary = summarise_tasks([np.array([0.0, 10]), np.array([100.0, 130])])
    assert (summary.mean, summary.iqm, *summary.mean_interval) == (60, 55, 50, 70)


def test_tasks_have_equal_weight_and_one_seed_gives_no_interval():
    summary = summarise_tasks([np.array([0.0, 10, 20]), np.array([100.0])])
    assert summary.mean == 55 and np.isnan([summary.iqm, *summary.mean_interval]).all()


def test_best_score_is_bold_only_among_equal_worlds_and_budgets(run_main):
    write_results("AD3", "a", [10]), write_results("TIA", "a", [20]), write_results("Dreamer", "a", [99], steps=200)
    write_results("AD3", "b", [30])
    assert list_bold_cells(run_report(run_main)[0]) == ["20"] and "*" not in Path("table.csv").read_text()
    for flags, expected in [("--best none", []), ("--metric val/loss", []), ("--metric val/loss --best min", ["10"])]:
        assert list_bold_cells(run_report(run_main, *flags.split())[0]) == expected
    run_main("report", "results", "--compact", "--out", "table.tex")
    assert re.findall(r"\\textbf{(.*?)}", Path("table.tex").read_text()) == ["20 (1)"]


def test_aggregates_compete_only_over_the_same_tasks(run_main):
    for task, scores in {"a": [0, 10], "b": [100, 130], "c": [60, 60]}.items():
        write_results("AD3", task, scores), write_results("Dreamer", task, [1, 1])
    write_results("TIA", "a", [900]), write_results("TIA", "b", [800]), write_results("AD3", "a", [7], distractors=())
    output, rows = run_report(run_main, "--aggregate", "--compact")
    assert {key: row["mean"] for key, row in rows.items() if "mean" in key[0]} == {
        ("shifted_agent, mean over 3", "AD3+"): "60",
        ("shifted_agent, mean over 3", "Dreamer+"): "1",
        ("shifted_agent, mean over 2 of 3", "TIA+"): "850",
    }
    assert "mean over 3 | 100 steps | **60, 53 to 67 (2)** | 1, 1 to 1 (2) |  |" in output
    assert "mean over 2 of 3 | 100 steps |  |  | 850 (1) |" in output


def test_rename_replaces_methods_rows_and_worlds(run_main):
    for weight in (1, 2):
        write_results("mine.Method", "a", [weight], distractors=(), **{"model.weight": weight})
    flags = ["--rename", "mine.Method", "Ours", "--rename", "mine.Method (weight 2)", "=Best", "--rename", "a", "A"]
    assert set(run_report(run_main, *flags)[1]) == {("A", "Ours (weight 1)"), ("A", "'=Best")}
    for names, message in [
        (("mine.Methd", "x"), "Did you mean 'mine.Method'"),
        (("a", "two\nlines"), "one line of printable text"),
        (("mine.Method (weight 1)", "mine.Method (weight 2)"), "the same name"),
    ]:
        assert message in run_main("report", "results", "--rename", *names, ok=False)


@pytest.mark.parametrize(
    ("name", "escaped"),
    [("__main__.A_b", r"\_\_main\_\_.A_b"), ("*a*\n`b`", r"\*a\* \`b\`"), ("<b>|[x]\\", r"\<b\>\|\[x\]\\")],
)
def test_markdown_escapes_headers_bold_cells_and_notes(name, escaped):
    lines = to_markdown([[name], [BoldText(name)]], [name]).splitlines()
    assert (lines[0], lines[2], lines[-1]) == (f"| {escaped} |", f"| **{escaped}** |", f"- {escaped}")


def test_latex_escapes_bold_cells_and_keeps_notes_in_comments():
    latex = to_latex([["a"], [BoldText("β--5%")]], ["one\ntwo"])
    assert r"\textbf{$\beta$-{}-5\%} \\" in latex and latex.endswith("\n% one two\n")


def test_legend_shows_a_name_with_a_leading_underscore():
    result = Result({"module": "__main__.Method", "data.task": "a", "seed_everything": 0}, [], {"score": [(1, 0)]})
    (panel,) = plot_compact_curves(group_results([result], "score")).axes
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["__main__.Method, n = 1"]


def test_ad3_table_has_published_means_and_names_protocol_differences(run_main):
    for task in ("cheetah_run", "walker_run", "finger_spin", "hopper_hop"):
        settings = {"data.action_repeat": 2 if task == "finger_spin" else 4, "evaluation.episodes": 10}
        write_results("AD3", task, [500], steps=10**6, **settings)
        write_results("AD3", task, [300], ["natural_video"], steps=200_000, **settings)
    output, rows = run_report(run_main, "--table", "ad3")
    assert rows["cheetah_run + shifted_agent", "AD3+"][PUBLISHED] == "AD3: 653 ± 130"
    assert [rows["ad3, mean over 8", "AD3+"][key] for key in ("mean", PUBLISHED)] == ["400", "AD3: 402"]
    assert rows["ad3, mean over 8", "DBC"][PUBLISHED] == "32.5"
    finger = rows["finger_spin + shifted_agent", "AD3+"]["protocol"].split("; ")
    assert [text.split(":")[0] for text in finger] == ["Seeds", "Method", "Twin"]
    assert "- Seeds: 1 (paper: 4).\n" in output and "- Action repeat: 4 (paper: 2), for cheetah_run + natural" in output
    assert "- Budget in simulator steps: 200,000 (paper: 1,000,000), for" in output and "Kinetics" in output
    compact = run_report(run_main, "--table", "ad3", "--compact")[0]
    assert "| world | after | AD3+ | AD3 (paper) | Dreamer (paper) | TIA (paper) |" in compact
    assert "| 400 (1) | 402 | 244.6 | 254.9 |" in compact


def test_scma_table_has_share_of_clean_and_a_mean_for_each_distractor(run_main):
    agent = {"pretrained.module": "Dreamer", "pretrained.steps": 100}
    for task, clean_score in [("walker_walk", 800), ("finger_spin", 400)]:
        write_results("Dreamer", task, [clean_score], distractors=())
        write_results("SCMA", task, [400], ["occlusion"], **agent)
        write_results("mine.Adapter", task, [200], ["occlusion"], **agent)
    output, rows = run_report(run_main, "--table", "scma")
    aggregate = rows["scma_occlusion, mean over 2 of 5", "SCMA+"]
    assert [aggregate[key] for key in ("mean", "share_of_clean", PUBLISHED)] == ["400", "0.75", "SCMA: 911"]
    assert rows["walker_walk + occlusion", "mine.Adapter"]["share_of_clean"] == "0.25"
    names = ("video_hard", "moving_view", "color_hard", "occlusion")
    published_means = [rows[f"scma_{name}, mean over 5", "SCMA"][PUBLISHED] for name in names]
    assert published_means == ["841", "860.8", "905.8", "895.2"]  # The paper's Table 3.
    assert "- Simulator steps of the clean agent: 100 (paper: 1,000,000).\n" in output


def test_report_accepts_every_table_with_no_runs(run_main):
    assert "| ad3, mean over 8 | AD3 | 402 | not run |" in run_main("report", "--table", *list_table_names())


def test_state_runs_are_a_separate_world_with_no_published_score(run_main):
    write_results("Dreamer", "walker_walk", [10], distractors=(), steps=180_000, **{"data.observation_key": "image"})
    output, rows = run_report(run_main, ROOT / "benchmarks" / "results" / "state")
    assert {key: row[PUBLISHED] for key, row in rows.items()} == {
        ("walker_walk", "Dreamer+"): "Dreamer: 137 at 100,000 steps",
        ("walker_walk (state)", "Dreamer+"): "",
    }
    assert list_bold_cells(output) == []
