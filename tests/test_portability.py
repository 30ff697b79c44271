"""The differences of macOS and Windows, imitated on Linux."""

import ast
import re
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from helpers import ROOT, TINY, read_checkpoint, run_cli, run_fit

from lit_wm import Dreamer, LitWMError, OnlineDataModule, load_settings, make_trainer
from lit_wm.callbacks import Evaluation
from lit_wm.callbacks.shutdown import send_stop_signal
from lit_wm.common.files import open_atomic_file
from lit_wm.datamodules import placement
from lit_wm.reporting.plans import make_cells, plan_jobs
from lit_wm.reporting.results import strip_directories

MISSING_NAMES = {
    "os": r"sched_\w+|posix_\w+|fork\w*|killpg|[gs]et(e?[ug]id|sid|pgid|pgrp|priority|loadavg)|nice|uname|sysconf|"
    r"statvfs|p(read|write)v?|fdatasync|mkfifo|pipe2|memfd_create|pidfd_open|register_at_fork|lockf|wait(3|4|id)|WNOHANG",
    "signal": r"SIG(?!(INT|TERM|ABRT|FPE|ILL|SEGV)$)[A-Z]\w*|alarm|pause|setitimer|pthread_\w+|sig(wait|interrupt)\w*",
    "select": r"e?poll",
    "socket": r"AF_UNIX",
}
"""For each module, a pattern of the names that it lacks on macOS or Windows."""
MISSING_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
POSIX_KEYWORDS = {"pass_fds", "preexec_fn", "process_group", "start_new_session"}
# Libraries choose their calls by `sys.platform`, so they still see the names.
SITECUSTOMIZE = f"""
import importlib, re, sys, types, warnings

patterns = {{module: re.compile(pattern) for module, pattern in {MISSING_NAMES!r}.items()}}

class RestrictedModule(types.ModuleType):
    def __getattribute__(self, name):
        is_missing = patterns[super().__getattribute__("__name__")].fullmatch(name)
        if is_missing and sys._getframe(1).f_globals.get("__name__", "").startswith("lit_wm."):
            raise AttributeError(name)
        return super().__getattribute__(name)

for module in patterns:
    importlib.import_module(module).__class__ = RestrictedModule
warnings.filterwarnings("ignore", category=EncodingWarning)
warnings.filterwarnings("error", category=EncodingWarning, module="lit_wm")
"""


