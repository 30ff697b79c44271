"""End-to-end tests of the command line, on real simulators."""

import contextlib
import io
import json
import os
import pty
import shutil
import subprocess
import termios

import av
import numpy as np
import pytest
import torch
import yaml
from fake_envs import to_action_code
from helpers import (
    ENVIRONMENT,
    LIT_WM,
    ROOT,
    TINY,
    read_checkpoint,
    read_episodes,
    read_events,
    read_final_scalars,
    read_scalar_curves,
    run_cli,
    run_fit,
    write_clip,
)
from PIL import Image

from lit_wm.envs import EnvConfig
from lit_wm.envs.policies import make_random_policy
from lit_wm.envs.pool import SimulatorPool
from lit_wm.evaluation.video import render_large_frames


@pytest.mark.parametrize(
    ("config", "distractors"),
    [
        ("ad3_cheetah_as", ["shifted_agent"]),
        ("ad3_walker_nbv", ["natural_video"]),
        ("ad3_finger_nbv", ["procedural_clutter"]),
        ("dreamer_walker_walk", []),
    ],
)
def test_smoke_preset_logs_curves_images_and_episodes(tmp_path, config, distractors):
    run_dir, flags, row_count = tmp_path / "run", [], 21 if "finger" in config else 11
    if distractors == ["natural_video"]:
        write_clip(tmp_path / "clip.mp4", range(0, 250, 10))
        flags = ["--data.videos", tmp_path / "clip.mp4"]
    configs = ["--config", f"configs/{config}.yaml", "--config", "configs/presets/smoke.yaml"]
    process = run_cli("fit", *configs, "--run_dir", run_dir, *flags)

    assert "warn" not in process.stderr.lower() and len(process.stderr.splitlines()) < 24
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["data"]["distractors"] == distractors
    assert ("not the natural video benchmark" in process.stderr) == (distractors == ["procedural_clutter"])
    curves = read_scalar_curves(run_dir)
    assert all(np.isfinite(curve).all() for curve in curves.values())
    for tag in ("train/return", "eval/return", "train/image_loss", "train/actor_loss"):
        assert [step for step, _ in curves[tag]] == [80, 160]
    assert curves["train/skipped_updates"] == [(80, 0), (160, 0)]
    for phase in ("prefill", "collecting", "updating", "evaluating", "steps/s", "left"):
        assert phase in process.stderr
    if distractors:
        assert curves["iag/relabelled_episodes"] == [(80, 2), (160, 2)]
        assert {"iag/change_loss", "iag/independence_loss", "separation/task_draws_distractor"} < set(curves)
        assert ("separation/task_to_twin_r2" in curves) == (distractors == ["shifted_agent"])
        assert "training the IAG" in process.stderr and "relabelling" in process.stderr

    events = read_events(run_dir)
    filmstrip, animation = (
        Image.open(io.BytesIO(events.Images(f"reconstruction/{image_type}")[-1].encoded_image_string))
        for image_type in ("still", "video")
    )
    description = events.SummaryMetadata("reconstruction/still").summary_description
    assert description.count("\n- ") == (7 if distractors else 3) and ("- clean:" in description) == bool(distractors)
    assert animation.format == "GIF" and animation.n_frames == row_count
    assert np.asarray(filmstrip)[40:80, -64:].std() > 10

    episodes = read_episodes(run_dir)
    expected_keys = {"image", "action", "reward", "discount", "sim_steps", "qpos", "format_version"}
    assert len(episodes) == 4
    for episode in episodes.values():
        assert ("twin_action" in episode) == (distractors == ["shifted_agent"])
        assert set(episode) - {"twin_action"} == expected_keys
        assert episode["image"].shape == (row_count, 64, 64, 3) and episode["image"].dtype == np.uint8
        assert not episode["action"][0].any() and episode["reward"][0] == 0 and episode["discount"].all()


@pytest.mark.parametrize("env_name", ["Counting", "Ending"])
@pytest.mark.parametrize("overlap", ["false", "true"])
def test_batches_stay_aligned_with_simulator_steps(tmp_path, env_name, overlap):
    run_fit(
        tmp_path,
        *("--module", "spy_callbacks.Labelled", "--data.distractors", "[]"),
        *("--data.task", f"gym:fake_envs:{env_name}-v0"),
        *("--env_steps", 160, "--data.prefill_steps", 40, "--data.cycle_steps", 40),
        *("--data.updates_per_step", 0.2, "--data.batch_size", 16),
        *("--relabelling.every", 120, "--trainer.callbacks+=spy_callbacks.SaveBatches"),
        *("--relabelling.updates", 2, "--relabelling.batch_size", 5, "--relabelling.sequence_length", 3),
        *("--data.overlap", overlap, "--data.chained_sequences", 4 if overlap == "true" else 1),
    )
    batches = torch.load(tmp_path / "batches.pt")
    assert len(batches) == 32
    episodes = {int(e["image"][0, 0, 0, 2]): e for e in read_episodes(tmp_path).values()}
    for batch in batches:
        time, code, episode_id = batch["image"][:, :, 0, 0].long().unbind(-1)
        iag_updates, time_before, time_after, label_code = batch["implicit_action"].long().unbind(-1)
        is_transition = ~batch["is_first"]
        assert torch.equal(is_transition, time > 0)
        assert np.array_equal(code, to_action_code(batch["action"][..., 0]))
        assert (time - time_before)[is_transition].le(2).all()
        assert torch.equal(time_after, time) and torch.equal(label_code, code)
        assert torch.equal(time_before[1:][is_transition[1:]], time[:-1][is_transition[1:]])
        expected_reward = is_transition * (time * (time + 1) - time_before * (time_before + 1)) // 2
        assert torch.equal(batch["reward"].long(), expected_reward)
        assert torch.equal(batch["discount"] == 0, (time == 3 + episode_id % 30) & (env_name == "Ending"))
        assert (iag_updates == (2 if batch["cycle"] < 2 else 4)).all()  # No label is stale, and none is missing.
        assert env_name == "Ending" or "continues" in batch or is_transition[1:].all()
    sampled_ids = {int(episode_id) for batch in batches for episode_id in batch["image"][..., 0, 0, 2].unique()}
    # With data.overlap, the last cycle's episodes are stored after its updates.
    assert sampled_ids == set(episodes) if overlap == "false" else sampled_ids < set(episodes)
    assert "train/continuation_loss" in read_scalar_curves(tmp_path)
    assert (env_name == "Ending") == any(not e["discount"].all() for e in episodes.values())


