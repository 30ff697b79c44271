"""The runs that the speed benchmark times. Each calls `python -m lit_wm fit` once, and its result is cached."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import BENCHMARK_DIRECTORY, DREAMER_V1_SETTINGS, run_cli

ON_GPU = torch.cuda.is_available()
WARM_UP_COUNT = 10 if ON_GPU else 2
SHEEPRL_REQUIREMENT, SHEEPRL_VENV = "sheeprl==0.8.4", BENCHMARK_DIRECTORY.parent / ".venv-peer"
SHEEPRL_PYTHON = ">=3.10,<3.14"
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}
"""The environment variables that have the effect of `reuse_freed_memory` on another program."""
Timings = dict[str, Any]


def get_sheeprl_python() -> Path:
    """Return this interpreter if it has sheeprl, or else that of `SHEEPRL_VENV`, which uv creates on first use."""
    if importlib.util.find_spec("sheeprl"):
        return Path(sys.executable)
    python = SHEEPRL_VENV / "bin" / "python"
    if not (SHEEPRL_VENV / "installed").exists():
        uv, packages = [sys.executable, "-m", "uv"], [f"torch=={torch.__version__.split('+')[0]}", SHEEPRL_REQUIREMENT]
        subprocess.run([*uv, "venv", "--clear", "--no-project", "--python", SHEEPRL_PYTHON, SHEEPRL_VENV], check=True)
        subprocess.run([*uv, "pip", "install", "--quiet", "--python", python, *packages], check=True)
        (SHEEPRL_VENV / "installed").touch()
    return python


class Size(NamedTuple):
    batch_size: int
    length: int
    depth: int
    iag_batch_size: int
    image_size: int
    """For collection and rendering. Updates are always on 64x64 frames."""
    episode_count: int
    """The episodes in a full replay."""

    @property
    def update_count(self) -> int:
        return 200 if ON_GPU else max(3, 3000 // (self.batch_size * self.length))


SIZES = {
    "small": Size(batch_size=16, length=20, depth=24, iag_batch_size=16, image_size=32, episode_count=100),
    "paper": Size(batch_size=50, length=50, depth=32, iag_batch_size=64, image_size=64, episode_count=1000),
    "large": Size(batch_size=56, length=64, depth=40, iag_batch_size=96, image_size=128, episode_count=1500),
}


class TimedRuns:
    def __init__(self, directory: Path, size: Size, videos: Path) -> None:
        self.directory, self.size, self.videos = directory, size, videos
        for name in (name for name in dir(self) if name.startswith("time_")):
            setattr(self, name, cache(getattr(self, name)))

    def _run_fit(self, name: str, *arguments: object) -> Timings:
        stopwatch = ["--trainer.callbacks+=stopwatch.Stopwatch", "--trainer.callbacks.warm_up", WARM_UP_COUNT]
        start_time = time.time()
        run_cli("fit", *arguments, *stopwatch, "--run_dir", self.directory / name)
        timings = json.loads((self.directory / name / "timings.json").read_text())
        return timings | {"start_up": timings["first_update_at"] - start_time}

    def _make_flags(self, episode_count: int, evaluation_count: int, dreamer_v1: bool = True) -> list[object]:
        """Return the flags for one cycle that collects `episode_count` episodes and evaluates `evaluation_count`."""
        size, steps = self.size, 1000 * episode_count
        flags: dict[str, object] = {"env_steps": steps, "data.num_envs": episode_count}
        flags |= {"data.prefill_steps": steps, "data.cycle_steps": steps, "evaluation.episodes": evaluation_count}
        flags |= {"data.action_repeat": 2, "data.replay_capacity": 1_000_000}
        flags |= {"data.batch_size": size.batch_size, "data.sequence_length": size.length, "data.chained_sequences": 1}
        if dreamer_v1:
            flags |= {f"model.{name}": json.dumps(value).strip('"') for name, value in DREAMER_V1_SETTINGS.items()}
        flags["data.updates_per_step"] = (WARM_UP_COUNT + size.update_count) / steps
        return [argument for key, value in flags.items() for argument in (f"--{key}", value)]

    def time_dreamer(self) -> Timings:
        flags = [*self._make_flags(2, 1), "--model.cnn_depth", self.size.depth]
        return self._run_fit("dreamer", "--config", "dreamer_cheetah_run", *flags)

    def time_dreamer_v3(self) -> Timings:
        flags = [*self._make_flags(2, 1, dreamer_v1=False), "--model.cnn_depth", self.size.depth]
        return self._run_fit("v3", "--config", "dreamer_cheetah_run", "--config", "v3", *flags)

    def time_tia(self) -> Timings:
        return self._run_fit("tia", "--module", "TIA", *self._make_flags(2, 1), "--model.cnn_depth", self.size.depth)

    def time_ad3(self) -> Timings:
        flags = [*self._make_flags(WARM_UP_COUNT + 2, 2), "--model.cnn_depth", self.size.depth]
        flags += ["--relabelling.batch_size", self.size.iag_batch_size]
        flags += ["--relabelling.updates", WARM_UP_COUNT + self.size.update_count, "--relabelling.every", 10**6]
        return self._run_fit("ad3", "--config", "ad3_cheetah_as", *flags)

    def time_scma(self) -> Timings:
        self.time_dreamer()
        flags: list[object] = ["--model.pretrained", self.directory / "dreamer", "--model.warm_start_updates", 1]
        flags += self._make_flags(1, 1, dreamer_v1=False)
        return self._run_fit("scma", "--module", "SCMA", "--data.distractors", "occlusion", *flags)

    def time_collection(self, distractor: str) -> Timings:
        """Time the second of two cycles, in which the default networks act. Updates and evaluation are minimal."""
        flags = "--env_steps 1600 --data.time_limit 200 --data.num_envs 4 --data.prefill_steps 800"
        flags += f" --data.cycle_steps 800 --data.overlap false --data.image_size {self.size.image_size}"
        flags += " --data.updates_per_step 0.001 --data.batch_size 1 --data.sequence_length 2"
        flags += " --model.fast.compile false --evaluation.episodes 1 --trainer.logger false"
        flags += f" --data.distractors {distractor.replace('clean', '[]')}"
        video_flags = ["--data.videos", self.videos] if "video" in distractor else []
        return self._run_fit(distractor, "--module", "Dreamer", *flags.split(), *video_flags)

    def time_resume(self) -> Timings:
        """Resume the Dreamer run, after filling its replay with hard links to its first episode."""
        self.time_dreamer()
        run_dir, count = self.directory / "dreamer", self.size.episode_count
        for index in range(2, count):
            os.link(run_dir / "episodes" / "00000000-501.npz", run_dir / "episodes" / f"{index:08d}-501.npz")
        checkpoint = torch.load(run_dir / "checkpoints" / "last.ckpt", weights_only=True)
        replay = torch.tensor([[index, 501] for index in range(count)])
        checkpoint["OnlineDataModule"].update(replay=replay, episodes=count, steps=1000 * count, target=1000 * count)
        torch.save(checkpoint, run_dir / "checkpoints" / "last.ckpt")
        return self._run_fit("dreamer", "--env_steps", 1000 * (count + 2))

    def time_start_up(self) -> tuple[float, float]:
        """Return the seconds to Dreamer's first update, prefill included, with cold and with warm compiler caches."""
        flags = ["--config", "dreamer_cheetah_run", "--trainer.max_steps", 1]
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = str(self.directory / name)
        cold = self._run_fit("cold", *flags)["start_up"]
        return cold, self._run_fit("warm", *flags)["start_up"]

    def time_sheeprl(self, algorithm: str, reuse_memory: bool = False) -> Timings:
        size, precision = self.size, self.time_dreamer()["precision"]
        settings = {"algorithm": algorithm, "batch_size": size.batch_size, "length": size.length, "depth": size.depth}
        settings |= {"precision": precision, "warm_up": WARM_UP_COUNT, "updates": size.update_count}
        command = [str(get_sheeprl_python()), str(BENCHMARK_DIRECTORY / "sheeprl_update.py"), json.dumps(settings)]
        environment = os.environ | ALLOCATOR_VARIABLES if reuse_memory else None
        output = subprocess.check_output(command, input="", text=True, env=environment)
        return json.loads(output.splitlines()[-1])
