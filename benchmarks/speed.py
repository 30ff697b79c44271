"""Times every phase of training through the command line, on this machine's GPU or CPU."""

import argparse
import fnmatch
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import BENCHMARK_DIRECTORY, get_device, print_table, write_json
from timed_runs import SIZES, TimedRuns

from lit_wm.common.video import write_video
from lit_wm.envs.config import list_possible_distractors
from lit_wm.envs.distractors.clips import generate_clutter_frames
from lit_wm.runs.provenance import describe_launch

DISTRACTORS = ("clean", *list_possible_distractors("cheetah_run"))
Row = dict[str, float]


def make_row(seconds: float, **extras: float) -> Row:
    return {"ours_ms": 1000 * seconds, **extras}


def make_update_row(timings: dict) -> Row:
    return make_row(timings["each"]["updating"], parameters=timings["parameters"], peak_gb=timings["peak_bytes"] / 1e9)


def compare_updates(algorithm: str, runs: TimedRuns, reuse_memory: bool = False) -> Row:
    row = make_update_row(runs.time_dreamer_v3() if algorithm == "dreamer_v3" else runs.time_dreamer())
    baseline = runs.time_sheeprl(algorithm, reuse_memory)
    return row | {"peer_ms": baseline["ms"], "peer_parameters": baseline["parameters"]}


def compare_renderers(task: str, runs: TimedRuns) -> Row:
    row, frames, script = {}, [], str(BENCHMARK_DIRECTORY / "rendering.py")
    for renderer in ("ours", "peer"):
        path = runs.directory / f"{renderer}.npy"
        command = [sys.executable, script, task, str(runs.size.image_size), renderer, str(path)]
        row[f"{renderer}_ms"] = float(subprocess.check_output(command))
        frames.append(np.load(path).astype(float))
    return row | {"mean_pixel_change": float(np.abs(frames[0] - frames[1]).mean())}


def measure_collection(distractor: str, runs: TimedRuns) -> Row:
    return make_row(runs.time_collection(distractor)["each"]["collecting"])


ROWS: dict[str, Callable[[TimedRuns], Row]] = {
    "dreamer_update": partial(compare_updates, "dreamer_v1"),
    "dreamer_update_same_allocator": partial(compare_updates, "dreamer_v1", reuse_memory=True),
    "dreamer_v3_update": partial(compare_updates, "dreamer_v3"),
    "tia_update": lambda runs: make_update_row(runs.time_tia()),
    "ad3_update": lambda runs: make_update_row(runs.time_ad3()),
    "iag_update": lambda runs: make_row(runs.time_ad3()["each"]["training the IAG"]),
    "scma_update": lambda runs: make_update_row(runs.time_scma()),
    "acting_step": lambda runs: make_row(runs.time_collection("clean")["each"]["acting"]),
    **{f"render_{task}": partial(compare_renderers, task) for task in ("cheetah_run", "walker_walk")},
    **{f"collect_step_{name}": partial(measure_collection, name) for name in DISTRACTORS},
    "relabel_episode": lambda runs: make_row(runs.time_ad3()["each"]["relabelling"]),
    "evaluate_step": lambda runs: make_row(runs.time_ad3()["each"]["evaluating"]),
    "pictures": lambda runs: make_row(runs.time_ad3()["seconds"]["drawing"]),
    "separation_scores": lambda runs: make_row(runs.time_ad3()["seconds"]["scoring separation"]),
    "checkpoint_empty_replay": lambda runs: make_row(runs.time_dreamer()["seconds"]["saving"]),
    "checkpoint_full_replay": lambda runs: make_row(runs.time_resume()["seconds"]["saving"]),
    "dreamer_update_full_replay": lambda runs: make_update_row(runs.time_resume()),
    "resume_full_replay": lambda runs: make_row(runs.time_resume()["seconds"]["loading replay"]),
    "start_up_cold": lambda runs: make_row(runs.time_start_up()[0]),
    "start_up_warm": lambda runs: make_row(runs.time_start_up()[1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {' '.join(ROWS)}")
    parser.add_argument("--only", nargs="+", default=["*"], help="Row names, or patterns such as 'collect*'.")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--videos", type=Path, help="Clips for the video distractors. By default a generated clip.")
    parser.add_argument("--json", type=Path, help="The result file. Keys end in the size, unless that is paper.")
    options = parser.parse_args()
    names = [name for name in ROWS if any(fnmatch.fnmatch(name, pattern) for pattern in options.only)]
    if not names:
        parser.error(f"--only matches none of: {' '.join(ROWS)}")
    results: dict[str, Row] = {}
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as directory:
            runs = TimedRuns(Path(directory), SIZES[size], options.videos or Path(directory) / "clip.mp4")
            if options.videos is None and any("video" in name for name in names):
                write_video(runs.videos, generate_clutter_frames(64, 0)[:500, ..., None].repeat(3, -1))
            for name in names:
                key = name if size == "paper" else f"{name}_{size}"
                results[key] = {field: round(value, 3) for field, value in ROWS[name](runs).items()}
                print(key, results[key], file=sys.stderr, flush=True)
                write_json(options.json, results)
    print(", ".join(map(str, describe_launch(get_device()).values())), end="\n\n")
    header = ["row", "ours_ms", "peer_ms", "speed-up", "notes"]
    print_table(header, [format_row(name, row) for name, row in sorted(results.items())])


def format_row(name: str, row: Row) -> list[str]:
    baseline = [f"{row['peer_ms']:,.2f}", f"{row['peer_ms'] / row['ours_ms']:.1f}x"] if "peer_ms" in row else ["", ""]
    notes = ", ".join(f"{field} {value:,}" for field, value in row.items() if not field.endswith("_ms"))
    return [name, f"{row['ours_ms']:,.2f}", *baseline, notes]


if __name__ == "__main__":
    main()
