"""The `sweep` command: runs a paper's table, or any configs and methods, over seeds. Rerunning it resumes."""

import os
import shlex
import signal
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from threading import Lock

from lit_wm.callbacks.shutdown import STOP_SIGNALS, send_stop_signal
from lit_wm.cli.options import make_parser
from lit_wm.common.errors import LitWMError, check_minimum
from lit_wm.reporting.grid import expand_grid, parse_grid
from lit_wm.reporting.plans import Job, add_extended_methods, make_cells, plan_jobs, resolve_methods, select_methods
from lit_wm.reporting.published import METHODS, PublishedResult, list_published_results
from lit_wm.runs.checkpoints import get_checkpoint_path, get_data_state, load_checkpoint
from lit_wm.settings.files import read_config
from lit_wm.settings.limits import check_limits
from lit_wm.settings.sources import find_last_setting, to_sources

LOG_TAIL_LINES = 5


def run_command(argv: list[str]) -> int:
    options, flags = make_parser("sweep").parse_known_args(argv)
    check_minimum(1, "", seeds=options.seeds, parallel=options.parallel)
    check_limits("", {"seeds": options.seeds})
    grid = parse_grid(options.grid)
    flag_names = [*(flag.split("=")[0] for flag in flags), *(f"--{key}" for key in grid)]
    if reserved_flags := [name for name in flag_names if name in ("--run_dir", "--seed_everything", "--module")]:
        raise LitWMError(f"sweep does not accept {reserved_flags[0]}. Use --out, --seeds or --methods.")
    cells = expand_grid(_select_cells(options, flags), grid)
    seeds = list(dict.fromkeys(options.seed_list or range(options.seeds)))
    jobs = dict(enumerate(plan_jobs(cells, seeds, options.out.expanduser(), options.videos, flags)))
    if file := next((path for path in (options.out.expanduser() / "_").parents if path.is_file()), None):
        raise LitWMError(f"--out must be a directory, but {file} is a file.")
    if options.job is not None:
        if options.job not in jobs:
            raise LitWMError(f"--job must lie between 0 and {len(jobs) - 1}, not {options.job}.")
        jobs = {options.job: jobs[options.job]}
    method_flags = {f"--{key}" for cell in cells for key in METHODS.get(cell.setup.method, {})}
    if overridden_flags := sorted(method_flags.intersection(flag_names)):
        print(f"{', '.join(overridden_flags)}: ignored for methods that define the setting.", file=sys.stderr)
    if options.list:
        for index, job in jobs.items():
            print(*(f"{index}: python -m lit_wm {shlex.join(command)}" for command in job), sep="\n")
        return 0
    return _JobRunner(list(jobs.values()), options.parallel).run_jobs()


def _select_cells(options: Namespace, flags: list[str]) -> list[PublishedResult]:
    if (module := find_last_setting(to_sources(flags), "module")) and (options.table or options.methods):
        raise LitWMError(f"A --config sets module to {module}, which --table and --methods would override. Drop one.")
    methods = resolve_methods(options.methods or [])
    if not options.table:
        if not options.configs:
            raise LitWMError("sweep needs --table or --configs.")
        if len({Path(config).stem for config in options.configs}) < len(options.configs):
            raise LitWMError(f"--configs need distinct file names, which name the run directories: {options.configs}.")
        return make_cells(options.configs, methods, module)
    cells = list_published_results(options.table)
    cells = select_methods(cells, methods) if methods else add_extended_methods(cells)
    cells = [cell for cell in cells if not options.configs or cell.config in options.configs]
    if not cells:
        raise LitWMError(f"No cell of --table matches --methods {options.methods} and --configs {options.configs}.")
    return cells


class _JobRunner:
    """Runs `jobs` in subprocesses. It starts none after a failure, which the next run would most likely repeat."""

    def __init__(self, jobs: list[Job], parallel: int) -> None:
        self._jobs, self._parallel = jobs, min(parallel, len(jobs))
        self._counter, self._status, self._lock = count(1), 0, Lock()
        self._processes: list[subprocess.Popen] = []
        thread_count = max(1, (os.process_cpu_count() or 1) // self._parallel)
        parallel_env = {"OMP_NUM_THREADS": str(thread_count), "PYTHONIOENCODING": "utf-8"}
        self._env = (parallel_env if self._parallel > 1 else {}) | dict(os.environ)

    def run_jobs(self) -> int:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._forward_signal)
        with ThreadPoolExecutor(self._parallel) as executor:
            list(executor.map(self._run_job, self._jobs))
        if self._status:
            print("The same command continues the sweep.", file=sys.stderr)
        return self._status

    def _forward_signal(self, signal_number: int, frame: object) -> None:
        with self._lock:
            self._status = 128 + signal_number
            for process in self._processes:
                send_stop_signal(process, signal_number)

    def _run_job(self, job: Job) -> None:
        for command in job:
            run_dir, is_parallel = Path(command[-1]), self._parallel > 1
            log_path = run_dir.with_name(f"{run_dir.name}.log")
            if self._status:
                return
            log_path.parent.mkdir(parents=True, exist_ok=True)
            with log_path.open("ab") if is_parallel else nullcontext() as output, self._lock:
                print(f"[{next(self._counter)}/{sum(map(len, self._jobs))}] {run_dir}", file=sys.stderr, flush=True)
                argv = [sys.executable, "-m", "lit_wm", *command]
                self._processes.append(process := subprocess.Popen(argv, stdout=output, stderr=output, env=self._env))
            if process.wait() or not _is_run_complete(run_dir):
                if (code := process.returncode) < 0:
                    print(f"The run in {run_dir} was killed by {signal.Signals(-code).name}.", file=sys.stderr)
                self._status = self._status or (128 - code if code < 0 else code) or 1
                if is_parallel:
                    log_tail = log_path.read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_TAIL_LINES:]
                    print(f"From {log_path}:", *log_tail, sep="\n", file=sys.stderr)


def _is_run_complete(run_dir: Path) -> bool:
    """Return whether `run_dir` reached `env_steps`, so that SCMA never copies an agent that `max_time` stopped."""
    checkpoint_path, env_steps = get_checkpoint_path(run_dir), read_config(run_dir / "config.yaml")["env_steps"]
    return checkpoint_path.exists() and get_data_state(load_checkpoint(checkpoint_path))["target"] >= env_steps
