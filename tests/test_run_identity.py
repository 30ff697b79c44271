"""A sweep runs the experiment that was asked for, and a report pools and names runs by all that defines them."""

import csv
import shlex
from pathlib import Path

import pytest
from helpers import TINY, run_cli

from lit_wm import IAG, Dreamer, OnlineDataModule, load_settings, make_trainer
from lit_wm.callbacks import Evaluation
from lit_wm.cli.app import App
from lit_wm.reporting.experiments import group_results
from lit_wm.reporting.published import get_setup
from lit_wm.reporting.results import Result
from lit_wm.settings.files import flatten_settings

DREAMER = [*TINY, "--module", "Dreamer", "--env_steps", 100]


def list_methods(run_main, *paths):
    run_main("report", *paths, "--out", "table.csv")
    return [(row["method"], row["seeds"]) for row in csv.DictReader(Path("table.csv").read_text().splitlines())]


def list_sweep_settings(run_main, *flags):
    lines = [line for line in run_main("sweep", *flags, "--seeds", 1, "--list").splitlines() if " lit_wm fit " in line]
    return [App("fit", shlex.split(line)[5:]).get_settings() for line in lines]


def make_result(**settings):
    config = {"module": "AD3", "data.task": "cheetah_run", "seed_everything": 0}
    return Result(config | settings, [], {"eval/return": [(1, 1.0)]})


def test_report_separates_runs_by_their_initial_weights(run_main):
    run_main("fit", *DREAMER, "--run_dir", "base")
    run_main("fit", *DREAMER, "--init_from", "base", "--run_dir", "cli/0")
    run_main("fit", "--run_dir", "base", "--env_steps", 200)
    run_main("fit", *DREAMER, "--init_from", "base", "--seed_everything", 1, "--run_dir", "cli/1")
    assert sorted(name.partition(" after ")[2] for name, _ in list_methods(run_main, "cli")) == [
        "100 steps)",
        "200 steps)",
    ]
    settings = load_settings(TINY[1], module=Dreamer)
    for seed in range(3):
        data = OnlineDataModule(**settings["data"] | {"env_steps": 100, "seed": seed})
        model = (
            Dreamer(data.spec, **settings["model"])
            if seed
            else Dreamer.load_from_checkpoint("base/checkpoints/last.ckpt")
        )
        make_trainer(f"python/{seed}", callbacks=[Evaluation(episodes=1)], precision="32-true").fit(model, data)
    assert [seeds for _, seeds in list_methods(run_main, "python")] == ["2", "1"]


def test_report_separates_runs_by_the_code_of_a_users_class_and_not_by_its_comments(run_main, tmp_path):
    for seed, body in enumerate(["scale = 1", "scale = 1  # A comment.", "scale = -1"]):
        Path("method.py").write_text(f"from lit_wm import Dreamer\nclass Method(Dreamer):\n    {body}\n")
        flags = ["--module", "method.Method", "--seed_everything", seed, "--run_dir", f"runs/{seed}"]
        run_cli("fit", *DREAMER, *flags, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"})
    methods = list_methods(run_main, "runs")
    assert sorted(seeds for _, seeds in methods) == ["1", "2"] and all("source.method" in name for name, _ in methods)


def test_rows_name_every_setting_in_which_they_differ():
    results = [make_result(**{"model.model_lr": lr, "model.mask_weight": w}) for lr, w in [(0.01, 1), (0.0001, 2)]]
    expected = ["AD3+ (mask_weight 1, model_lr 0.01)", "AD3+ (mask_weight 2, model_lr 0.0001)"]
    assert [experiment.name for experiment in group_results(results, "eval/return")] == expected
    results = [make_result(module=name, **{"data.image_size": size}) for name, size in [("AD3", 64), ("TIA", 32)]]
    assert [e.note for e in group_results(results, "eval/return")] == ["data.image_size 64", "data.image_size 32"]


def test_sweep_trains_the_module_of_an_overlay(run_main):
    Path("overlay.yaml").write_text("module: spy_callbacks.Constant")
    (settings,) = list_sweep_settings(run_main, "--configs", "ad3_cheetah_as", "--config", "overlay.yaml")
    assert settings["module"] == "spy_callbacks.Constant"
    assert "would override" in run_main("sweep", "--table", "ad3", "--config", "overlay.yaml", ok=False)
    assert "the limit is 10,000" in run_main("sweep", "--table", "ad3", "--seeds", 10**9, ok=False)


def test_sweep_gives_the_clean_agent_the_same_environment_without_distractors(run_main):
    env_kwargs = {"tag": "café", "nested": {"quote": '"'}}
    Path("cell.yaml").write_text(f"module: SCMA\ndata: {{task: a.B, fast_render: false, env_kwargs: {env_kwargs}}}")
    clean, adapted = list_sweep_settings(run_main, "--configs", "cell.yaml", "--data.distractors", "occlusion")
    assert (clean["data"]["distractors"], adapted["data"]["distractors"]) == ([], ["occlusion"])
    assert (
        clean["data"]["env_kwargs"] == adapted["data"]["env_kwargs"] == env_kwargs and not clean["data"]["fast_render"]
    )


def test_scma_has_the_papers_name_only_with_the_papers_agent(run_main):
    flags = ["--table", "scma_occlusion", "--configs", "scma_walker_walk_occlusion", "--methods", "SCMA"]
    agent, adapted = map(flatten_settings, list_sweep_settings(run_main, *flags))
    expected = {"data.batch_size": 55, "model.mlp_width": 200, "model.model_lr": 1e-3, "model.deter_size": 200}
    assert expected.items() <= agent.items() and not (agent["data.fast_render"] or adapted["data.fast_render"])
    assert get_setup(adapted | {f"pretrained.{key}": value for key, value in agent.items()}).method == "SCMA"
    assert get_setup(adapted | {"pretrained.model.vision": "patches"}).method == "SCMA on Dreamer+"


@pytest.mark.parametrize(("config", "episodes"), [("ad3_cheetah_as", 10), ("scma_robosuite_door_eval_easy", 100)])
def test_paper_preset_evaluates_on_the_papers_number_of_episodes(config, episodes):
    assert Evaluation(**load_settings(config, "paper")["evaluation"]).episodes == episodes


def test_paper_preset_gives_the_iag_its_own_batch():
    data = load_settings("ad3_cheetah_nbv", "paper", module=IAG)["data"]
    assert (data["batch_size"], data["sequence_length"]) == (64, 6)


def test_load_settings_parses_quoted_numbers_as_the_command_line_does(tmp_path):
    text = 'env_steps: "1e3"\ndata: {overlap: "false", camera: "0", env_kwargs: {id: "1"}}\n'
    text += 'model: {model_lr: "1e-3", iag: {size: "4"}}'
    (tmp_path / "a.yaml").write_text(text)
    settings = load_settings(tmp_path / "a.yaml")
    assert settings["model"] == {"model_lr": 0.001, "iag": {"size": 4}}
    assert settings["data"] == {"env_steps": 1000, "overlap": False, "camera": "0", "env_kwargs": {"id": "1"}}
