"""Builds the datamodule, the module and the trainer from the arguments of `fit` or `test`."""

import argparse
import logging
import secrets
from pathlib import Path

import yaml
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.plugins.environments import LightningEnvironment

from lit_wm.callbacks import Checkpoints, Evaluation, Relabelling
from lit_wm.cli.options import COMMANDS
from lit_wm.cli.parser import Parser
from lit_wm.common.errors import LitWMError
from lit_wm.common.files import to_local_path
from lit_wm.datamodules import OfflineDataModule, ReplayDataModule
from lit_wm.envs import EnvSpec
from lit_wm.envs.config import DISTRACTORS_BY_SETTING, RECORDINGS
from lit_wm.modules import SCMA, Learner
from lit_wm.modules.pretrained_agent import describe_pretraining
from lit_wm.runs import load_module, packed, run_directory
from lit_wm.runs.checkpoints import PRETRAINED_DIRECTORY, get_checkpoint_path, load_checkpoint
from lit_wm.settings import sources
from lit_wm.settings.constructors import MODULES, check_objects_given
from lit_wm.settings.files import Settings, flatten_settings
from lit_wm.trainer import RunTrainer, make_trainer
from lit_wm.trainer.config import NO_IAG, resolve_config
from lit_wm.trainer.hardware import to_list
from lit_wm.trainer.run_trainer import DEFAULTS


