import shutil

import pytest
import torch
import yaml
from helpers import (
    TINY,
    assert_same_run,
    mark_slow,
    read_checkpoint,
    read_data_state,
    read_episodes,
    read_scalar_curves,
    run_cli,
    run_fit,
)

from lit_wm.cli.main import main

TWO_RANKS = ["--trainer.devices", 2]
SMALL_REPLAY = ["--data.replay_capacity", 130]


@pytest.mark.parametrize("flags", [SMALL_REPLAY, mark_slow(TWO_RANKS)], ids=["one rank", "two ranks"])
def test_moved_run_resumed_twice_is_bit_identical(tmp_path, flags):
    """The run stops once just after a round of IAG updates, and once between two rounds."""
    run_fit(tmp_path / "uninterrupted", "--env_steps", 500, *flags)
    run_fit(tmp_path / "first", "--env_steps", 200, *flags)
    moved_dir = shutil.move(tmp_path / "first", tmp_path / "déplacé ici")
    mtimes = {path: path.stat().st_mtime_ns for path in (moved_dir / "episodes").iterdir()}
    for steps in (300, 500):
        run_fit(moved_dir, "--env_steps", steps, *flags)
    assert_same_run(tmp_path / "uninterrupted", moved_dir)
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items())


@pytest.mark.slow
def test_run_dir_alone_resumes_with_other_rank_count_and_changed_settings(run_copy):
    changes = ["--env_steps", 450, "--model.actor_lr", 0]
    changes += ["--data.updates_per_step", 0.04, "--data.replay_storage", "disk"]
    before = read_checkpoint(run_copy)["state_dict"]
    log = run_cli("fit", "--run_dir", run_copy, *changes, *TWO_RANKS).stderr
    assert "Changed model.actor_lr from " in log and "(disk)" in log
    after = read_checkpoint(run_copy)["state_dict"]
    assert all(
        torch.equal(before[key], after[key]) == (".actor." in key) for key in before if key.startswith("behaviour")
    )
    assert read_scalar_curves(run_copy)["train/updates"] == [(100, 3), (200, 6), (300, 9), (400, 13), (450, 15)]
    assert yaml.safe_load((run_copy / "config.yaml").read_text())["model"]["actor_lr"] == 0


def test_mid_cycle_stop_discards_cycle_and_resume_purges_its_events(tmp_path):
    run_fit(uninterrupted_dir := tmp_path / "uninterrupted", "--data.overlap", "false")
    tmp_path /= "interrupted"
    run_fit(tmp_path, "--data.overlap", "false", "--trainer.max_steps", 7, "--trainer.max_time", "00:01:00:00")
    assert "Timer" not in read_checkpoint(tmp_path)["callbacks"]
    assert read_data_state(tmp_path)["steps"] == 200 and read_scalar_curves(tmp_path)["train/return"][-1][0] == 300
    run_fit(tmp_path)
    assert_same_run(uninterrupted_dir, tmp_path)
    assert len(list((tmp_path / "episodes" / "superseded").rglob("*.npz"))) == 2


def read_files(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        ("", 0, "Raise --env_steps"),
        ("--env_steps 400 --model.deter_size 8", 1, "cannot change model.deter_size from 12 to 8"),
        (
            "--env_steps 400 --data.task cheetah_run --seed_everything 1",
            1,
            "data.task from synthetic_reach to cheetah_run",
        ),
        ("--model.actor_lr 0.5", 1, "so it cannot change model.actor_lr"),
        ("--env_steps 400 --seed_everything 1", 1, "seed_everything from 0 to 1"),
        ("--env_steps 400 --module Dreamer", 1, "module from AD3 to Dreamer"),
    ],
)
def test_fit_never_overwrites_existing_run(run_copy, capfd, flags, exit_code, message):
    before = read_files(run_copy)
    assert main(["fit", *TINY, "--run_dir", str(run_copy), *flags.split()]) == exit_code
    assert message in capfd.readouterr().err and read_files(run_copy) == before


def test_best_checkpoint_has_highest_evaluation_return(finished_run):
    step, _ = max(read_scalar_curves(finished_run)["eval/return"], key=lambda point: point[1])
    best = read_checkpoint(finished_run, "best")
    assert (best["OnlineDataModule"]["steps"], best["lit_wm_format_version"]) == (step, 3)


@pytest.mark.parametrize("corruption", ["truncated", "flipped", "newer", "deleted"])
def test_invalid_checkpoint_is_reported_and_run_is_unchanged(run_copy, capfd, corruption):
    last_path = run_copy / "checkpoints" / "last.ckpt"
    saved = last_path.read_bytes()
    if corruption == "newer":
        torch.save(read_checkpoint(run_copy) | {"lit_wm_format_version": 4}, last_path)
    elif corruption == "deleted":
        last_path.unlink()
    else:
        middle = len(saved) // 2
        last_path.write_bytes(
            saved[:middle] + (b"" if corruption == "truncated" else b"\xff" * 999 + saved[middle + 999 :])
        )
    before = read_files(run_copy)
    assert main(["fit", "--run_dir", str(run_copy), "--env_steps", "400"]) == 1
    error = capfd.readouterr().err
    assert "last.ckpt" in error and ("Upgrade" if corruption == "newer" else "best.ckpt") in error
    assert read_files(run_copy) == before


def test_truncated_episode_is_reported_and_can_be_skipped(run_copy):
    episode_path = run_copy / "episodes" / "00000001-26.npz"
    episode_path.write_bytes(episode_path.read_bytes()[:300])
    error = run_fit(run_copy, "--env_steps", 400, ok=False).stderr
    assert episode_path.name in error and "Traceback" not in error and read_data_state(run_copy)["steps"] == 300
    run_fit(run_copy, "--env_steps", 400, "--data.skip_damaged_episodes", "true")
    episode_path.unlink()
    assert read_data_state(run_copy)["replay"][:, 0].tolist() == [0, 2, 3, 4, 5, 6, 7]
    assert len(read_episodes(run_copy)) == 7
