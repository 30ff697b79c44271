"""`report` and `sweep`."""

import csv
import json

import numpy as np
import pytest
from denoising import format_row
from distractors import print_scores
from helpers import ROOT, read_final_scalars, read_scalar_curves, run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lit_wm.cli.app import App
from lit_wm.cli.main import main
from lit_wm.reporting.experiments import group_results
from lit_wm.reporting.plans import make_cells, plan_jobs
from lit_wm.reporting.plot import plot_compact_curves, plot_curves
from lit_wm.reporting.published import METHODS, get_setup, list_published_results, load_tables
from lit_wm.reporting.results import Result
from lit_wm.reporting.statistics import summarise_scores
from lit_wm.settings.files import flatten_settings


def test_summarise_scores_matches_manual_calculation():
    summary = summarise_scores(np.array([1.0, 2, 3, 10]))
    assert (summary.mean, summary.iqm, summary.std) == pytest.approx((4, 2.5, (50 / 3) ** 0.5))
    # Two seeds are resampled to means of 0, 5 and 10 with probabilities 0.25, 0.5 and 0.25.
    assert summarise_scores(np.array([0.0, 10])).mean_interval.tolist() == [0, 10]
    assert np.isnan(summarise_scores(np.array([3.0])).mean_interval).all()


@given(st.lists(st.floats(0, 1000), min_size=2, max_size=12), st.randoms())
def test_interval_contains_mean_and_ignores_seed_order(scores, random):
    summary = summarise_scores(np.array(scores))
    shuffled = summarise_scores(np.array(random.sample(scores, len(scores))))
    low, high = summary.mean_interval
    assert min(scores) - 1e-9 <= low <= summary.mean + 1e-9 and summary.mean - 1e-9 <= high <= max(scores) + 1e-9
    np.testing.assert_allclose(summary.iqm_interval, shuffled.iqm_interval)


def write_result(path, seed, returns, **changes):
    config = {
        "module": "AD3",
        "data.task": "cheetah_run",
        "data.distractors": ["shifted_agent"],
        "seed_everything": seed,
    }
    steps = [100 * (index + 1) for index in range(len(returns))]
    curves = {"eval/return": list(zip(steps, returns, strict=True)), "train/seconds": [(s, 0.6 * s) for s in steps]}
    Result(config | changes, [], curves).save_json(path)


def run_report(tmp_path, *flags):
    assert main(["report", *map(str, flags), "--out", str(tmp_path / "out.csv")]) == 0
    with (tmp_path / "out.csv").open() as file:
        return list(csv.DictReader(file))


def test_report_compares_seeds_at_common_step_with_published_score(tmp_path):
    write_result(tmp_path / "a.json", 0, [10, 20, 999]), write_result(tmp_path / "b.json", 1, [30, 60], env_steps=5)
    write_result(tmp_path / "c.json", 0, [0, 50, 70], **{"module": "Dreamer", "data.distractors": []})
    clean, row = run_report(tmp_path, tmp_path, tmp_path / "a.json")
    expected = {"seeds": "2", "steps": "200", "minutes": "2", "mean": "40", "share_of_clean": "0.8"}
    assert {key: row[key] for key in expected} == expected
    assert (row["published (other assets)"], clean["mean"], clean["std"]) == ("AD3: 653 ± 130", "70", "")
    assert np.asarray(Image.open(tmp_path / "out.png").convert("L")).std() > 10
    by_steps, by_minutes = run_report(
        tmp_path, tmp_path / "a.json", tmp_path / "b.json", "--steps", "3e2", "--minutes", 1.5
    )
    assert (by_steps["mean"], by_steps["note"]) == ("", "not measured there")
    assert (by_minutes["steps"], by_minutes["mean"]) == ("150", "30")


def test_report_separates_different_settings_and_escapes_names(tmp_path, capsys):
    write_result(tmp_path / "a.json", 0, [1], **{"model.kl_weight": 1, "data.task": "=a|<b>$x^$"})
    write_result(tmp_path / "b.json", 0, [3], **{"model.kl_weight": 2, "data.task": "=a|<b>$x^$"})
    rows = run_report(tmp_path, tmp_path)
    assert [(row["method"], row["mean"]) for row in rows] == [("AD3+ (kl_weight 1)", "1"), ("AD3+ (kl_weight 2)", "3")]
    assert rows[0]["world"].startswith("'=a") and r"| =a\|\<b\>\$x^\$ + shifted_agent |" in capsys.readouterr().out


