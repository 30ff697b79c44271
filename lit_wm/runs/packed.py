"""Packed models, which are read-only directories of weights without a run's state, and the names of the shipped ones.

A packed model holds `config.yaml`, `WEIGHTS_NAME` and `METADATA_NAME`. The shipped ones are in `SHIPPED_DIRECTORY`.
"""

import json
import logging
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import compute_content_id

log = logging.getLogger("lit_wm")
FORMAT_VERSION = 1
WEIGHTS_NAME, METADATA_NAME = "weights.safetensors", "lit_wm_model.json"
SHIPPED_DIRECTORY = Path(__file__).resolve().parents[1] / "pretrained_models"


def is_packed_model(directory: Path) -> bool:
    return (directory / METADATA_NAME).is_file()


def list_shipped_names() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED_DIRECTORY.glob(f"[!.]*/{METADATA_NAME}"))


def describe_shipped_names() -> str:
    return f"The pretrained models are: {', '.join(list_shipped_names())}."


def get_shipped_directory(name: str) -> Path:
    if name not in list_shipped_names():
        raise LitWMError(f"Unknown pretrained model {name!r}. {describe_shipped_names()}")
    return SHIPPED_DIRECTORY / name


def resolve_run(source: str | PathLike) -> Path:
    """Return the path of `source`, which is a path or a shipped model's name. An existing path takes precedence."""
    path = Path(source).expanduser()
    if str(source) in list_shipped_names():
        if not path.exists():
            return SHIPPED_DIRECTORY / path
        _warn_name_shadowed(path.absolute())
    return path


@cache  # One command resolves a name several times.
def _warn_name_shadowed(path: Path) -> None:
    log.warning("Using %s, not the pretrained model %s. To use that model, rename this path.", path, path.name)


def find_run(source: str | PathLike, setting: str = "") -> Path:
    """Return `resolve_run(source)`. Raise LitWMError, naming `setting`, if that path does not exist."""
    if not (path := resolve_run(source)).exists():
        problem = f"{setting} {source} is not a run directory or a pretrained model.".lstrip()
        raise LitWMError(f"{problem} {describe_shipped_names()}")
    return path


def to_run_reference(source: str | PathLike) -> str:
    """Return `source` as config.yaml stores it: a shipped model's name, or else an absolute path."""
    path = resolve_run(source).resolve()
    return path.name if path.parent == SHIPPED_DIRECTORY else str(path)


def resolve_run_reference(reference: str) -> Path:
    """Return the path of a result of `to_run_reference`, whatever the working directory holds."""
    return SHIPPED_DIRECTORY / reference if reference in list_shipped_names() else Path(reference)


def check_not_packed(run_dir: Path) -> None:
    if is_packed_model(run_dir) or run_dir.resolve().is_relative_to(SHIPPED_DIRECTORY):
        raise LitWMError(f"run_dir {run_dir} is read-only, as pretrained models are. To train one, use init_from.")


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the `score`, the `base` model and the `checkpoint` entries of the packed model in `directory`."""
    path = directory / METADATA_NAME
    try:
        metadata = json.loads(path.read_bytes())
        if (version := metadata["format_version"]) > FORMAT_VERSION:
            raise LitWMError(f"{path} has format {version}. Upgrade lit_wm to read it.")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise LitWMError(f"{path} is missing or corrupt ({error}).") from error
    return metadata


def read_packed_checkpoint(directory: Path) -> dict[str, Any]:
    """Return the packed model in `directory` as a checkpoint, with the weights of its base model if it has one."""
    metadata, path = read_metadata(directory), directory / WEIGHTS_NAME
    try:
        state = load_file(path)
    except (OSError, SafetensorError) as error:
        raise LitWMError(f"{path} is missing or corrupt ({error}).") from error
    if base := metadata["base"]:
        base_directory = get_shipped_directory(base["name"])
        base_state = read_packed_checkpoint(base_directory)["state_dict"]
        if compute_content_id([base_directory / WEIGHTS_NAME]) != base["content_id"]:
            raise LitWMError(f"{directory.name} was packed for other weights of {base['name']} than the shipped ones.")
        state |= {base["prefix"] + key: tensor for key, tensor in base_state.items()}
    return metadata["checkpoint"] | {"state_dict": state}
