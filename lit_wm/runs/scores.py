"""Saves the results of `test`: each as a numbered file in `tests/`, and the latest also as `test.json`."""

import json
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from lit_wm.common.files import open_atomic_file

FORMAT_VERSION = 1


def save_test_result(run_dir: Path, result: dict[str, Any]) -> Path:
    latest_path, directory = run_dir / "test.json", run_dir / "tests"
    contents = json.dumps({"format_version": FORMAT_VERSION} | result, indent=2).encode()
    with filelock.FileLock(run_dir / ".test.lock"):
        # Archive a test.json from an earlier release, which wrote no numbered files.
        archived_contents = map(Path.read_bytes, directory.glob("*.json"))
        if latest_path.exists() and latest_path.read_bytes() not in archived_contents:
            _write_numbered_file(directory, latest_path.read_bytes())
        numbered_path = _write_numbered_file(directory, contents)
        with open_atomic_file(latest_path) as file:
            file.write(contents)
    return numbered_path


def _write_numbered_file(directory: Path, contents: bytes) -> Path:
    path = next(path for number in count(1) if not (path := directory / f"{number:04d}.json").exists())
    with open_atomic_file(path) as file:
        file.write(contents)
    return path
