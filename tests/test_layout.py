import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT, run_cli

from lit_wm.cli.options import COMMANDS

PACKAGE = ROOT / "lit_wm"
SUBPACKAGES = [path for path in PACKAGE.iterdir() if not path.name.startswith("_")]


def iterate_imports(subpackage):
    for path in subpackage.rglob("*.py") if subpackage.is_dir() else [subpackage]:
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_subpackage_imports_are_acyclic_and_layered():
    dependencies = {
        path.stem: {name.split(".")[1] for name in iterate_imports(path) if name.startswith("lit_wm.")} - {path.stem}
        for path in SUBPACKAGES
    }
    order = list(TopologicalSorter(dependencies).static_order())  # Raises CycleError on an import cycle.
    assert order.index("datamodules") < order.index("callbacks") < order.index("modules") < order.index("cli")
    assert not [name for name in iterate_imports(PACKAGE / "networks") if name.startswith("lightning")]


def test_each_callbacks_module_defines_a_callback():
    for path in (ROOT / "callbacks").glob("[!_]*.py"):
        bases = [base.id for node in ast.parse(path.read_text()).body for base in getattr(node, "bases", [])]
        assert {"Callback", "Checkpoint", "ProgressBar"} & set(bases), path


def test_simulator_pool_does_not_import_torch():
    code = "import sys, lit_wm.envs.pool; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_does_not_import_torch(command):
    result = run_cli(command, "--help", launcher=[sys.executable, "-X", "importtime", "-m", "lit_wm"])
    assert len(result.stdout.splitlines()) <= 48 and " torch" not in result.stderr


def test_help_all_lists_module_settings():
    assert "--model.warm_start_updates" in run_cli("fit", "--module", "SCMA", "--help_all").stdout
