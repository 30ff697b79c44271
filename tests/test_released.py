"""Backward compatibility with stored files. `released/` has runs of 0.1.0, and `released/0.2.0` those of 0.2.0."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, make_batch, read_checkpoint, read_scalar_curves, run_cli, run_fit

from lit_wm import Dreamer, OnlineDataModule, load_settings, make_trainer
from lit_wm.callbacks import Evaluation
from lit_wm.reporting.results import find_results
from lit_wm.runs import load_module
from lit_wm.settings.files import read_config

RELEASED = ROOT / "tests" / "released"
parametrize_release = pytest.mark.parametrize("release", [RELEASED, RELEASED / "0.2.0"], ids=["0.1.0", "0.2.0"])


@parametrize_release
@pytest.mark.parametrize("name", ["ad3", "dreamer"])
def test_released_run_resumes_with_saved_settings_and_can_be_tested(tmp_path, release, name):
    run_dir = shutil.copytree(release / name, tmp_path / name)
    saved_config = read_config(run_dir / "config.yaml")
    log = run_cli("fit", "--run_dir", run_dir, "--env_steps", 400, "--trainer.precision", "32-true").stderr
    assert log.count("Changed") == 1 and "Changed env_steps from 200 to 400" in log
    assert read_scalar_curves(run_dir)["train/updates"] == [(300, 9), (400, 12)]
    assert read_config(run_dir / "config.yaml")["model"] == saved_config["model"]
    assert read_checkpoint(run_dir)["optimizer_states"][0]["state"][0]["step"] == 12
    run_cli("test", "--run_dir", run_dir)
    assert json.loads((run_dir / "test.json").read_text())["trained_steps"] == 400


@parametrize_release
@pytest.mark.parametrize("name", ["ad3", "dreamer"])
def test_released_module_reproduces_stored_losses(release, name):
    module, batch = load_module(release / name), make_batch()
    if getattr(module, "reach", None):  # Version 0.2.0 took its losses after updating this map with the batch.
        module.reach.update_covariance(batch["image"], batch["action"], batch["is_first"])
    torch.manual_seed(0)
    stored, losses = json.loads((release / "losses.json").read_text())[name], module.evaluate_losses(make_batch())
    assert {key: losses[key] for key in stored} == pytest.approx(stored, rel=1e-4)


def test_released_run_with_removed_heads_resumes_with_optimizer_state(tmp_path):
    """The loss weight is 0 for the IAG's projection and an inverse head in `recorded`, and `scma`'s noisy model."""
    for name, flags in [("recorded", ["--data.episodes", RELEASED / "scma" / "pretrained" / "episodes"]), ("scma", [])]:
        run_dir = shutil.copytree(RELEASED / name, tmp_path / name)
        run_cli("test", "--run_dir", run_dir, *flags)
        run_cli("fit", "--run_dir", run_dir, "--env_steps", 300, "--trainer.precision", "32-true", *flags)
        old, new = read_checkpoint(RELEASED / name), read_checkpoint(run_dir)
        assert set(new["state_dict"]) < set(old["state_dict"]) and new["trained_steps"] == 300
        assert {int(moments["step"]) for moments in new["optimizer_states"][0]["state"].values()} == {9}


@parametrize_release
def test_released_export_matches_denoiser_of_its_run(release):
    images = make_batch()["image"][0]
    exported = torch.export.load(release / "denoiser.pt2").module()(images)
    module = load_module(release / "scma")
    expected = module.denoisers.get_policy_runner("adapted").denoise(images)
    assert (exported.int() - expected).abs().max() <= 1


@parametrize_release
def test_released_result_file_matches_settings_of_its_run(release):
    ((_, saved),), ((_, run_result),) = find_results(release / "result.json"), find_results(release / "ad3")
    assert saved.config.items() <= run_result.config.items() and saved.config["data.env_version"] == 1
    assert saved.config["data.cycle_steps"] == (None if release == RELEASED else 100)
    assert [key for key in run_result.config if key not in saved.config and not key.startswith("trainer.")] == []


def test_resumed_run_collects_same_episode_as_its_release(tmp_path):
    run_dir = shutil.copytree(RELEASED / "0.2.0" / "ad3", tmp_path / "run")
    run_cli("fit", "--run_dir", run_dir, "--env_steps", 300, "--trainer.precision", "32-true")
    expected_path = RELEASED / "0.2.0" / "next_ad3_episode.npz"
    collected, expected = np.load(run_dir / "episodes" / "00000004-26.npz"), np.load(expected_path)
    np.testing.assert_array_equal(collected["twin_action"], expected["twin_action"])
    np.testing.assert_allclose(collected["action"], expected["action"], atol=1e-3)


def test_script_resumes_released_run_with_keywords_from_its_config(tmp_path):
    run_dir = shutil.copytree(RELEASED / "0.2.0" / "dreamer", tmp_path / "run")
    settings = load_settings(run_dir / "config.yaml")
    data = OnlineDataModule(**settings["data"] | {"env_steps": 300})
    trainer = make_trainer(run_dir, callbacks=[Evaluation(**settings["evaluation"])], precision="32-true")
    trainer.fit(Dreamer(data.spec, **settings["model"]), data)
    assert read_checkpoint(run_dir)["trained_steps"] == 300


def test_scma_run_of_0_2_0_resumes_and_new_run_inherits_env_version(tmp_path):
    run_dir = shutil.copytree(RELEASED / "0.2.0" / "scma", tmp_path / "old")
    run_cli("fit", "--run_dir", run_dir, "--env_steps", 300, "--trainer.precision", "32-true")
    assert read_checkpoint(run_dir)["trained_steps"] == 300
    run_fit(
        tmp_path / "new", "--module", "SCMA", "--model.pretrained", RELEASED / "0.2.0" / "dreamer", "--env_steps", 100
    )
    assert read_config(tmp_path / "new" / "config.yaml")["data"]["env_version"] == 1
