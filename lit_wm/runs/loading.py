"""Rebuilds a module from a checkpoint."""

from os import PathLike
from pathlib import Path
from typing import Any

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvSpec
from lit_wm.runs.checkpoints import get_checkpoint_path, load_checkpoint, load_weights, read_model_config
from lit_wm.runs.packed import find_run, get_shipped_directory, list_shipped_names, read_metadata
from lit_wm.settings.constructors import MODULES, build_from_settings, find_module, get_class_path


def load_module(run_dir: str | PathLike, checkpoint: str = "last", **objects: Any) -> Any:
    """Return the trained module of `run_dir` on the CPU, without a simulator. `objects` override its keywords.

    `run_dir` may also be the name of a pretrained model.
    """
    return from_checkpoint(get_checkpoint_path(find_run(run_dir), checkpoint), None, objects)


def load_pretrained(name: str) -> Any:
    """Return the module of the pretrained model `name` that ships with lit_wm, on the CPU."""
    return load_module(get_shipped_directory(name))


def list_pretrained() -> dict[str, float]:
    """Return the mean return of each pretrained model that ships with lit_wm, by name."""
    return {name: read_metadata(get_shipped_directory(name))["score"]["mean"] for name in list_shipped_names()}


def from_checkpoint(path: Path, expected_class: type | None, overrides: dict[str, Any]) -> Any:
    checkpoint = load_checkpoint(path)
    model_config = read_model_config(checkpoint, path)
    # The stored path of a custom class may be stale, so `expected_class` is used as given.
    builtin_names = (*MODULES, "Learner", "TwoBranches")
    is_custom_class = expected_class is not None and get_class_path(expected_class) not in builtin_names
    module_class: Any = expected_class if is_custom_class else find_module(model_config["module"])
    if expected_class is not None and not issubclass(module_class, expected_class):
        raise LitWMError(f"The checkpoint {path} holds {model_config['module']}, not {expected_class.__name__}.")
    module = _rebuild_module(module_class, model_config, overrides)
    load_weights(module, checkpoint, path)
    return module


def _rebuild_module(module_class: Any, model_config: dict[str, Any], overrides: dict[str, Any]) -> Any:
    objects: dict[str, Any] = {"env": EnvSpec(**model_config["env"])}
    if (base := model_config["base"]) and module_class.base_argument not in overrides:
        objects[module_class.base_argument] = _rebuild_module(find_module(base["module"]), base, {})
    return build_from_settings(module_class, model_config["settings"], **objects | overrides)
