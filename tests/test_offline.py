"""Training from recordings, through the command line."""

import json
import shutil
import sys

import dataset_writers
import numpy as np
import pytest
import torch
import yaml
from helpers import (
    TINY,
    assert_same_run,
    make_batch,
    read_checkpoint,
    read_episodes,
    read_events,
    read_final_scalars,
    read_scalar_curves,
    run_cli,
    run_fit,
    set_output,
)

from lit_wm.cli.main import main
from lit_wm.envs import EnvSpec
from lit_wm.modules import InverseDynamics

LENGTHS = [9, 12, 8, 11]


@pytest.fixture
def aloha_dir(tmp_path):
    dataset_writers.write_aloha(tmp_path / "robot", LENGTHS, compress=True)
    return tmp_path / "robot"


@pytest.mark.slow
def test_ad3_trains_from_disk_on_two_ranks_and_resumes_exactly_after_dataset_move(tmp_path, capfd):
    dataset_writers.write_lerobot_v3(tmp_path / "dataset", LENGTHS)
    flags = ["--data.replay_storage", "disk", "--trainer.devices", 2]
    run_fit(tmp_path / "uninterrupted", "--data.episodes", tmp_path / "dataset", *flags)
    run_fit(tmp_path / "resumed", "--data.episodes", tmp_path / "dataset", *flags, "--env_steps", 100)
    shutil.move(tmp_path / "dataset", tmp_path / "moved")
    resume_flags = ["--run_dir", tmp_path / "resumed", "--data.episodes", tmp_path / "moved", "--env_steps", 300]
    run_cli("fit", *resume_flags, *flags, "--trainer.precision", 32)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    curves = read_scalar_curves(tmp_path / "uninterrupted")
    assert curves["train/updates"] == [(100, 3), (200, 6), (300, 9)] and len(curves["val/actor_loss"]) == 3
    assert read_events(tmp_path / "uninterrupted").Images("reconstruction/still")
    saved_data = yaml.safe_load((tmp_path / "uninterrupted" / "config.yaml").read_text())["data"]
    saved_env = read_checkpoint(tmp_path / "uninterrupted")["env"]
    assert saved_data["action_range"] == saved_env["action_range"] == [[0, 5], [10, 35]]
    dataset_writers.write_lerobot_v3(tmp_path / "moved", LENGTHS[:3])
    assert main(["fit", "--run_dir", str(tmp_path / "resumed"), "--env_steps", "400"]) == 1
    assert "data differs from the checkpoint" in capfd.readouterr().err


def test_recordings_without_rewards_train_world_model_and_block_policy_use(aloha_dir, tmp_path, capfd):
    run_fit(tmp_path / "run", "--module", "Dreamer", "--data.episodes", aloha_dir)
    names = ("model", "image", "kl_task", "inverse_dynamics")
    expected = {f"{split}/{name}_loss" for split in ("train", "val") for name in names}
    assert {tag for tag in read_final_scalars(tmp_path / "run") if tag.endswith("_loss")} == expected
    assert main(["export", "--run_dir", str(tmp_path / "run"), "--out", str(tmp_path / "policy.pt2")]) == 1
    assert "never trained" in capfd.readouterr().err
    simulator_flags = ["--data.episodes", "null", "--data.task", "synthetic_reach"]
    assert main(["test", "--run_dir", str(tmp_path / "run"), *simulator_flags]) == 1
    assert "have other bounds" in capfd.readouterr().err


def test_prefill_rejects_mismatched_action_repeat(finished_run, tmp_path, capfd):
    flags = ["--data.prefill_episodes", str(finished_run), "--data.action_repeat", "1", "--run_dir", str(tmp_path)]
    assert main(["fit", *TINY, *flags]) == 1 and "action repeat of 2" in capfd.readouterr().err


def test_offline_agent_can_be_tested_in_simulator(finished_run, tmp_path):
    run_fit(tmp_path, "--module", "Dreamer", "--data.episodes", finished_run)
    run_cli("test", "--run_dir", tmp_path, "--data.episodes", "null", "--data.task", "synthetic_reach")
    assert len(json.loads((tmp_path / "test.json").read_text())["returns"]) == 3


def test_prefill_episodes_do_not_count_towards_env_steps(tmp_path):
    dataset_writers.write_dreamer(tmp_path / "demos", LENGTHS)
    flags = ["--data.prefill_episodes", tmp_path / "demos", "--data.action_range", "[[0, 5], [10, 35]]"]
    run_fit(tmp_path / "run", *flags, "--env_steps", 100)
    shutil.rmtree(tmp_path / "demos")
    run_fit(tmp_path / "run", *flags, "--env_steps", 200)
    assert read_scalar_curves(tmp_path / "run")["train/replay_frames"] == [(100, 40 + 52), (200, 40 + 104)]
    first_episode = next(iter(read_episodes(tmp_path / "run").values()))
    np.testing.assert_allclose(first_episode["action"][:3], [[0, 0], [-1, -1], [-0.8, -1]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.prefill_episodes robot", "have no rewards"),
        ("--data.prefill_episodes robot --data.action_key qpos", "the task takes 2 values"),
        ("--data.prefill_episodes demos", "Pass --data.action_range"),
        ("--data.prefill_episodes demos --data.action_range [[0,0],[1,1]]", "have actions outside"),
        ("--data.episodes robot --module TIA", "have none"),
        ("--data.episodes robot --data.action_range [[0],[1]]", "lower bounds"),
        ("--data.episodes robot --data.validation_share 1", "no episode to train on"),
        ("--data.episodes robot --data.sequence_length 13", "has 12 frames"),
        ("--data.episodes .", "both .npz and .hdf5"),
    ],
)
def test_incompatible_recordings_are_rejected(aloha_dir, tmp_path, monkeypatch, capfd, flags, message):
    monkeypatch.chdir(tmp_path)
    dataset_writers.write_dreamer(tmp_path / "demos", LENGTHS)
    assert main(["fit", *TINY, *flags.split()]) == 1
    assert message in capfd.readouterr().err and not (tmp_path / "runs").exists()


def test_action_error_and_baseline_match_hand_computed_values_in_env_units():
    module, batch = InverseDynamics(EnvSpec(16, 2, action_range=[[0, 0], [2, 20]]), 4, 16), make_batch(length=2, size=3)
    set_output(module.reader.mlp, [0.0, 0.0])
    batch["action"][1], batch["is_first"][1, 2] = torch.tensor([[1.0, 0.5], [0.0, 0.1], [9.0, 9.0]]), True
    metrics = module.losses(batch).metrics
    assert metrics["action_error"].item() == pytest.approx((1 + 25 + 0 + 1) / 4)
    assert metrics["action_error_of_mean"].item() == pytest.approx((0.25 + 4) / 2)


@pytest.mark.slow
def test_robot_benchmark_runs_end_to_end(aloha_dir, tmp_path):
    flags = ["--json", tmp_path / "out.json", "--settings", "blue_light", "--seeds", 1, "--smoke"]
    run_cli(aloha_dir, *flags, launcher=[sys.executable, "benchmarks/robot.py"])
    clean, blue = json.loads((tmp_path / "out.json").read_text())["runs"]
    # The training actions are (0 to 7, 5), (0 to 10, 15) and (0 to 9, 35), and the held-out ones (0 to 6, 25).
    assert clean["mean"] == blue["mean"] == pytest.approx(22, abs=12)
    assert len({clean["raw"], blue["raw"], blue["warm_start"], blue["adapted"]}) == 4
    assert blue["unadapted"] == blue["raw"] and blue["denoised"] == blue[blue["chosen"]] and clean["chosen"] is None
