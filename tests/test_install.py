"""The installed package trains and tests outside the checkout. The git method installs the last commit."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from helpers import ROOT, read_final_scalars, run_cli
from test_python_page import extract_page_script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["wheel", "git"])
def test_installed_package_runs_fit_and_test(tmp_path, method):
    source, python, work_dir = f"git+file://{ROOT}", tmp_path / "env" / "bin" / "python", tmp_path / "work"
    if method == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    # Pin PyTorch to the current version. All other dependencies come from the package's requirements.
    torch_requirement = f"torch=={version('torch').split('+')[0]}"
    subprocess.run([python, "-m", "pip", "install", "-q", torch_requirement, source], check=True)
    work_dir.mkdir()
    (work_dir / "callbacks.py").write_text("raise ImportError('imported the user file')")
    options = {"launcher": [python, "-m", "lit_wm"], "cwd": work_dir, "env": {"PYTHONPATH": ""}}
    assert "pip install --no-deps dm_control" in run_cli("doctor", ok=False, **options).stderr
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "dm_control"], check=True)
    run_cli("fit", "--config", "ad3_cheetah_as", "--config", "smoke", "--run_dir", "run", **options)
    run_cli("test", "--run_dir", "run", **options)
    (work_dir / "page.py").write_text(extract_page_script())
    run_cli("page.py", **options | {"launcher": [python]})
    assert read_final_scalars(work_dir / "run")["iag/relabelled_episodes"] == 2
    assert (work_dir / "run" / "test.mp4").exists()
