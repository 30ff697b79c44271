"""SCMA's robot experiment: an inverse-dynamics model's error under distractions, with and without the denoiser.

It takes clean recordings, and distracts copies of them synthetically. Every error is on the held-out episodes.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from harness import get_core_count, print_table, run_cli, write_json
from PIL import Image, ImageDraw

from lit_wm.datamodules.recordings import Recordings, Selection

IMAGE_SIZE = 64
BLUE_GAIN, BLUE_OFFSET = np.array([0.45, 0.6, 1.0]), np.array([0, 10, 70])
OBJECT_COUNT = 8
SIZE_FLAGS = f"--data.image_size {IMAGE_SIZE} --data.updates_per_step 0.15"
BUDGET_FLAGS = {
    "Dreamer": "--env_steps 12000",
    "InverseDynamics": "--env_steps 6000",
    "SCMA": "--env_steps 2000 --model.warm_start_updates 600 --model.noisy_fade_updates 200",
}
"""Sized for a CPU."""
COLUMNS = {"mean": "predict the mean", "raw": "model", "warm_start": "with the warm start", "denoised": "with SCMA"}


def add_blue_light(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return frames * BLUE_GAIN + BLUE_OFFSET


def add_changing_light(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `frames` multiplied by a sinusoidal gain that moves horizontally."""
    time, x = np.arange(len(frames))[:, None, None, None], np.linspace(0, 2, IMAGE_SIZE)[:, None]
    return frames * (1 + 0.6 * np.sin(rng.uniform(0, 7) + rng.uniform(0.1, 0.3) * time + x))


def add_background_objects(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `frames` with static coloured ellipses, behind the pixels that differ from the median frame."""
    median_frame = np.median(frames, axis=0)
    cluttered = Image.fromarray(median_frame.astype(np.uint8))
    centres, all_radii = rng.uniform(0, 1, (OBJECT_COUNT, 2)), rng.uniform(0.04, 0.1, (OBJECT_COUNT, 2))
    for centre, radii in zip(centres, all_radii, strict=True):
        box = IMAGE_SIZE * np.r_[centre - radii, centre + radii]
        ImageDraw.Draw(cluttered).ellipse(box.tolist(), fill=tuple(rng.integers(256, size=3).tolist()))
    is_background = np.abs(frames - median_frame).max(-1, keepdims=True) < 25
    return np.where(is_background, frames - median_frame + np.asarray(cluttered), frames)


SETTINGS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "clean": lambda frames, rng: frames,
    "background_objects": add_background_objects,
    "blue_light": add_blue_light,
    "changing_light": add_changing_light,
}


def write_distracted_copy(recordings: Recordings, setting: str, directory: Path) -> None:
    directory.mkdir()
    for index, cached_episode in enumerate(recordings.episodes):
        episode = recordings.open_episode(cached_episode, None)
        frames = SETTINGS[setting](episode["image"], np.random.default_rng(index))
        with h5py.File(directory / f"episode_{index}.hdf5", "w") as file:
            file["observations/images/camera"] = frames.clip(0, 255).astype(np.uint8)
            file["action"] = np.roll(episode["action"], -1, axis=0)


def run_experiment(directory: Path, settings: list[str], smoke: bool, seed: int) -> list[dict[str, Any]]:
    def run_fit(module: str, setting: str, *flags: object) -> Path:
        run_dir = directory / f"{module}-{setting}-{seed}"
        size = ["--config", "smoke"] if smoke else f"{SIZE_FLAGS} {BUDGET_FLAGS[module]}".split()
        data = ["--data.episodes", directory / setting, "--data.validation_share", 0.25, "--evaluation.every", 10**9]
        arguments = ["--module", module, *size, *data, *flags, "--seed_everything", seed, "--run_dir", run_dir]
        run_cli("fit", *arguments, thread_count=1)
        return run_dir

    dreamer_dir, inverse_dir, rows = run_fit("Dreamer", "clean"), run_fit("InverseDynamics", "clean"), []
    for setting in settings:
        flags: list[object] = ["--run_dir", inverse_dir, "--data.episodes", directory / setting]
        if setting != "clean":
            flags += ["--denoiser", run_fit("SCMA", setting, "--model.pretrained", dreamer_dir)]
        run_cli("test", *flags, thread_count=1)
        result = json.loads((inverse_dir / "test.json").read_text())
        loss_keys = [key for key in result if key.startswith("losses")]
        errors = {key.partition("_")[2] or "raw": result[key]["action_error"] for key in loss_keys}
        row = {"setting": setting, "seed": seed, "mean": result["losses"]["action_error_of_mean"]}
        rows.append(row | errors | {"chosen": result.get("chosen")})
    return rows


def format_row(setting: str, runs: list[dict[str, Any]]) -> list[str]:
    runs = [run for run in runs if run["setting"] == setting]
    return [setting, *(", ".join(f"{run[key]:.4f}" for run in runs if key in run) for key in COLUMNS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--camera")
    parser.add_argument("--action_key", default="action")
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS)[1:], default=list(SETTINGS)[1:])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--smoke", action="store_true", help="A few updates of each network, as a smoke test.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    recordings = Recordings(options.recordings, Selection(options.camera, options.action_key, IMAGE_SIZE), False)
    settings = ["clean", *options.settings]
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(get_core_count()) as executor:
        os.environ["XDG_CACHE_HOME"] = directory  # The cache of decoded frames is deleted with the copies.
        for setting in settings:
            write_distracted_copy(recordings, setting, Path(directory) / setting)
        by_seed = executor.map(partial(run_experiment, Path(directory), settings, options.smoke), range(options.seeds))
        runs = [row for rows in by_seed for row in rows]
    print_table(["setting", *COLUMNS.values()], [format_row(setting, runs) for setting in settings])
    write_json(options.json, {"episodes": len(recordings.episodes), "frames": recordings.rows, "runs": runs})


if __name__ == "__main__":
    main()