@pytest.fixture
def restricted_env(tmp_path):
    """Variables under which lit_wm, in every process, has no `MISSING_NAMES`, no default encoding and ASCII output."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SITECUSTOMIZE, encoding="utf-8")
    return {"PYTHONPATH": str(tmp_path / "site"), "PYTHONWARNDEFAULTENCODING": "1", "PYTHONIOENCODING": "ascii"}


@pytest.mark.parametrize(
    ("statement", "error"),
    [("os.sched_getaffinity(0)", "AttributeError"), ("open(os.devnull)", "EncodingWarning")],
)
def test_restricted_env_rejects_non_portable_call(restricted_env, statement, error):
    code = f"import os; __name__ = 'lit_wm.example'; {statement}"
    assert error in run_cli(code, launcher=[sys.executable, "-c"], env=restricted_env, ok=False).stderr


def test_fit_and_test_run_without_posix_names(restricted_env, tmp_path):
    log = run_fit(run_dir := tmp_path / "実験", "--data.replay_storage", "disk", env=restricted_env).stderr
    assert "(disk)" in log and "Traceback" not in log and read_checkpoint(run_dir)["trained_steps"] == 300
    assert r" \xb1 " in run_cli("test", "--run_dir", run_dir, env=restricted_env).stdout


def test_doctor_runs_without_posix_names(restricted_env):
    assert "frames a second" in run_cli("doctor", env=restricted_env).stdout


@pytest.mark.slow
def test_parallel_sweep_runs_without_posix_names(restricted_env, tmp_path):
    flags = ["--configs", TINY[1], "--methods", "Dreamer+", "--seeds", 2, "--parallel", 2, "--env_steps", 100]
    run_cli("sweep", *flags, "--out", tmp_path / "runs", env=restricted_env)
    assert [path.read_bytes().count(b"Finished") for path in tmp_path.rglob("seed*.log")] == [1, 1]


def is_non_portable(node):
    match node:
        case ast.Attribute(value=ast.Name(module), attr=name):
            return is_missing_name(module, name)
        case ast.ImportFrom(module=module, names=aliases):
            return module in MISSING_MODULES or any(is_missing_name(module, alias.name) for alias in aliases)
        case ast.Import(names=aliases):
            return any(alias.name in MISSING_MODULES for alias in aliases)
    return isinstance(node, ast.keyword) and node.arg in POSIX_KEYWORDS


def is_missing_name(module, name):
    return module in MISSING_NAMES and re.fullmatch(MISSING_NAMES[module], name)


def test_source_uses_no_posix_names():
    paths = (ROOT / "lit_wm").rglob("*.py", recurse_symlinks=True)
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    assert [f"{path}:{node.lineno}" for path, node in nodes if is_non_portable(node)] == []


@pytest.mark.parametrize("has_fallocate", [True, False])
def test_replay_file_is_allocated_or_fails_on_full_disk(tmp_path, monkeypatch, has_fallocate):
    if not has_fallocate:
        monkeypatch.delattr("os.posix_fallocate", raising=False)
    resource = pytest.importorskip("resource")
    allocate = placement.select_storage_backend(5000, "disk", torch.device("cpu"), tmp_path, 1).allocate
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        assert allocate((1024,), torch.float32).add_(2).sum() == 2048
        with pytest.raises(LitWMError, match="Could not allocate the replay file"):
            allocate((5000,), torch.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_atomic_write_retries_while_target_is_open(tmp_path, monkeypatch):
    replace, errors = Path.replace, [PermissionError(), PermissionError()]

    def replace_after_errors(source, target):
        if errors:
            raise errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_after_errors)
    with open_atomic_file(tmp_path / "last.ckpt") as file:
        file.write(b"weights")
    assert (tmp_path / "last.ckpt").read_bytes() == b"weights" and not errors


def test_stop_signal_does_not_kill_child_on_windows(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as process:
        monkeypatch.setattr(sys, "platform", "win32")
        send_stop_signal(process, signal.SIGTERM)
        monkeypatch.undo()
    assert process.returncode == 0


def test_trainers_use_cpu_where_mps_is_available(tmp_path, monkeypatch):
    for package in ("fabric", "pytorch"):
        monkeypatch.setattr(f"lightning.{package}.accelerators.MPSAccelerator.is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert make_trainer(tmp_path / "unused").strategy.root_device.type == "cpu"
    settings = load_settings(TINY[1], module=Dreamer)
    data = OnlineDataModule(**settings["data"] | {"env_steps": 100, "run_dir": tmp_path / "run"})
    trainer = L.Trainer(max_epochs=-1, callbacks=[Evaluation(200, 1)], default_root_dir=tmp_path)
    assert trainer.strategy.root_device.type == "mps"
    trainer.fit(Dreamer(data.spec, **settings["model"]), data)
    assert trainer.strategy.root_device.type == "cpu" and read_checkpoint(tmp_path / "run")["trained_steps"] == 100


def test_ranks_use_gloo_without_nccl(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert make_trainer(tmp_path, accelerator="cpu", devices=2).strategy.process_group_backend == "gloo"


def test_sweep_directory_has_no_colon_unless_it_exists(tmp_path):
    (tmp_path / "cart.yaml").write_text("module: SCMA\ndata: {task: 'gym:CartPole-v1'}", encoding="utf-8")
    cells = make_cells([str(tmp_path / "cart.yaml")], None)
    for name in ("gym_CartPole-v1", "gym:CartPole-v1"):
        ((agent_command, _),) = plan_jobs(cells, [0], tmp_path, None, [])
        assert Path(agent_command[-1]) == tmp_path / name / "pretrained_dreamer" / "seed0"
        (tmp_path / "gym:CartPole-v1" / "pretrained_dreamer").mkdir(parents=True, exist_ok=True)


@pytest.mark.parametrize("path", [r"C:\Users\ada\clips", r"\\server\ada\clips", "/home/ada/clips"])
def test_shared_result_hides_directories_of_any_platform(path):
    assert re.fullmatch(r"clips-[0-9a-f]{6}", strip_directories(path))
