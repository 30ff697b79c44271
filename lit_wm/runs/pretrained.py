"""The pretrained model that another module depends on. Each run stores a copy of it."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import open_atomic_file
from lit_wm.envs import EnvSpec
from lit_wm.envs.episode import Episode, make_episode_filename, save_episode
from lit_wm.runs.checkpoints import PRETRAINED_DIRECTORY, get_checkpoint_path, load_checkpoint
from lit_wm.runs.loading import load_module
from lit_wm.runs.packed import find_run, to_run_reference
from lit_wm.runs.run_directory import save_settings
from lit_wm.settings.constructors import find_module, get_class_path
from lit_wm.settings.files import Settings, read_config

SHARED_ENV_SETTINGS = (
    *("task", "env_kwargs", "observation_key", "time_limit"),
    *("image_size", "action_repeat", "env_version"),
)


def read_env_settings(run_dir: Path) -> Settings:
    """Return the `data` settings that another run must share with `run_dir` to use its agent."""
    data = read_config(run_dir / "config.yaml")["data"]
    env = EnvSpec(**load_checkpoint(get_checkpoint_path(run_dir))["env"])
    has_own_range = env.action_format and not np.isfinite(env.action_codec.bounds).all()
    shared = {"action_range": env.action_range} if has_own_range else {}
    if not data.get("episodes"):
        return shared | {name: data[name] for name in SHARED_ENV_SETTINGS if data.get(name)}
    keys = None
    if env.recorded_repeat and env.image_keys[:1] not in (["image"], ["camera0"]):  # `Record` keeps the names.
        keys = ",".join(env.image_keys + env.vector_keys)
    elif env.cameras > 1 or env.vector_size:
        keys = data.get("observation_key") or data.get("camera")
    settings = {"image_size": env.image_size, "action_repeat": env.recorded_repeat, "observation_key": keys}
    return shared | {name: value for name, value in settings.items() if value}


@dataclass
class PretrainedModel:
    module: Any
    episodes: list[Episode] = field(default_factory=list)
    path: str | None = None
    """The run directory that it was loaded from, or the name of the shipped model, if any."""
    config: Settings | None = None

    @classmethod
    def from_run(cls, run_dir: str | PathLike, expected_class: type) -> PretrainedModel:
        directory, name = find_run(run_dir, "--model.pretrained").resolve(), f"--model.pretrained {run_dir}"
        if not get_checkpoint_path(directory).exists():
            raise LitWMError(f"{name} is not a run directory with a checkpoint.")
        config = read_config(directory / "config.yaml")
        if not issubclass(find_module(config["module"]), expected_class):
            raise LitWMError(f"{name} is a run of {config['module']}, not of {expected_class.__name__}.")
        return cls(load_module(directory), [], to_run_reference(directory), config)

    def save_copy(self, directory: Path) -> None:
        """Atomically create `directory` as a minimal run directory that loads as the same module."""
        with TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as temporary_dir:
            self._write_files(staging_dir := Path(temporary_dir, directory.name))
            staging_dir.rename(directory)

    def _write_files(self, directory: Path) -> None:
        module, data = self.module, {"task": self.module.env.task}
        default_config = {"module": get_class_path(type(module)), "data": data, "model": module.settings}
        save_settings(directory, self.config or default_config)
        checkpoint = {"state_dict": {name: tensor.cpu() for name, tensor in module.state_dict().items()}}
        module.on_save_checkpoint(checkpoint)
        with open_atomic_file(get_checkpoint_path(directory)) as file:
            torch.save(checkpoint, file)
        for index, episode in enumerate(self.episodes):
            save_episode(directory / "episodes" / make_episode_filename(index, len(episode["action"])), episode)
        if module.source:
            module.source.save_copy(directory / PRETRAINED_DIRECTORY)
