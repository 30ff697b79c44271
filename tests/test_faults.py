"""Signals, killed processes and full disks, tested on real subprocesses."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import tempfile
import time

import psutil
import pytest
from helpers import (
    CYCLE,
    ENVIRONMENT,
    LIT_WM,
    TINY,
    assert_same_run,
    mark_slow,
    read_checkpoint,
    read_data_state,
    read_episodes,
    read_final_scalars,
    read_scalar_curves,
    run_fit,
    wait_until,
)

from lit_wm.envs.episode import load_episode

LONG_RUN_FLAGS = ["--env_steps", 1_000_000, "--evaluation.every", 1_000_000]


class Job:
    def __init__(self, run_dir, *flags):
        self.run_dir, self.descendants, self._log = run_dir, [], tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [*LIT_WM, "fit", *TINY, "--run_dir", run_dir, *map(str, flags)]
        self.process = psutil.Popen(command, env=ENVIRONMENT, stderr=self._log, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_for_episodes(self, count):
        wait_until(lambda: len(list(self.run_dir.glob("episodes/0*.npz"))) >= count or self.process.poll())
        self.descendants = self.process.children(recursive=True)

    def wait_for_exit(self):
        """Return the exit status and stderr. The job must exit within 30 s and leave no descendant running."""
        status = self.process.wait(30)
        wait_until(lambda: not any(map(is_alive, self.descendants)), seconds=15)
        self._log.seek(0)
        return status, self._log.read()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_last_finished_cycle_is_saved(run_dir):
    """The checkpoint timer saves only the first cycle, so any later one was saved at shutdown."""
    saved_steps = read_data_state(run_dir)["steps"]
    collected_steps = CYCLE * -(-len(read_episodes(run_dir)) // 2)
    assert saved_steps >= 3 * CYCLE and collected_steps - saved_steps <= CYCLE


@pytest.mark.parametrize(
    ("rank_count", "signal_number", "to_process_group"),
    [
        (1, signal.SIGTERM, False),
        (1, signal.SIGINT, True),
        (2, signal.SIGTERM, True),
        mark_slow(2, signal.SIGINT, False),
    ],
)
def test_signal_saves_last_finished_cycle(tmp_path, rank_count, signal_number, to_process_group):
    with Job(tmp_path / "run", *LONG_RUN_FLAGS, "--trainer.devices", rank_count) as job:
        job.wait_for_episodes(8)
        (os.killpg if to_process_group else os.kill)(job.process.pid, signal_number)
        status, log = job.wait_for_exit()
    assert status == 128 + signal_number and "Stopped by" in log and "Traceback" not in log and "error" not in log, log
    assert_last_finished_cycle_is_saved(job.run_dir)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("rank", "Rank 1 was killed by SIGKILL"),
        mark_slow("simulator", "died with exit code -9"),
        mark_slow("supervisor", "Stopped by"),
    ],
)
def test_killed_process_ends_job_with_cause_and_no_orphans(tmp_path, target, message):
    with Job(tmp_path / "run", *LONG_RUN_FLAGS, "--trainer.devices", 2) as job:
        job.wait_for_episodes(8)
        (rank,) = [child for child in job.process.children() if child.environ().get("LOCAL_RANK") == "1"]
        (simulator,) = [child for child in rank.children() if "envs.worker" in " ".join(child.cmdline())]
        {"rank": rank, "simulator": simulator, "supervisor": job.process}[target].kill()
        status, log = job.wait_for_exit()
    assert status != 0 and message in log, log
    assert_last_finished_cycle_is_saved(job.run_dir)


def test_exception_on_one_rank_ends_all_ranks(tmp_path):
    """The failing rank's atexit handler blocks, which must not delay the exit."""
    with Job(tmp_path, "--trainer.devices", 2, "--trainer.callbacks+=spy_callbacks.FailThenBlockAtExit") as job:
        job.wait_for_episodes(4)
        status, log = job.wait_for_exit()
    assert status == 1 and "injected rank failure" in log and read_data_state(tmp_path)["steps"] == 200


