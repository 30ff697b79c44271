"""Shared utilities of the benchmarks: running the command line, printing tables and writing result files."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_wm import Dreamer, load_settings
from lit_wm.runs.provenance import describe_launch

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DREAMER_V1_SETTINGS = load_settings("paper", module=Dreamer)["model"] | {"stoch_size": 32}
"""The model settings that match sheeprl's DreamerV1, so that both updates do the same work."""
del DREAMER_V1_SETTINGS["inverse_dynamics_weight"]  # AD3 keeps its default.


def run_cli(*arguments: object, thread_count: int | None = None) -> None:
    python_path = os.pathsep.join(filter(None, [str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    environment |= {"OMP_NUM_THREADS": str(thread_count)} if thread_count else {}
    command = [sys.executable, "-m", "lit_wm", *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)}\n{process.stderr}")


def get_core_count() -> int:
    return os.process_cpu_count() or 1


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def format_mean_and_error(returns: list[float]) -> str:
    return f"{np.mean(returns):.0f} ± {np.std(returns, ddof=1) / np.sqrt(len(returns)):.0f}"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results | {"provenance": describe_launch(get_device())}, indent=1) + "\n")
