"""The result of one run, read from its run directory or from a JSON result file."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from math import inf
from operator import itemgetter
from pathlib import Path, PureWindowsPath
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import has_run_layout, open_atomic_file
from lit_wm.common.seeding import derive_seed
from lit_wm.runs.checkpoints import PRETRAINED_DIRECTORY, get_checkpoint_path, load_checkpoint
from lit_wm.runs.provenance import read_launch_history
from lit_wm.runs.run_directory import INPUT_PATH_SETTINGS
from lit_wm.settings.files import Settings, flatten_settings, read_config
from lit_wm.settings.migrations import find_missing_settings

FORMAT_KEY, FORMAT_VERSION = "lit_wm_result_version", 3
SAVED_TAG_PREFIXES = (
    *("eval/", "val/", "separation/", "denoising/", "train/return", "train/seconds"),
    *("iag/codes", "iag/shuffled_codes", "iag/twin_action"),
)

Curve = list[tuple[int, float]]


@dataclass
class Result:
    config: Settings
    """The flattened settings. Those of the pretrained run have the prefix `pretrained.`."""
    launches: list[dict[str, Any]]
    """The commit and hardware of each launch."""
    curves: dict[str, Curve]
    changed: list[str] = field(default_factory=list)
    """The settings that changed during the run. In `config`, each holds its whole history as text."""

    def to_shareable(self) -> Result:
        """Return a copy with only the reported curves, rounded, and without local paths."""
        curves = {
            tag: [(step, float(f"{value:.5g}")) for step, value in curve]
            for tag, curve in self.curves.items()
            if tag.startswith(SAVED_TAG_PREFIXES)
        }
        config = {
            key: strip_directories(value)
            for key, value in self.config.items()
            if not key.startswith("trainer.") or key.endswith(("precision", "devices", "num_nodes"))
        }
        return replace(self, config=config, curves=curves)

    def save_json(self, path: Path) -> None:
        fields = {FORMAT_KEY: FORMAT_VERSION} | asdict(self.to_shareable())
        with open_atomic_file(path) as file:
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
            file.write(f"{{\n{lines}\n}}\n".encode())

    def extends_file(self, path: Path) -> bool:
        """Return whether every curve of the result file `path` is a prefix of the same curve of this result."""
        try:
            saved, curves = _parse_result(path, path.read_bytes()), self.to_shareable().curves
        except LitWMError:
            return False
        return all(list(map(tuple, curve)) == curves.get(tag, [])[: len(curve)] for tag, curve in saved.curves.items())


def strip_directories(value: Any) -> Any:
    """Return `value`, with an absolute path reduced to its base name and a hash, since it can identify its user."""
    is_path = isinstance(value, str) and PureWindowsPath(value).root  # This class also parses POSIX paths.
    return f"{PureWindowsPath(value).name}-{derive_seed(value) % 16**6:06x}" if is_path else value


def read_curves(run_dir: Path) -> dict[str, Curve]:
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0, "images": 1}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def find_results(path: Path) -> Iterator[tuple[Path, Result]]:
    """Yield the path and the result of each run directory or result file at or under `path`."""
    if has_run_layout(path):
        yield path, _read_run(path)
    elif path.is_dir():
        for entry in sorted(path.glob("[!.]*")):
            yield from find_results(entry)
    elif path.suffix == ".json" and FORMAT_KEY.encode() in (contents := path.read_bytes()):
        yield path, _parse_result(path, contents)


def _read_run(run_dir: Path) -> Result:
    config, history = flatten_settings(read_config(run_dir / "config.yaml")), read_launch_history(run_dir)
    # An interrupted launch logs past its checkpoint, so later points and changes are discarded.
    steps = (load_checkpoint(path)["trained_steps"] or 0) if (path := get_checkpoint_path(run_dir)).exists() else inf
    curves = {tag: [point for point in curve if point[0] <= steps] for tag, curve in read_curves(run_dir).items()}
    changed = _format_setting_histories([change for change in history["changes"] if change["steps"] < steps])
    config |= {c["setting"]: c["old"] for c in reversed(history["changes"]) if c["steps"] >= steps} | changed
    if (source := run_dir / PRETRAINED_DIRECTORY / "config.yaml").exists():
        config |= flatten_settings(read_config(source), "pretrained.")
        config["pretrained.steps"] = load_checkpoint(get_checkpoint_path(source.parent))["trained_steps"]
    config |= _describe_identity(history["launches"])
    return Result(config, history["launches"], {tag: curve for tag, curve in curves.items() if curve}, list(changed))


def _describe_identity(launches: list[dict[str, Any]]) -> Settings:
    """Return the initial weights and the hashes of the user's source files over `launches`, as settings."""
    values: dict[str, list[str]] = {}
    for launch in launches:
        entries = {"initial_weights": launch.get("initial_weights")} | flatten_settings(
            launch.get("sources", {}), "source."
        )
        for key in filter(entries.get, entries):
            values.setdefault(key, []).append(str(entries[key]))
    return {key: ", then ".join(dict.fromkeys(history)) for key, history in values.items()}


def _format_setting_histories(changes: list[dict[str, Any]]) -> Settings:
    """Return the value history, as text, of each setting in `changes`. Input paths are skipped: their data is fixed."""
    values: dict[str, dict[int, Any]] = {}
    for change in (change for change in changes if change["setting"] not in INPUT_PATH_SETTINGS):
        values.setdefault(change["setting"], {0: change["old"]})[change["steps"]] = change["new"]
    phases = {key: [next(run) for _, run in groupby(history.items(), itemgetter(1))] for key, history in values.items()}
    return {
        key: ", then ".join(f"{value} from step {step}" if step else str(value) for step, value in history)
        for key, history in phases.items()
        if len(history) > 1
    }


def _parse_result(path: Path, contents: bytes) -> Result:
    try:
        fields = json.loads(contents)
        if (version := fields.pop(FORMAT_KEY)) > FORMAT_VERSION:
            raise LitWMError(f"The result {path} has format {version}. Upgrade lit_wm to read it.")
        fields["config"] |= find_missing_settings(fields["config"], version)
        return Result(**fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LitWMError(f"The result {path} is corrupt ({error}).") from error
