"""Loads checkpoints without running their code, and migrates those of earlier format versions."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lit_wm.common.errors import LitWMError
from lit_wm.envs.episode import compute_episode_id, compute_trajectory_id, list_episode_files, load_episode
from lit_wm.runs.packed import WEIGHTS_NAME, is_packed_model, read_packed_checkpoint
from lit_wm.settings.files import migrate_settings, read_config

Checkpoint = dict[str, Any]
FORMAT_KEY, FORMAT_VERSION = "lit_wm_format_version", 3
DATA_STATE = "lit_wm_data"
PRETRAINED_DIRECTORY = "pretrained"


def get_checkpoint_path(run_dir: Path, name: str = "last") -> Path:
    """Return the file of the checkpoint `name`. A packed model has one file for every `name`."""
    return run_dir / WEIGHTS_NAME if is_packed_model(run_dir) else run_dir / "checkpoints" / f"{name}.ckpt"


def load_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_packed_checkpoint(path.parent) if path.name == WEIGHTS_NAME else _read_checkpoint_file(path)
    if (version := checkpoint[FORMAT_KEY]) > FORMAT_VERSION:
        raise LitWMError(f"The checkpoint {path} has format {version}. Upgrade lit_wm to read it.")
    migrate_checkpoint(checkpoint)
    return checkpoint


def _read_checkpoint_file(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums.
            if archive.testzip():
                raise zipfile.BadZipFile("checksum mismatch")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if FORMAT_KEY not in checkpoint:
            raise KeyError(FORMAT_KEY)
    except Exception as error:
        best_path = path.with_name("best.ckpt")
        remedy = f" To recover, copy {best_path} over it." if best_path != path and best_path.exists() else ""
        raise LitWMError(f"The checkpoint {path} is missing, corrupt or not a lit_wm checkpoint.{remedy}") from error
    return checkpoint


def get_data_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the datamodule state in `checkpoint`, which Lightning keys by class name. A pretrained copy has none."""
    return checkpoint.get(checkpoint.get(DATA_STATE), {})  # type: ignore[arg-type]


def read_model_config(checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    """Return the model config in `checkpoint`. For format version 1, read it from the run directory of `path`."""
    if "description" in checkpoint:
        return checkpoint["description"]
    run_dir = path.resolve().parents[1]
    config, base = read_config(run_dir / "config.yaml"), None
    if config["model"].pop("pretrained", None):
        source = get_checkpoint_path(run_dir / PRETRAINED_DIRECTORY)
        base = read_model_config(load_checkpoint(source), source)
    return {"module": config["module"], "env": checkpoint["env"], "settings": config["model"], "base": base}


def migrate_checkpoint(checkpoint: Checkpoint) -> None:
    """Migrate `checkpoint` from an earlier format version to the current one, in place."""
    if (version := checkpoint.get(FORMAT_KEY, FORMAT_VERSION)) == 1:
        _migrate_version_1(checkpoint)
    if version < FORMAT_VERSION:
        checkpoint[FORMAT_KEY], description = FORMAT_VERSION, checkpoint.get("description")
        while description:
            migrate_settings({"model": description["settings"]}, version)
            description = description["base"]


def _migrate_version_1(checkpoint: Checkpoint) -> None:
    datamodule_name = "OfflineDataModule" if "OfflineDataModule" in checkpoint else "OnlineDataModule"
    steps = checkpoint.get(datamodule_name, {}).get("steps")
    checkpoint.update({DATA_STATE: datamodule_name, "trained_steps": steps, "trained_on": []})
    # Version 1 has unnamed parameter groups. Only the IAG's need names, since a disabled head shifts their indices.
    for prefix, optimizer in zip(["", "iag."], checkpoint.get("optimizer_states", []), strict=False):
        keys = [key.removeprefix(prefix) for key in checkpoint["state_dict"] if key.startswith(prefix)]
        names = [name for name in dict.fromkeys(key.split(".")[0] for key in keys) if name != "frozen"]
        if "taid" in names:
            for group, name in zip(optimizer["param_groups"], names, strict=True):
                group["name"] = name


def load_weights(module: Any, checkpoint: Checkpoint, path: Path) -> None:
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:300]
        raise LitWMError(f"The model settings do not match the weights in {path}: {reason}") from error
    module.on_load_checkpoint(checkpoint)
    module.trained_on |= find_unlisted_episode_ids(checkpoint, path)


def find_unlisted_episode_ids(checkpoint: Checkpoint, path: Path) -> set[str]:
    """Return the ids of the episodes in the run of `path`, if `checkpoint` predates their listing in `trained_on`."""
    state, ids = get_data_state(checkpoint), set()
    for file in list_episode_files(path.resolve().parents[1] / "episodes") if state and "run_id" not in state else []:
        with suppress(LitWMError, KeyError):  # A corrupt episode cannot be scored either.
            ids.add(
                compute_trajectory_id(load_episode(file, ["action"])["action"])
                or compute_episode_id(load_episode(file))
            )
    return ids
