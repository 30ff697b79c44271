"""Resolves the precedence of settings sources, for the command line, `sweep` and `load_settings`."""

from functools import reduce
from os import PathLike
from typing import TYPE_CHECKING, NamedTuple

from lit_wm.callbacks import Checkpoints, Evaluation, Relabelling
from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import OfflineDataModule, OnlineDataModule, ReplayDataModule
from lit_wm.envs.config import is_custom_task
from lit_wm.runs.checkpoints import get_checkpoint_path
from lit_wm.runs.packed import resolve_run
from lit_wm.runs.pretrained import read_env_settings
from lit_wm.runs.run_directory import is_run_directory
from lit_wm.settings.constructors import find_module, get_class_path, parse_quoted_values
from lit_wm.settings.files import Settings, parse_scalar, read_config_stack
from lit_wm.settings.sources import (
    Source,
    drop_inapplicable_settings,
    drop_keys,
    find_last_setting,
    list_layers,
    merge_settings,
)

if TYPE_CHECKING:
    from lit_wm.modules import Learner

SECTIONS = ("data", "model", "relabelling", "evaluation", "checkpoints", "trainer")
INHERITED_SIZES = ("image_size", "action_repeat")
NO_IAG = "this module has no IAG"


class RunConfig(NamedTuple):
    module_class: type[Learner]
    data_class: type[ReplayDataModule]
    base_sources: list[Source]
    """The module's `run_defaults`, the saved config.yaml, and the pretrained run's environment."""
    user_sources: list[Source]
    """The applicable layers of the config files, and the flags. They override `base_sources`."""

    def merge_files(self) -> Settings:
        """Return the merged settings of all sources but flags, which only the command line's parser can read."""
        files = [source for source in self.base_sources + self.user_sources if isinstance(source, dict)]
        layers = [{key: v for key, v in file.items() if v is not None or key not in SECTIONS} for file in files]
        merged: Settings = reduce(merge_settings, layers, {section: {} for section in SECTIONS})
        return merged | {"module": get_class_path(self.module_class)}


def resolve_config(
    *sources: Source, saved: Settings | None = None, module_class: type[Learner] | None = None
) -> RunConfig:
    """Return the classes of a run and the sources of its settings, in order of priority.

    Args:
        sources: Config files and flags. Later ones take precedence, and constructor defaults fill the rest.
        saved: The config.yaml of the run that is resumed or tested.
        module_class: Overrides the `module` setting in `sources`.
    """
    previous = saved or {}
    module = module_class or find_module(str(find_last_setting([previous, *sources], "module") or "AD3"))
    if saved and module is not find_module(saved["module"]):
        raise LitWMError(f"An existing run cannot change module from {saved['module']} to {module.__name__}.")
    layers = [
        layer for source in sources for layer in (list_layers(source, module) if isinstance(source, dict) else [source])
    ]

    is_offline = find_last_setting([previous, *layers], "data.episodes") is not None
    if is_offline and find_last_setting(layers, "data.prefill_episodes") is not None:
        raise LitWMError("data.episodes (offline training) cannot be combined with data.prefill_episodes.")
    other_data_class = OnlineDataModule if is_offline else OfflineDataModule
    inapplicable_keys = [f"data.{name}" for name in other_data_class.list_exclusive_settings()]
    inherited = _get_inherited_settings(layers, saved, is_offline) if module.inherits_env else {}
    reason = "data.episodes is set, so no simulator runs" if is_offline else "data.episodes is not set"
    layers = drop_inapplicable_settings(layers, inapplicable_keys, reason, drop_flags=is_offline)
    if module.labeller is None:
        layers = drop_inapplicable_settings(layers, ["relabelling"], NO_IAG)
        inapplicable_keys.append("relabelling")

    # Only a flag overrides an inherited size, and of a saved trainer section only the loggers carry over.
    sizes = [f"data.{name}" for name in INHERITED_SIZES if name in inherited]
    bases = module.run_defaults, previous, {"data": inherited}
    base_sources: list[Source] = [drop_keys(base, ["trainer", *inapplicable_keys]) for base in bases]
    base_sources += [{"trainer": {"logger": logger}}] if (logger := previous.get("trainer", {}).get("logger")) else []
    user_sources = [drop_keys(layer, sizes) if isinstance(layer, dict) else layer for layer in layers]
    return RunConfig(module, OfflineDataModule if is_offline else OnlineDataModule, base_sources, user_sources)


def _get_inherited_settings(sources: list[Source], saved: Settings | None, is_offline: bool) -> Settings:
    """Return the `data` settings of the run that `sources` name as `model.pretrained`, or the `saved` sizes."""
    run_dir = resolve_run(str(find_last_setting(sources, "model.pretrained")))
    env = read_env_settings(run_dir) if is_run_directory(run_dir) and get_checkpoint_path(run_dir).exists() else {}
    if saved is not None:  # A test with another task's agent needs that agent's action repeat.
        sizes = {name: value for name, value in saved["data"].items() if name in INHERITED_SIZES}
        is_other_agent = "task" in env and "task" in saved["data"] and env["task"] != saved["data"]["task"]
        return sizes | ({"action_repeat": env["action_repeat"]} if is_other_agent else {})
    if is_offline and ("," not in env.get("observation_key", "") or find_last_setting(sources, "data.camera")):
        env.pop("observation_key", None)  # Recordings may have another name for the camera.
    task = find_last_setting(sources, "data.task")
    is_other_task = task is not None and (task != env["task"] if "task" in env else not is_custom_task(str(task)))
    return {name: value for name, value in env.items() if name in INHERITED_SIZES or not is_other_task}


def load_settings(
    *configs: str | PathLike,
    module: type[Learner] | None = None,
    episodes: str | None = None,
    pretrained: str | PathLike | None = None,
) -> dict[str, Settings]:
    """Return the keywords of each constructor, by section, from `configs` merged as `--config` merges them.

    Args:
        configs: Files, or the names of shipped configs and presets.
        module: The module's class. By default the one that `configs` name.
        episodes: With these recordings, the `data` keywords are those of an `OfflineDataModule`.
        pretrained: For SCMA, the run or pretrained model whose task and sizes the `data` keywords inherit.
    """
    sources = [file for config in configs for file in read_config_stack(str(config))]
    sources += [{"data": {"episodes": episodes}}] if episodes else []
    sources += [{"model": {"pretrained": str(pretrained)}}] if pretrained else []
    config = resolve_config(*sources, module_class=module)
    merged = config.merge_files()
    for cls in (config.data_class, config.module_class, Relabelling, Evaluation, Checkpoints):
        merged[cls.section] = parse_quoted_values(cls, merged[cls.section])
    if pretrained or not merged["model"].get("pretrained"):  # It is an argument of `from_run`, and not a keyword.
        merged["model"].pop("pretrained", None)
    keyword_names = {"env_steps": "env_steps", "seed_everything": "seed"}
    merged["data"] |= {new: parse_scalar(merged[old]) for old, new in keyword_names.items() if old in merged}
    return {section: merged[section] for section in SECTIONS}
