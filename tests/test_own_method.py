"""A user's class in `sweep`, a grid of values, and the Optuna example of docs/reports.md."""

import ast
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import ROOT, TINY, read_final_scalars, run_cli

from lit_wm.cli.app import App
from lit_wm.reporting.grid import name_grid_point
from lit_wm.reporting.published import get_setup
from lit_wm.settings.files import flatten_settings, read_config

USER_FILE = """
from lit_wm import SCMA, Dreamer

class MyMethod(Dreamer):
    def __init__(self, env, effort_weight: float = 1.0, **kwargs):
        super().__init__(env, **kwargs)

class MyAdapter(SCMA): ...

class Mymethod(Dreamer): ...
"""


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    (tmp_path / "my_file.py").write_text(USER_FILE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_file", None)


def list_commands(run_main, arguments):
    """Return the arguments of each planned command, from its name on."""
    lines = run_main("sweep", *shlex.split(arguments), "--seeds", 1, "--list").splitlines()
    return [shlex.split(line)[4:] for line in lines if " python -m lit_wm " in line]


def list_flag_values(commands, *flags):
    return [tuple(dict(pairwise(command)).get(flag) for flag in flags) for command in commands]


@pytest.mark.usefixtures("user_file")
def test_user_class_and_r2dreamer_run_in_every_column_of_a_table(run_main):
    commands = list_commands(run_main, "--table ad3 --methods AD3+ R2Dreamer my_file.MyMethod")
    setups = [get_setup(flatten_settings(App("fit", command[1:]).get_settings())) for command in commands[1::8]]
    assert [setup.method for setup in setups] == ["AD3+", "R2Dreamer+", "my_file.MyMethod"]
    assert {setup.environment for setup in setups} == {"cheetah_run + shifted_agent"}
    assert len({command[-1] for command in commands}) == len(commands) == 24


@pytest.mark.usefixtures("user_file")
def test_only_subclasses_of_scma_adapt_the_shared_agent_and_transfer(run_main):
    commands = list_commands(run_main, "--table scma_transfer --methods SCMA+ my_file.MyAdapter my_file.MyMethod")
    agent = "runs/sweep/walker_walk/pretrained_dreamer/seed0"
    fits = [command for command in commands if command[0] == "fit" and "walker_walk" in command[-1]]
    expected = [("Dreamer", None), ("SCMA", agent), ("my_file.MyAdapter", agent), ("my_file.MyMethod", None)]
    assert list_flag_values(fits, "--module", "--model.pretrained") == expected
    assert [command[0] for command in commands].count("test") == 4


@pytest.mark.usefixtures("user_file")
def test_grid_varies_only_the_settings_that_a_method_has(run_main):
    grid = "--grid model.effort_weight -1 1e-3 --grid data.batch_size 4 8"
    commands = list_commands(run_main, f"--configs ad3_cheetah_as --methods AD3+ my_file.MyMethod {grid}")
    expected = [("4", None), ("8", None), ("4", "-1"), ("4", "1e-3"), ("8", "-1"), ("8", "1e-3")]
    assert list_flag_values(commands, "--data.batch_size", "--model.effort_weight") == expected
    assert commands[-1][-1].endswith("my_file_mymethod/data.batch_size=8,model.effort_weight=1e-3/seed0")


def test_grid_shares_the_clean_agent_unless_its_environment_changes(run_main):
    grid = "--grid model.noisy_weight 0 1 --grid data.image_size 32 64"
    commands = list_commands(run_main, f"--configs scma_walker_walk_occlusion {grid}")
    assert list_flag_values(commands, "--module", "--data.image_size", "--model.noisy_weight") == [
        (module, size, weight)
        for size in ("32", "64")
        for module, weight in [("Dreamer", None), ("SCMA", "0"), ("SCMA", "1")]
    ]


def test_grid_directory_names_are_portable_and_distinct():
    names = [name_grid_point({"a": value}) for value in ["../b", "..:b", "B", "b", "c" * 300, "c" * 301]]
    assert len(set(names)) == 6 and all(re.fullmatch(r"[a-z0-9_.=-]{1,107}", name) for name in names)


@pytest.mark.usefixtures("user_file")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods Dreemer+", "Did you mean 'Dreamer+'"),
        ("--methods my_file.Absent", "Cannot import my_file.Absent"),
        ("--methods pathlib.Path", "must be a subclass"),
        ("--methods my_file.MyMethod my_file.Mymethod", "would share a run directory"),
        ("--grid model.kl_weight=1,2", "needs a setting and its values"),
        ("--grid model.kl_wieght 1 2", "Did you mean 'model.kl_weight'"),
        ("--grid env_steps 1 --grid env_steps 2", "twice"),
        ("--grid seed_everything 1 2", "does not accept --seed_everything"),
        ("--methods AD3 --grid model.kl_weight 1 2", "applies to no method"),
    ],
)
def test_sweep_explains_invalid_methods_and_grids(run_main, flags, message):
    assert message in run_main("sweep", "--configs", "ad3_cheetah_as", *flags.split(), "--list", ok=False)


def test_optuna_example_returns_its_best_run(tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "reports.md").read_text(), re.DOTALL)
    (tmp_path / "search.py").write_text(script)
    last_line = run_cli("search.py", launcher=[sys.executable], cwd=tmp_path).stdout.splitlines()[-1]
    parameters, _, best_value = last_line.rpartition(" ")
    scores = {
        read_config(run_dir / "config.yaml")["model"]["model_lr"]: read_final_scalars(run_dir)["eval/return"]
        for run_dir in tmp_path.glob("runs/search/[0-9]")
    }
    assert len(scores) == 2
    assert scores[ast.literal_eval(parameters)["model_lr"]] == max(scores.values()) == pytest.approx(float(best_value))


@pytest.mark.slow
@pytest.mark.usefixtures("user_file")
def test_user_class_goes_from_sweep_to_a_compiled_latex_table(run_main, tmp_path):
    flags = ["--configs", TINY[1], "--methods", "Dreamer+", "my_file.MyMethod", "--grid", "model.effort_weight", 1, 2]
    run_cli("sweep", *flags, "--seeds", 1, "--env_steps", 100, "--out", "runs", cwd=tmp_path)
    name = r"[β] *`é` 5% & #1 $x_^~$ <|> \undefined{ --"
    run_main("report", "runs", "--rename", "my_file.MyMethod (effort_weight 2.0)", name, "--out", "full.tex")
    run_main("report", "runs", "--table", "ad3", "--compact", "--out", "compact.tex")
    run_main("report", ROOT / "benchmarks" / "results" / "distractors", "--table", "ad3", "--out", "published.tex")
    table = Path("full.tex").read_text(encoding="utf-8")
    assert r"& my\_file.MyMethod (effort\_weight 1.0) &" in table and "& Dreamer+ &" in table and r"\textbf{" in table
    body = r"\input{full.tex} \input{compact.tex} \input{published.tex}"
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert process.returncode == 0 and "Output written on paper.pdf" in process.stdout, process.stdout
