"""Trains sheeprl's DreamerV3, at its smallest size, on a lit_wm environment for --minutes, and reports its return."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import BENCHMARK_DIRECTORY, write_json
from timed_runs import ALLOCATOR_VARIABLES, get_sheeprl_python

LAST_EPISODE_COUNT = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="walker_walk")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--image_size", type=int, default=32)
    parser.add_argument("--action_repeat", type=int, default=4)
    parser.add_argument("--replay_ratio", type=float, default=0.5, help="Updates per action. sheeprl's default is 0.5.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory) / "episodes.jsonl"
        env_settings = f"task:{options.task},image_size:{options.image_size},action_repeat:{options.action_repeat}"
        overrides = [
            *("exp=dreamer_v3", "algo=dreamer_v3_XS", "env=dummy", "~env.wrapper", f"seed={options.seed}"),
            f"+env.wrapper={{_target_:sheeprl_env.RemoteEnv,python:{sys.executable},log:{log_path},{env_settings}}}",
            *(f"env.screen_size={options.image_size}", "env.sync_env=True", "env.capture_video=False"),
            *("algo.cnn_keys.encoder=[rgb]", "algo.mlp_keys.encoder=[]", "algo.learning_starts=1300"),
            *(f"algo.replay_ratio={options.replay_ratio}", "buffer.size=200000", "buffer.memmap=False"),
            *("checkpoint.every=0", "fabric.accelerator=cpu", f"num_threads={os.process_cpu_count()}"),
        ]
        python_path = os.pathsep.join(filter(None, [str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH")]))
        environment = os.environ | ALLOCATOR_VARIABLES | {"PYTHONPATH": python_path, "LP_NUM_THREADS": "0"}
        command, start_time = [str(get_sheeprl_python()), "-m", "sheeprl", *overrides], time.time()
        with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                raise SystemExit(f"sheeprl ended early, with status {process.wait(60 * options.minutes)}.")
            except subprocess.TimeoutExpired:
                process.kill()
        rows = [json.loads(line) for line in log_path.read_text().splitlines()]
    episodes = [[round((end - start_time) / 60, 2), round(score, 1)] for end, score in rows]
    mean_return = float(np.mean([score for _, score in episodes[-LAST_EPISODE_COUNT:]]))
    print(f"{len(episodes)} episodes. The last {LAST_EPISODE_COUNT} have a mean return of {mean_return:.0f}.")
    settings = {name: value for name, value in vars(options).items() if name != "json"}
    write_json(options.json, settings | {"return": mean_return, "minutes_and_returns": episodes})


if __name__ == "__main__":
    main()