def test_unreached_time_limit_does_not_change_schedule(tmp_path):
    """Episodes of Ending-v0 terminate within 32 steps."""
    flags = ["--module", "Dreamer", "--data.task", "gym:fake_envs:Ending-v0", "--data.distractors", "[]"]
    run_fit(tmp_path, *flags, "--data.time_limit", 108_000, "--data.num_envs", 10, "--data.prefill_steps", 50)
    curves = read_scalar_curves(tmp_path)
    assert [updates for _, updates in curves["train/updates"]] == [2, 3, 6, 9]
    assert len(curves["train/return"]) >= 3 and 300 <= curves["train/updates"][-1][0] < 400


def test_render_large_frames_reproduces_episode_of_same_seed():
    config = EnvConfig("cheetah_run", ("shifted_agent",), image_size=32, time_limit=30)
    pool = SimulatorPool(config, 1)
    (episode,) = pool.run_episodes([7], make_random_policy([7], pool.describe_env()[0]), split="test")
    pool.close()
    large_frames = render_large_frames(config, 0, 7, episode)
    downsampled = large_frames.reshape(16, 32, 8, 32, 8, 3).mean((2, 4))
    assert np.abs(downsampled - episode["image"]).mean() < np.abs(downsampled - episode["image"][::-1]).mean() - 0.5
    assert render_large_frames(config, 0, 8, episode) is episode["image"]  # Seed 8 does not reproduce the episode.


def test_test_command_needs_no_replay_and_is_deterministic(run_copy):
    shutil.rmtree(run_copy / "episodes")
    reports = []
    for _ in range(2):
        run_cli("test", "--run_dir", run_copy)
        reports.append(json.loads((run_copy / "test.json").read_text()))
    assert [json.loads(path.read_text()) for path in sorted((run_copy / "tests").iterdir())] == reports
    assert reports[0] == reports[1] and len(set(reports[0]["returns"])) == 3
    with av.open(run_copy / "test.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == 3 * 26


def test_test_command_applies_config_overrides(run_copy, tmp_path):
    (tmp_path / "clean.yaml").write_text("data: {distractors: []}\nevaluation: {episodes: 12}")
    run_cli("test", "--run_dir", run_copy, "--config", tmp_path / "clean.yaml", "--checkpoint", "best")
    report = json.loads((run_copy / "test.json").read_text())
    assert (len(report["returns"]), report["environment"]["distractors"], report["checkpoint"]) == (12, [], "best.ckpt")


def test_doctor_reports_renderer_speed_and_device():
    report = run_cli("doctor").stdout
    assert "Renderer:  egl" in report or "Renderer:  osmesa" in report
    assert "frames a second" in report and "Device:" in report


def test_fit_accepts_user_module_and_logger_in_working_directory(tmp_path):
    """Also checks that a terminal gets a progress bar, and that the default run directory's name is printed."""
    for name in ("callbacks.py", "datamodules.py"):
        (tmp_path / name).write_text("raise ImportError('imported from the working directory')")
    shutil.copy(ROOT / "tests" / "spy_callbacks.py", tmp_path / "user_module.py")
    logger = '{"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}}'
    primary_fd, secondary_fd = pty.openpty()
    flags = ["--module", "user_module.Constant", "--model.lr", "1e-2", "--trainer.logger", logger]
    command = [*LIT_WM, "fit", *TINY, *flags]
    termios.tcsetwinsize(secondary_fd, (24, 120))
    process = subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=secondary_fd)
    os.close(secondary_fd)
    output = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(primary_fd, 4096):
            output += chunk
    assert process.wait() == 0, output
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert run_dir.name in output.decode() and "\r100%|" in output.decode()
    assert "train/loss" in read_final_scalars(run_dir) and read_checkpoint(run_dir)["global_step"] == 9
    assert "train/loss" in next((tmp_path / "csv").rglob("metrics.csv")).read_text()


@pytest.mark.slow
def test_memory_is_constant_over_ten_times_replay_capacity(tmp_path):
    flags = ["--data.image_size", 64, "--data.replay_capacity", 1040, "--env_steps", 20_000, "--data.num_envs", 10]
    interval_flags = ["--data.updates_per_step", 0.002, "--evaluation.every", 5000, "--relabelling.every", 5000]
    run_fit(tmp_path, *flags, *interval_flags, "--trainer.callbacks+=spy_callbacks.LogMemory")
    rss_bytes = [rss for step, rss in read_scalar_curves(tmp_path)["probe/rss"] if step > 5000]
    assert rss_bytes[-1] - rss_bytes[0] < 30e6  # The frames collected in this interval total 93 MB.