class App:
    """Parses `argv` and constructs the objects of a run, without writing to disk."""

    def __init__(self, command: str, argv: list[str]) -> None:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        self.command, given_sources = command, sources.to_sources(argv)
        run_dir = sources.find_last_setting(given_sources, "run_dir")
        saved_dir = to_local_path(str(run_dir), "run_dir") if run_dir else None
        if saved_dir and command == "test":
            saved_dir = packed.find_run(str(run_dir), "--run_dir")
        saved = run_directory.read_saved_settings(saved_dir) if saved_dir else None
        if saved is None and command == "test" and "--help" not in argv:
            raise LitWMError(f"test requires the --run_dir of a run with a checkpoint; got {run_dir}.")
        if saved and command == "test":  # A test logs nothing, so it does not need the loggers' packages.
            saved.pop("trainer", None)
        self.saved_settings = saved or {}
        self.module_class, self._data_class, base_sources, self._sources = resolve_config(*given_sources, saved=saved)
        check_objects_given(self.saved_settings.get("model", {}), {})
        self._parser, self._env_kwargs = self._make_parser(), sources.resolve_env_kwargs(base_sources + self._sources)
        self.config = config = self._parser.parse_command_line(sources.to_argv(base_sources + self._sources))
        self.is_seed_random = isinstance(config.seed_everything, bool) and saved is None
        if isinstance(config.seed_everything, bool):
            config.seed_everything = saved["seed_everything"] if saved else secrets.randbelow(2**32)
        if not 0 <= config.seed_everything < 2**32:
            raise LitWMError(f"seed_everything must lie in [0, 2**32), not {config.seed_everything}.")
        seed_everything(config.seed_everything, verbose=False)
        task = config.data.get("task", RECORDINGS)
        default_run_dir = run_directory.make_run_dir_name(Path("runs"), self.module_class.__name__, task)
        self.run_dir = self.checkpoint_run_dir = to_local_path(config.run_dir or default_run_dir, "run_dir")
        if saved_dir and command == "test" and packed.is_packed_model(saved_dir):  # It is read-only.
            self.run_dir = run_directory.make_run_dir_name(Path("runs"), "test", saved_dir.resolve().name)
            self.checkpoint_run_dir = saved_dir
        self._instances = self._parser.instantiate_classes(config)
        run_keywords = {"env_steps": config.env_steps, "seed": config.seed_everything, "run_dir": self.run_dir}
        self.datamodule: ReplayDataModule = self._data_class(**run_keywords, **self._get_data_settings())

    def _make_parser(self) -> Parser:
        names = {"prog": f"python -m lit_wm {self.command}", "description": COMMANDS[self.command]}
        parser = Parser(**names, usage=argparse.SUPPRESS)  # type: ignore[arg-type]
        parser.add_argument("-c", "--config", action="config", help="A file, or the name of a shipped config.")
        parser.add_argument("--module", type=str, default="AD3", help=f"{', '.join(MODULES)}, or a class path.")
        parser.add_argument("--run_dir", type=str | None, help="The directory of a new run, or of one to resume.")
        parser.add_argument("--env_steps", type=int, default=1_000_000, help="The budget, in simulator steps.")
        parser.add_argument("--seed_everything", type=bool | int, default=0, help="true selects a random seed.")
        parser.add_argument("--init_from", type=str | None, help="A run, pretrained model or checkpoint to start from.")
        if self.command == "test":
            parser.add_argument("--checkpoint", choices=["last", "best"], default="last")
            parser.add_argument("--denoiser", type=str | None, help="An SCMA run that denoises the recordings.")
        for cls in (self._data_class, self.module_class):
            parser.add_class_arguments(cls, cls.section, skip=set(cls.not_settings), instantiate=False)
        if self.module_class.base_argument:
            parser.add_argument("--model.pretrained", type=str | None, help="A run, or a pretrained model's name.")
        for callback in [*([Relabelling] if self.module_class.labeller else []), Evaluation, Checkpoints]:
            parser.add_class_arguments(callback, callback.section)  # type: ignore[attr-defined]
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})
        return parser

    def _get_data_settings(self) -> Settings:
        """Return the datamodule's keywords. `test` clears saved distractor settings that no active distractor uses."""
        settings = dict(vars(self._instances.data))
        if settings.get("env_kwargs"):
            settings["env_kwargs"] = self._env_kwargs
        for name, distractors in (
            DISTRACTORS_BY_SETTING.items() if self.command == "test" and "distractors" in settings else ()
        ):
            is_used = any(distractor in settings["distractors"] for distractor in distractors)
            if not is_used and sources.find_last_setting(self._sources, f"data.{name}") is None:
                settings[name] = None
        return settings

    def get_settings(self) -> Settings:
        """Return the resolved settings as YAML-serialisable values."""
        settings = yaml.safe_load(self._parser.dump(self.config, skip_none=False, format="yaml"))
        return settings | {"data": self.datamodule.settings}

    def build_trainer(self, *callbacks: Callback) -> RunTrainer:
        """Return the trainer with `callbacks` added. Call it before `build_module`, so simulators render on its GPU."""
        settings = self._instances.trainer.as_dict()
        callbacks = self._instances.evaluation, self._instances.checkpoints, *callbacks
        settings["callbacks"] = [*callbacks, *to_list(settings["callbacks"])]
        if self.command == "test":  # A single process, which writes no TensorBoard events.
            settings["devices"] = settings["devices"][:1] if isinstance(settings["devices"], list) else 1
            settings |= {"num_nodes": 1, "strategy": "auto", "plugins": [LightningEnvironment()], "logger": False}
        trainer = self.datamodule.trainer = make_trainer(self.run_dir, **settings)
        trainer.directory_callback.trainer_settings = self.get_settings()["trainer"]
        return trainer

    def build_module(self, env: EnvSpec | None = None) -> Learner:
        """Return the module for `env`. Without `env`, start a simulator or read the recordings to get the spec."""
        settings = dict(vars(self._instances.model))
        settings.pop("pretrained", None)
        pretrained = self.get_run_reference("model.pretrained")
        copy_dir = self.run_dir / PRETRAINED_DIRECTORY
        use_copy = self.saved_settings and self.saved_settings["model"].get("pretrained") == pretrained
        source_dir = packed.resolve_run_reference(pretrained) if pretrained else None
        source_dir = copy_dir if use_copy and copy_dir.exists() else source_dir
        env = env or self._get_env_spec(self.run_dir, source_dir)
        if source_dir and self.command == "test" and packed.is_packed_model(source_dir):
            # `from_run` would collect clean episodes, which only training needs.
            settings[str(self.module_class.base_argument)] = load_module(source_dir)
            model = self.module_class(env=env, **settings)
        elif source_dir:
            model = self.module_class.from_run(source_dir, env, **settings)  # type: ignore[attr-defined]
        elif issubclass(self.module_class, SCMA):
            remedy = describe_pretraining(env)
            raise LitWMError(f"SCMA needs --model.pretrained, a Dreamer trained on clean pixels. {remedy}")
        else:
            model = self.module_class(env=env, **settings)
        model.pretrained_path, model.settings = (
            pretrained,
            sources.drop_keys(self.get_settings()["model"], ["pretrained"]),
        )
        return model

    def get_run_reference(self, setting: str) -> str | None:
        """Return the run in `setting` as config.yaml stores it. A saved value keeps its meaning in any directory."""
        value, saved_value = self.config.get(setting), flatten_settings(self.saved_settings).get(setting)
        return packed.to_run_reference(value) if value and value != saved_value else value

    def _get_env_spec(self, *run_dirs: Path | None) -> EnvSpec:
        """Return the datamodule's spec. Recordings use the action range of the first checkpoint in `run_dirs`."""
        paths = [path for run in run_dirs if run and (path := get_checkpoint_path(run)).exists()]
        if paths and isinstance(self.datamodule, OfflineDataModule):
            self.datamodule.set_action_range_from(EnvSpec(**load_checkpoint(paths[0])["env"]))
        return self.datamodule.spec

    def get_relabelling_callbacks(self, model: Learner) -> list[Callback]:
        if model.labeller:
            return [self._instances.relabelling]
        sources.drop_inapplicable_settings([s for s in self._sources if isinstance(s, str)], ["relabelling"], NO_IAG)
        return []