def test_compact_table_groups_only_equal_budgets(tmp_path, capsys):
    write_result(tmp_path / "a.json", 0, [10, 100]), write_result(tmp_path / "b.json", 1, [30, 140])
    write_result(tmp_path / "c.json", 0, [0.25], module="Dreamer")
    assert [row["mean"] for row in run_report(tmp_path, tmp_path, "--compact")] == ["120", "0.25"]
    assert capsys.readouterr().out.splitlines()[::2] == [
        "| world | after | AD3+ | Dreamer+ |",
        "| cheetah_run + shifted_agent | 200 steps | 120 ± 28 (2) |  |",
    ]
    run_report(tmp_path, tmp_path, "--compact", "--steps", 100, "--minutes", 1.5)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| cheetah_run + shifted_agent | 100 steps | **20 ± 14 (2)** | 0.25 (1) |",
        "| cheetah_run + shifted_agent | 1.5 minutes | 70 ± 21 (2) | not measured there (1) |",
    ]


@pytest.mark.parametrize("plot_experiments", [plot_curves, plot_compact_curves])
def test_method_has_same_colour_in_every_environment(plot_experiments):
    runs = [
        Result({"module": module, "data.task": task, "seed_everything": 0}, [], {"score": [(1, 0), (2, 1)]})
        for module, task in [("AD3", "a"), ("Dreamer", "a"), ("Dreamer", "b")]
    ]
    lines = {
        (line.get_label(), line.get_color())
        for panel in plot_experiments(group_results(runs, "score")).axes
        for line in panel.lines
    }
    assert lines == {("AD3+, n = 1", "C0"), ("Dreamer+, n = 1", "C1")}


@pytest.mark.parametrize("plot_experiments", [plot_curves, plot_compact_curves])
@pytest.mark.parametrize("method_count", [1, 25])
def test_legends_fit_figure_and_overlap_no_panel(plot_experiments, method_count):
    runs = [
        Result({"module": "AD3", "data.task": task, "seed_everything": 0, "a": a}, [], {"score": [(1, 0), (2, a)]})
        for task in "abcde"
        for a in range(method_count)
    ]
    figure = plot_experiments(group_results(runs, "score"))
    figure.draw_without_rendering()
    legends = [panel.get_legend().get_window_extent() for panel in figure.axes if panel.get_legend()]
    assert len(legends) == 5 and all(figure.bbox.contains(*legend.min) for legend in legends)
    assert not any(legend.overlaps(panel.bbox) for legend in legends for panel in figure.axes)
    assert min(panel.bbox.height for panel in figure.axes) > 2 * figure.dpi


def test_ablations_are_named_by_changed_setting(tmp_path):
    base_settings = {"model.kl_weight": 1, "model.mask_weight": 2}
    for index, change in enumerate([{}, {"model.kl_weight": 0}, {"model.mask_weight": 0}]):
        write_result(tmp_path / f"{index}.json", 0, [index], **base_settings | change)
    means_by_method = {row["method"]: row["mean"] for row in run_report(tmp_path, tmp_path)}
    assert means_by_method == {"AD3+": "0", "AD3+ (kl_weight 0)": "1", "AD3+ (mask_weight 0)": "2"}


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=8, unique=True))
def test_experiments_with_different_settings_have_distinct_names(values):
    common = {"module": "AD3", "data.task": "cheetah_run", "seed_everything": 0}
    runs = [
        Result(common | dict(zip("abc", run_values, strict=True)), [], {"score": [(1, 0)]}) for run_values in values
    ]
    assert len({experiment.name for experiment in group_results(runs, "score")}) == len(values)


def test_report_marks_cells_without_runs(tmp_path):
    write_result(tmp_path / "a.json", 0, [1])
    notes = [row["note"] for row in run_report(tmp_path, tmp_path, "--table", "ad3") if "mean" not in row["world"]]
    assert [notes.count(note) for note in ("", "not run", "quoted only")] == [1, 24, 16]