def test_second_process_cannot_write_locked_run(tmp_path):
    with Job(tmp_path / "run", *LONG_RUN_FLAGS) as job:
        job.wait_for_episodes(4)
        assert "Another process is writing" in run_fit(job.run_dir, *LONG_RUN_FLAGS, ok=False).stderr
        assert job.process.poll() is None


@pytest.mark.parametrize("kill_count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_run_resumed_after_random_kills_matches_uninterrupted_run(tmp_path, kill_count):
    rng, run_dir, flags = random.Random(kill_count), tmp_path / "run", ["--checkpoints.every_minutes", 0]
    for _ in range(kill_count):
        event_file_count = len(list(run_dir.glob("events.*")))
        with Job(run_dir, *flags, "--env_steps", 1_000_000) as job:
            wait_until(lambda: len(list(run_dir.glob("events.*"))) > event_file_count or job.process.poll())  # noqa: B023
            job.wait_for_episodes(0)
            time.sleep(rng.uniform(0, 1.5))
            job.process.kill()
            assert job.wait_for_exit()[0] == -signal.SIGKILL
        if (run_dir / "checkpoints" / "last.ckpt").exists():
            for episode_id, row_count in read_data_state(run_dir)["replay"].tolist():
                episode = load_episode(run_dir / "episodes" / f"{episode_id:08d}-{row_count}.npz")
                assert len(episode["image"]) == row_count
    env_steps = CYCLE * (len(read_episodes(run_dir)) // 2 + 2)
    for directory in (run_dir, tmp_path / "uninterrupted"):
        run_fit(directory, *flags, "--env_steps", env_steps)
    assert_same_run(run_dir, tmp_path / "uninterrupted")


def test_non_finite_streak_stops_run_at_last_finite_cycle(tmp_path):
    log = run_fit(
        tmp_path, "--data.updates_per_step", 0.25, "--trainer.callbacks+=spy_callbacks.PoisonRewards", ok=False
    ).stderr
    assert "Not finite: model_loss, reward_loss" in log and "Traceback" not in log
    assert read_data_state(tmp_path)["steps"] == 200
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(tmp_path)["state_dict"].values())


def test_diverged_simulation_drops_only_its_episode(tmp_path):
    flags = ["--module", "Dreamer", "--data.distractors", "[]", "--data.task"]
    run_fit(tmp_path / "a", *flags, "gym:fake_envs:Unstable-v0")
    assert sum(count for _, count in read_scalar_curves(tmp_path / "a")["train/diverged_episodes"]) > 0
    assert [len(episode["action"]) for episode in read_episodes(tmp_path / "a").values()] == [11] * 15
    assert read_final_scalars(tmp_path / "a")["train/episode_steps"] == 20
    assert "episodes in a row" in run_fit(tmp_path / "b", *flags, "gym:fake_envs:AlwaysDiverging-v0", ok=False).stderr


def test_failed_write_keeps_previous_checkpoint(run_copy):
    """A limit on file size fails a write part-way, as a full disk does."""
    before = (run_copy / "checkpoints" / "last.ckpt").read_bytes()
    with Job(run_copy, "--env_steps", 400, "--trainer.logger", "false") as job:
        job.process.rlimit(resource.RLIMIT_FSIZE, (len(before) - 1000,) * 2)
        job.process.wait(120)
        status, log = job.wait_for_exit()
    assert status == 1 and "File too large" in log and "Traceback" not in log, log
    assert (run_copy / "checkpoints" / "last.ckpt").read_bytes() == before
    assert sorted(path.name for path in (run_copy / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


@pytest.mark.slow
def test_full_disk_stops_run_and_run_resumes(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        run_fit(disk / "run")
        with (disk / "filler").open("wb", buffering=0) as filler, Job(disk / "run", *LONG_RUN_FLAGS) as job:
            job.wait_for_episodes(10)
            filler.write(bytes(2**23))
            status, log = job.wait_for_exit()
        assert status == 1 and "No space left" in log and "Traceback" not in log, log
        (disk / "filler").unlink()
        run_fit(disk / "run", "--env_steps", read_data_state(disk / "run")["steps"] + CYCLE)
    finally:
        subprocess.run(["umount", disk], check=True)
