"""The run directory: its saved settings, the changes allowed on resume, and its write lock."""

import re
import secrets
from collections.abc import Iterable
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import yaml

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import open_atomic_file
from lit_wm.runs.checkpoints import PRETRAINED_DIRECTORY, get_checkpoint_path
from lit_wm.settings.files import CONFIG_VERSION, Settings, flatten_settings, read_config, read_yaml

LAUNCH_SETTINGS = ("env_steps", "trainer.*", "evaluation.*", "checkpoints.*")
"""Patterns of the settings that control a run's duration, execution and monitoring, not what it learns."""
INPUT_PATH_SETTINGS = (
    *("data.videos", "data.motion", "data.episodes", "data.prefill_episodes"),
    *("model.pretrained", "init_from"),
)
OUTPUT_NAMES = (
    *("config.yaml", "checkpoints", "episodes", "sample", PRETRAINED_DIRECTORY),
    *("launches.json", "test.json", "test.mp4", "tests"),
)


class Change(NamedTuple):
    setting: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.setting} from {self.old} to {self.new}"

    def matches_any(self, patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(self.setting, pattern) for pattern in patterns)


def make_run_dir_name(parent: Path, module: str, task: str) -> Path:
    name = re.sub(r"\W", "_", f"{module}_{task}".lower())
    return parent / f"{name}_{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def is_run_directory(directory: Path) -> bool:
    return (path := directory / "config.yaml").is_file() and {"format_version", "module"} <= set(read_yaml(path))


def has_checkpoint(run_dir: Path) -> bool:
    return any(get_checkpoint_path(run_dir).parent.glob("*.ckpt"))


def read_saved_settings(run_dir: Path) -> Settings | None:
    """Return the settings saved in `run_dir`, or None for a new run. Raise if that would overwrite other files."""
    if run_dir.exists() and not run_dir.is_dir():
        raise LitWMError(f"--run_dir {run_dir} is a file.")
    if is_run_directory(run_dir):
        return read_config(run_dir / "config.yaml")
    for name in OUTPUT_NAMES:
        if (run_dir / name).exists() or (run_dir / name).is_symlink():
            raise LitWMError(f"{run_dir} holds {name}, but no config.yaml of a lit_wm run. Choose another --run_dir.")
    return None


def save_settings(run_dir: Path, settings: Settings) -> None:
    with open_atomic_file(run_dir / "config.yaml") as file:
        versioned = {"format_version": CONFIG_VERSION} | settings
        yaml.safe_dump(versioned, file, encoding="utf-8", allow_unicode=True, sort_keys=False)


def check_setting_changes(saved: Settings | None, settings: Settings, adjustable: Iterable[str]) -> list[Change]:
    """Return the changes from `saved` to `settings`. Raise unless each is a launch setting or in `adjustable`."""
    if saved is None:
        return []
    if bool(saved["data"].get("episodes")) != bool(settings["data"].get("episodes")):
        raise LitWMError("An existing run cannot change between recordings and a simulator. Choose another --run_dir.")
    old, new = flatten_settings(saved), flatten_settings(settings)
    patterns = [*LAUNCH_SETTINGS, "relabelling.*", *adjustable]
    # Outside these prefixes, a key on only one side results from a different release, not from a user's change.
    keys = [key for key in old | new if (key in old and key in new) or key.startswith(("data.env_kwargs.", "init_"))]
    changes = [Change(key, old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)]
    if rejected := [str(change) for change in changes if not change.matches_any(patterns)]:
        raise LitWMError(f"An existing run cannot change {'; '.join(rejected)}. Choose another --run_dir.")
    return changes


def check_paths_disjoint(run_dir: Path, settings: Settings, saved: Settings | None) -> None:
    """Raise if an input path in `settings` that differs from `saved` contains `run_dir` or lies inside it."""
    flat, saved_flat, output_path = flatten_settings(settings), flatten_settings(saved or {}), run_dir.resolve()
    for name in (name for name in INPUT_PATH_SETTINGS if flat.get(name) not in (None, saved_flat.get(name))):
        path = Path(flat[name]).expanduser().resolve()
        if path.is_relative_to(output_path) or output_path.is_relative_to(path):
            raise LitWMError(f"{name} {path} and the run directory {output_path} overlap. Choose another --run_dir.")


def lock_run_directory(run_dir: Path) -> filelock.BaseFileLock:
    """Return the acquired lock of `run_dir`. The OS releases it when the process exits, so it is never stale."""
    lock = filelock.FileLock(run_dir / ".lock", blocking=False)
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise LitWMError(f"Another process is writing the run in {run_dir}.") from error
    except OSError as error:
        raise LitWMError(f"Cannot write to {run_dir}: {error.strerror}.") from error
    return lock