def test_saved_result_matches_its_run_and_records_provenance(finished_run, tmp_path):
    (row,) = run_report(tmp_path, finished_run, "--save", tmp_path / "results")
    assert float(row["mean"]) == pytest.approx(read_final_scalars(finished_run)["eval/return"])
    assert float(run_report(tmp_path, tmp_path / "results")[0]["mean"]) == pytest.approx(float(row["mean"]), rel=1e-4)
    saved = json.loads(next((tmp_path / "results").iterdir()).read_text())
    assert saved["config"]["model.cnn_depth"] == 4 and "cores" in saved["launches"][0]["hardware"]
    scores = {tag for tag in read_scalar_curves(finished_run) if tag.endswith(("_r2", "_ratio"))}
    assert "iag/shuffled_codes_error_ratio" in scores and scores <= set(saved["curves"])
    assert saved["launches"][0]["commit"] or not (ROOT / ".git").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("absent", "holds no run"),
        ("a.json --metric eval/retrun", "can be: eval/return"),
        ("a.json --out a.txt", ".md, .csv, .tex or .pdf"),
        ("truncated.json", "is corrupt"),
    ],
)
def test_report_explains_invalid_arguments(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    write_result(tmp_path / "a.json", 0, [1])
    (tmp_path / "truncated.json").write_text((tmp_path / "a.json").read_text()[:-9])
    assert main(["report", *flags.split()]) == 1 and message in capsys.readouterr().err


CONFLICTING_FLAGS = ["--config", "smoke", "--config", "paper"]
"""A cell's settings must override these flags."""


def test_plan_jobs_reproduces_setup_of_every_published_cell(tmp_path):
    cells = [cell for cell in list_published_results(list(load_tables())) if cell.setup.method in METHODS]
    jobs = plan_jobs(cells, [0], tmp_path, str(tmp_path), CONFLICTING_FLAGS)
    runs = {command[-1]: command[1:] for job in jobs for command in job if command[0] == "fit"}
    settings = {run_dir: App("fit", command).get_settings() for run_dir, command in runs.items()}
    planned_setups = {
        get_setup(flatten_settings(s | {"pretrained": settings.get(s["model"].get("pretrained"))}))
        for s in settings.values()
    }
    assert planned_setups >= {cell.setup for cell in cells} and len(cells) == 24 + 20 + 9 + 2 + 4 + 6 + 40 + 6 + 15 + 6


def test_cell_settings_override_user_flags(tmp_path):
    ((command,),) = plan_jobs(list_published_results(["ad3"])[:1], [0], tmp_path, None, ["--model.reward_weight", "7"])
    assert App("fit", command[1:]).get_settings()["model"]["reward_weight"] == 1


def test_transfer_sweep_tests_each_denoiser_with_other_agent(capsys):
    assert main(["sweep", "--table", "scma_transfer", "--methods", "SCMA+", "--seed_list", "7", "--list"]) == 0
    *fits, first, second = capsys.readouterr().out.splitlines()
    assert len(fits) == 4 and all(line.startswith("0: python -m lit_wm fit") for line in fits)
    assert first == (
        "0: python -m lit_wm test --data.task walker_walk --model.pretrained runs/sweep/walker_walk/pretrained_dreamer/"
        "seed7 --run_dir runs/sweep/walker_stand-video_hard/scma_plus/seed7"
    )
    assert "--data.task walker_stand" in second


def test_plan_jobs_passes_user_config_env_to_agent_and_videos_to_scma(tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "module: SCMA\ndata: {task: walker_run, image_size: 48, distractors: video_hard}"
    )
    ((agent, adaptation),) = plan_jobs(make_cells([str(tmp_path / "custom.yaml")], None), [0], tmp_path, "clips", [])
    data = App("fit", agent[1:]).get_settings()["data"]
    assert (data["task"], data["image_size"], data["distractors"]) == ("walker_run", 48, []) and "clips" in adaptation


def test_sweep_runs_custom_configs_and_methods_in_parallel(tmp_path):
    flags = ["--configs", ROOT / "tests" / "tiny.yaml", "--methods", "Dreamer+", "AD3+ without codes", "--seed_list", 5]
    run_cli("sweep", *flags, "--parallel", 2, "--out", tmp_path, "--env_steps", 100)
    assert [row["method"] for row in run_report(tmp_path, tmp_path)] == ["AD3+ without codes", "Dreamer+"]
    assert "Finished" in (tmp_path / "tiny" / "dreamer_plus" / "seed5.log").read_text()


def test_latex_and_pdf_reports_escape_names_and_preserve_user_pdf(tmp_path, capsys):
    write_result(tmp_path / "a.json", 0, [12], **{"data.task": r"[a_b] & \input{x} 5% $x^$"})
    for name in ("paper.tex", "paper.tex", "slide.pdf"):
        assert main(["report", str(tmp_path / "a.json"), "--out", str(tmp_path / name)]) == 0
    escaped_name = r"{[}a\_b{]} \& \textbackslash{}input\{x\} 5\% \$x\textasciicircum{}\$ + shifted\_agent"
    assert f"{escaped_name} & AD3+ & 1 & 100 & 1.0 & 12 & 12 \\\\\n" in (tmp_path / "paper.tex").read_text()
    assert b"/Count 1" in (tmp_path / "paper.pdf").read_bytes() and b"/Count 2" in (tmp_path / "slide.pdf").read_bytes()
    (tmp_path / "thesis.pdf").write_bytes(b"%PDF user file")
    for name in ("thesis.tex", "thesis.pdf"):
        assert main(["report", str(tmp_path / "a.json"), "--out", str(tmp_path / name)]) == 1
    assert "did not create" in capsys.readouterr().err and (tmp_path / "thesis.pdf").read_bytes() == b"%PDF user file"


@pytest.mark.slow
def test_sweep_runs_pretraining_then_adaptation_and_resumes(tmp_path):
    flags = ["--table", "scma_occlusion", "--configs", "scma_finger_spin_occlusion", "--methods", "SCMA+", "--seeds", 2]
    flags += ["--out", tmp_path, "--config", "smoke", "--data.image_size", 16, "--job", 1]
    assert "continues the sweep" in run_cli("sweep", *flags, "--trainer.max_steps", 1, ok=False).stderr
    assert len(list(tmp_path.glob("*/*/*/config.yaml"))) == 1  # SCMA does not start from an incomplete run.
    run_cli("sweep", *flags, "--env_steps", 80)
    process = run_cli("sweep", *flags, "--env_steps", 160)
    runs = sorted(path.parent for path in tmp_path.glob("*/*/*/config.yaml"))
    assert [run.name for run in runs] == ["seed1", "seed1"] and process.stderr.count("Continuing from 80 steps") == 2
    for run in runs:
        (_, first), (_, second) = read_scalar_curves(run)["train/seconds"]
        assert second > first
    assert [row["method"] for row in run_report(tmp_path, tmp_path)] == ["Dreamer+", "SCMA+"]


def test_documented_results_match_result_files(tmp_path, capsys):
    results, results_page = ROOT / "benchmarks" / "results", (ROOT / "docs" / "results.md").read_text()
    for name in ("default", "runs"):
        run_report(tmp_path, results / name)
        assert capsys.readouterr().out in results_page
    tasks = ("cheetah_run", "walker_walk", "finger_spin")
    clean = [path for task in tasks for path in results.glob(f"runs/{task}_dreamer*")]
    run_report(tmp_path, results / "distractors", *clean, "--steps", 200_000)
    assert capsys.readouterr().out in results_page
    run_report(tmp_path, results / "distractors", *clean, "--steps", 200_000, "--compact")
    assert capsys.readouterr().out in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("directory_name", ["ablations", "distractors"])
def test_documented_separation_scores_match_result_files(directory_name, capsys):
    print_scores([ROOT / "benchmarks" / "results" / directory_name])
    assert (table := capsys.readouterr().out) and table in (ROOT / "docs" / "results.md").read_text()


def test_documented_scma_results_match_result_files():
    results_page = (ROOT / "docs" / "results.md").read_text()
    files = list((ROOT / "benchmarks" / "results" / "scma").glob("*.json"))
    assert files and all(" | ".join(format_row(json.loads(file.read_text()))) in results_page for file in files)


def test_paper_ad3_on_extended_dreamer_has_distinct_method_name(tmp_path):
    ((command,),) = plan_jobs(
        make_cells(["ad3_cheetah_as"], ["AD3 on Dreamer+"]), [0], tmp_path, None, ["--config", "cpu"]
    )
    settings = flatten_settings(App("fit", command[1:]).get_settings())
    assert get_setup(settings).method == "AD3 on Dreamer+" and settings["model.vision"] == "patches"
    assert settings["model.iag.networks"] == "residual"
    assert not any(settings[f"model.{name}_weight"] for name in ("mask", "inverse_dynamics", "distractor_inverse"))


def test_scma_clean_agent_uses_preset_of_its_row(tmp_path):
    jobs = plan_jobs(make_cells(["scma_walker_walk_occlusion"], ["SCMA", "SCMA+"]), [0], tmp_path, None, [])
    agents = [flatten_settings(App("fit", pretraining[1:]).get_settings()) for pretraining, _ in jobs]
    assert [(get_setup(agent).method, agent["data.action_repeat"]) for agent in agents] == [
        ("Dreamer of SCMA", 2),
        ("Dreamer+", 4),
    ]


@pytest.mark.parametrize(("table", "paper_steps"), [("scma_video_hard", 400_000), ("scma_occlusion", 100_000)])
def test_sweep_gives_only_paper_scma_the_budget_of_its_table(tmp_path, table, paper_steps):
    cell = next(cell for cell in load_tables()[table] if cell.setup.method == "SCMA")
    cells = [cell, cell._replace(setup=cell.setup._replace(method="SCMA+"))]
    paper_command, default_command = (job[-1] for job in plan_jobs(cells, [0], tmp_path, None, []))
    assert paper_command[paper_command.index("--env_steps") + 1] == str(paper_steps)
    assert "--env_steps" not in default_command
