import os
import shutil

import pytest
import torch
from helpers import ENVIRONMENT, run_fit
from hypothesis import settings

from lit_wm.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = ENVIRONMENT["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=hasattr(os, "sched_getscheduler"))
def scheduling_policy_guard():
    """Fail a test that changes the scheduling policy: two subprocesses that inherit real-time can freeze a machine."""
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    yield
    final_policy = os.sched_getscheduler(0)
    os.sched_setscheduler(0, policy, priority)
    assert final_policy == policy


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The run directory of three cycles of tiny AD3. It is shared, so tests that write must use `run_copy`."""
    run_dir = tmp_path_factory.mktemp("finished") / "run"
    run_fit(run_dir)
    return run_dir


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copié run")


@pytest.fixture(scope="session")
def tiny_pretrained(tmp_path_factory):
    """The run directory of a tiny Dreamer without distractors, too short to learn the task."""
    run_dir = tmp_path_factory.mktemp("pretrained") / "run"
    run_fit(run_dir, "--module", "Dreamer", "--data.distractors", "[]")
    return run_dir


@pytest.fixture
def run_main(tmp_path, monkeypatch, capfd):
    """A function that runs a command in this process, in an empty directory, and returns its stderr and stdout."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, ok=True):
        status, output = main(list(map(str, arguments))), "".join(capfd.readouterr()[::-1])
        assert ok is None or (status == 0) == ok, output
        return output

    return run_command


@pytest.fixture(scope="session")
def tiny_scma(tiny_pretrained, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("scma") / "run"
    run_fit(run_dir, "--module", "SCMA", "--model.pretrained", tiny_pretrained, "--env_steps", 100)
    return run_dir
