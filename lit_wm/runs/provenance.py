"""The launch history of a run: the commit and the hardware of each launch, and the changes of settings."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import open_atomic_file

FILE_NAME, FORMAT_VERSION = "launches.json", 3
REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def describe_launch(device: torch.device, rank_count: int = 1) -> dict[str, Any]:
    gpus = f"{rank_count} x {torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    cores = f"{os.process_cpu_count()} cores of {torch.cpu.get_capabilities().get('cpu_name', 'an unknown CPU')}"
    return {"hardware": gpus + cores, "torch": str(torch.__version__), "commit": _get_commit()}


def _get_commit() -> str | None:
    """Return the commit of lit_wm, or None if it is not recorded, as in a wheel."""
    if (REPOSITORY_ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True).stdout.decode().strip() or None
    origin = next((package.read_text("direct_url.json") for package in distributions(name="lit-wm")), None)
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def read_launch_history(run_dir: Path) -> dict[str, Any]:
    """Return the `run_id`, the `launches` and the `changes` of the run in `run_dir`."""
    path = run_dir / FILE_NAME
    try:
        saved = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise LitWMError(f"{path} is corrupt ({error}).") from error
    if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise LitWMError(f"{path} has format {saved['format_version']}. Upgrade lit_wm to read it.")
    return {"run_id": saved.get("run_id"), "launches": saved.get("launches", []), "changes": saved.get("changes", [])}


def belongs_to_run(run_id: str | None, run_dir: Path) -> bool:
    """Return whether `run_id` is that of the run in `run_dir`. Any id passes if that run has no launch on record."""
    history = read_launch_history(run_dir)
    return not history["launches"] or history["run_id"] == run_id


def record_launch(run_dir: Path, run_id: str | None, launch: dict[str, Any], changes: Iterable[dict] = ()) -> None:
    saved = read_launch_history(run_dir)
    if saved["launches"] and saved["run_id"] != run_id:  # Those were attempts that saved nothing.
        saved["launches"] = []
    saved["run_id"] = run_id
    saved["launches"] += [launch] if launch not in saved["launches"] else []
    saved["changes"] += changes
    with open_atomic_file(run_dir / FILE_NAME) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION} | saved, indent=1).encode())
