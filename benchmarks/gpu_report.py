"""All GPU tests and measurements, in parts of under nine minutes. Each saves its own files and fails independently."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import BENCHMARK_DIRECTORY, DREAMER_V1_SETTINGS, get_core_count, run_cli, write_json
from timed_runs import get_sheeprl_python

REPOSITORY_ROOT = BENCHMARK_DIRECTORY.parent
PART_TIMEOUT = 525
PAPER_BATCH = {"batch_size": 50, "length": 50}
DRY_RUN_COUNTS = {"warm_up": 1, "updates": 1, "batch_size": 2, "length": 3}
UPDATE_SETTINGS: dict[str, dict[str, Any]] = {
    "dreamer": {"module": "Dreamer", **PAPER_BATCH, **DREAMER_V1_SETTINGS},
    "ad3": {"module": "AD3", "distractor_scale": 1, **PAPER_BATCH, **DREAMER_V1_SETTINGS},
    "dreamer_large": {"module": "Dreamer", "preset": "large", "batch_size": 64, "length": 16},
    "ad3_default": {"module": "AD3", "batch_size": 16, "length": 8},
    "iag": {"module": "IAG", "batch_size": 128, "length": 3},
}


class Report:
    def __init__(self, output_dir: Path, work_dir: Path, dry_run: bool) -> None:
        self.output_dir, self.work_dir, self.dry_run = output_dir, work_dir, dry_run
        self._processes: dict[str, subprocess.Popen] = {}

    def run_tests(self) -> None:
        """Run the GPU tests in parallel, because compilation takes most of their time."""
        worker_count = str(max(1, min(4, get_core_count() // 4)))
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-n", worker_count, "-q", "-rA", "--tb=short"]
        command += ["--no-header", "--show-capture=no", "--disable-warnings", "tests/test_gpu.py"]
        log_path = self.work_dir / "tests.txt"
        try:
            with log_path.open("w") as file:
                subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=file, timeout=PART_TIMEOUT, check=True)
        finally:
            (self.output_dir / "tests.txt").write_text(log_path.read_text().replace(f"{REPOSITORY_ROOT}/", ""))

    def run_readme_command(self) -> None:
        """Run the README's command for eight minutes."""
        self._run_fit("readme", 480, "--config", "configs/ad3_cheetah_as.yaml", "--evaluation.every", 40_000)

    def run_walker_adaptation(self) -> None:
        """Train Dreamer on clean walker_walk, and then SCMA on that agent."""
        self._run_fit("walker", 270, "--config", "dreamer_walker_walk", "--evaluation.every", 20_000)
        agent_dir = self.work_dir / "walker"
        self._run_fit("scma", 210, "--config", "scma_walker_walk_occlusion", "--model.pretrained", agent_dir)

    def _start_processes(self) -> None:
        """Start one process for each update. All compile in parallel, and then wait for a line on stdin."""
        counts = DRY_RUN_COUNTS if self.dry_run else {"warm_up": 10, "updates": 100}
        sheeprl_settings = {"algorithm": "dreamer_v1", "depth": 32, "precision": "bf16-mixed", **PAPER_BATCH}
        jobs = {name: (sys.executable, "one_update.py", settings) for name, settings in UPDATE_SETTINGS.items()}
        jobs["sheeprl"] = str(get_sheeprl_python()), "sheeprl_update.py", sheeprl_settings
        for name, (python, script, settings) in jobs.items():
            with (self.work_dir / f"{name}.log").open("w") as log:
                command = [python, str(BENCHMARK_DIRECTORY / script), json.dumps(settings | counts)]
                self._processes[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log)

    def time_updates(self, compile_timeout: float = PART_TIMEOUT - 60) -> None:
        """Time lit_wm's updates and sheeprl's, one at a time, and profile lit_wm's."""
        self._start_processes()
        deadline, results = time.monotonic() + compile_timeout, {}

        def read_output(name: str) -> list[str]:
            return (self.work_dir / f"{name}.log").read_text().splitlines()

        def list_compiling() -> list[str]:
            running = [name for name, process in self._processes.items() if process.poll() is None]
            return [name for name in running if "ready" not in read_output(name)]

        while list_compiling() and time.monotonic() < deadline:
            time.sleep(1)
        for name in list_compiling():
            self._processes[name].kill()
        for name, process in self._processes.items():
            process.communicate(b"\n")
            if reports := [line for line in read_output(name) if line.startswith("{")]:
                results[name] = json.loads(reports[-1])
                write_json(self.output_dir / "updates.json", results)
                note = ", with no profile" if process.returncode else ""
                print(f"{name}: {results[name]['ms']:.2f} ms{note}", flush=True)
        if failed := set(self._processes) - set(results):
            raise RuntimeError(f"These updates failed or did not compile in time: {', '.join(sorted(failed))}")

    def _run_fit(self, name: str, timeout: int, *arguments: object) -> None:
        """Run `fit` for up to `timeout` seconds, including start-up and compilation, and save its result file."""
        run_dir, preset = self.work_dir / name, ["--config", "smoke"] if self.dry_run else []
        command = [sys.executable, "-m", "lit_wm", "fit", *map(str, arguments), *preset, "--run_dir", str(run_dir)]
        with subprocess.Popen(command, cwd=REPOSITORY_ROOT) as process:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                process.terminate()
        if process.returncode not in (0, 128 + signal.SIGTERM):
            raise RuntimeError(f"{name} ended with status {process.returncode}.")
        run_cli("report", run_dir, "--save", self.output_dir, "--out", self.work_dir / f"{name}.md")
        print((self.work_dir / f"{name}.md").read_text(), flush=True)


PARTS: dict[str, Callable[[Report], None]] = {
    "tests": Report.run_tests,
    "readme": Report.run_readme_command,
    "updates": Report.time_updates,
    "walker": Report.run_walker_adaptation,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=BENCHMARK_DIRECTORY / "results" / "gpu")
    parser.add_argument("--runs", type=Path, help="The parent of the run directories. By default a temporary one.")
    parser.add_argument("--prepare", action="store_true", help="Install sheeprl, after which no network is needed.")
    parser.add_argument("--dry_run", action="store_true", help="Tiny sizes, to try every part on any machine.")
    options = parser.parse_args()
    if options.prepare:
        get_sheeprl_python()
        return 0
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, get_core_count() // 4)))
    failed = []
    with tempfile.TemporaryDirectory() as temporary_dir:
        report = Report(options.out.resolve(), (options.runs or Path(temporary_dir)).resolve(), options.dry_run)
        for directory in (report.output_dir, report.work_dir):
            directory.mkdir(parents=True, exist_ok=True)
        for name in options.only:
            print(f"== {name}: {PARTS[name].__doc__}", flush=True)
            try:
                PARTS[name](report)
            except Exception:
                traceback.print_exc(limit=-1)
                failed.append(name)
    print(f"The files are in {options.out}." + (f" These parts failed: {', '.join(failed)}." if failed else ""))
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
