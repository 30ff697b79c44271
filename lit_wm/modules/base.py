"""The base class of every module."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import Callback
from torch import Tensor

from lit_wm.callbacks import Evaluation, Relabelling, Rollouts, RunDirectory, Testing, TrainingCycle
from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import OfflineDataModule, ReplayDataModule, get_datamodule
from lit_wm.engine.batches import Batch
from lit_wm.engine.fast_module import FastModule
from lit_wm.engine.fast_path import FastPath
from lit_wm.engine.lightning_internals import resume_at_next_epoch, set_hyperparameters
from lit_wm.engine.protocols import Labeller, PolicyEvaluator, SupportsPolicy
from lit_wm.envs import EnvSpec
from lit_wm.envs.episode import Episode
from lit_wm.evaluation.policy_runner import PolicyRunner
from lit_wm.runs import checkpoints
from lit_wm.runs.identity import hash_weights
from lit_wm.runs.loading import from_checkpoint
from lit_wm.runs.packed import find_run, to_run_reference
from lit_wm.runs.pretrained import PretrainedModel
from lit_wm.settings.constructors import HyperparameterMixin, get_class_path
from lit_wm.trainer.callback_order import arrange_callbacks, check_trainer_settings

log = logging.getLogger("lit_wm")


class Learner(HyperparameterMixin, FastModule):
    """A LightningModule with the callback and checkpoint hooks. A subclass implements `losses` and `groups`."""

    section = "model"
    not_settings: ClassVar[tuple[str, ...]] = ("env",)
    adjustable: ClassVar[tuple[str, ...]] = ("fast.*",)
    """Patterns for the settings that may change when a run is resumed."""
    run_defaults: ClassVar[dict[str, Any]] = {}
    """This module's defaults for settings outside `model`. Config files and flags override them."""
    optional_heads: ClassVar[tuple[str, ...]] = ()
    """Attributes that are None while their loss weight is 0. A resumed run may add or remove them."""
    base_argument: ClassVar[str | None] = None
    """The constructor argument that takes a pretrained module, if any. `source` then holds that module."""
    source: PretrainedModel | None = None
    pretrained_path: str | None = None
    initialised_from: str | None = None
    privileged: tuple[str, ...] = ()
    """Ground-truth keys that batches must include, for an oracle experiment."""
    inherits_env: ClassVar[bool] = False
    """Whether the task and the frame size default to those of the pretrained run."""
    _has_loaded_weights, _loaded_steps = False, 0
    run_id: str | None = None
    """The run that last trained these weights."""
    labeller: Labeller | None = None
    """If it is set, `Relabelling` trains it and writes its `implicit_action` into the replay."""
    random_prefill = True
    needs_camera: ClassVar[bool] = False
    compile_break_even: int | None = None
    """On a CPU, a run of this many updates or more is compiled by default. With None, none is."""

    def __init__(self, env: EnvSpec, fast: FastPath = FastPath()) -> None:
        super().__init__(FastPath(**fast) if isinstance(fast, dict) else fast)
        if self.needs_camera:
            env.check_has_camera(type(self).__name__)
        self.env = env
        set_hyperparameters(self, self.settings)
        self.loss_weights: dict[str, float] = {}
        self.trained_steps: int | None = None
        self.trained_on: set[str] = set()
        """Content ids of every clip and recording that these weights were trained on."""
        self.register_load_state_dict_pre_hook(_reconcile_optional_heads)

    def sum_weighted_losses(
        self, terms: Mapping[str, Tensor], factors: Mapping[str, Tensor | float] | None = None
    ) -> Tensor:
        """Return the sum of `terms`, each multiplied by its entries in `loss_weights` and in the optional `factors`."""
        if unweighted := [name for name in terms if name not in self.loss_weights]:
            raise LitWMError(f"{type(self).__name__}.loss_weights has no weight for {', '.join(unweighted)}.")
        if missing := [name for name, weight in self.loss_weights.items() if weight and name not in terms]:
            raise LitWMError(f"{type(self).__name__} has a weight for {', '.join(missing)}, but no such term.")
        weights = self.loss_weights | {name: self.loss_weights[name] * f for name, f in (factors or {}).items()}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum()

    def configure_callbacks(self) -> list[Callback]:
        """Edit `trainer.callbacks` in place, because a returned callback would replace the user's of the same type."""
        check_trainer_settings(self.trainer)
        rollouts = [] if isinstance(get_datamodule(self.trainer), OfflineDataModule) else [Rollouts()]
        relabelling = [Relabelling()] if self.labeller else []
        defaults = [RunDirectory(), TrainingCycle(), *rollouts, *relabelling, Evaluation(), Testing()]
        arrange_callbacks(self.trainer, defaults)
        return []

    def bind_datamodule(self, data: ReplayDataModule) -> None:
        """Check that `data` matches `env`, and pass it the module's privileged keys and content ids."""
        if isinstance(data, OfflineDataModule):
            data.set_action_range_from(self.env)
        data.spec.check_matches(self.env, f"This {type(self).__name__}")
        data.spec.check_action_scale(self.env)
        if self.trainer.state.fn == "fit":
            data.spec.check_matches(self.env, f"This {type(self).__name__}", "terminates", "has_rewards")
            self.env = data.spec
            if self._has_loaded_weights or self.run_id:
                data.state.initial_weights = (
                    f"{hash_weights(self)} after {self._loaded_steps or self.trained_steps or 0} steps"
                )
            self.enter_training_mode()
            # Total steps, not remaining steps, so that a resumed run compiles, and hence rounds, as before.
            is_long = data.env_steps * data.updates_per_step >= (self.compile_break_even or math.inf)
            if is_long and self.fast.compile is None:
                self.fast = replace(self.fast, compile=True)
        data.state.privileged_keys, data.state.trained_content_ids = self.privileged, self.trained_on

    def run_warm_start(self, data: ReplayDataModule) -> None:
        """Run any training that precedes the first collection on `data`. The default does nothing."""

    def get_training_agent(self) -> SupportsPolicy | None:
        """Return the agent that collects and is evaluated during training. With None, actions are random."""
        return self if isinstance(self, SupportsPolicy) else None

    def get_async_policy_runner(self) -> PolicyRunner | None:
        """Return a runner whose copy may collect during the updates, or None to collect before them."""
        return None

    def finish_evaluation(self, episodes: Iterable[Episode], evaluate: PolicyEvaluator | None) -> None:
        """Process an evaluation's `episodes`, on every rank. On recordings, `evaluate` is None."""

    def compute_test_results(self, episodes: list[Episode], evaluate: PolicyEvaluator) -> dict[str, Any]:
        """Return further entries of test.json, from the test's `episodes` and any agents passed to `evaluate`."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # Cached policy runners hold CUDA graphs, so a copy rebuilds them.
        return {key: state[key] for key in state if not isinstance(getattr(type(self), key, None), cached_property)}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_recorded_losses("val", batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_recorded_losses("test", batch)

    def _log_recorded_losses(self, section: str, batch: Batch) -> None:
        """Log the losses on a `batch` of recordings. With a simulator, the callbacks log episode scores instead."""
        if isinstance(get_datamodule(self.trainer), OfflineDataModule):
            losses = {f"{section}/{name}": value for name, value in self.evaluate_losses(batch).items()}
            self.log_dict(losses, batch_size=batch["is_first"][1:].numel(), rank_zero_only=True)

    def get_model_config(self) -> dict[str, Any]:
        """Return the serialisable values from which the module can be rebuilt."""
        base = self.source.module.get_model_config() if self.source else None
        return {"module": get_class_path(type(self)), "env": asdict(self.env), "settings": self.settings, "base": base}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.FORMAT_KEY] = checkpoints.FORMAT_VERSION
        checkpoint.update(description=self.get_model_config(), hyper_parameters=self.settings, env=asdict(self.env))
        checkpoint.update(trained_steps=self.trained_steps, trained_on=sorted(self.trained_on))
        if "loops" in checkpoint:
            checkpoint[checkpoints.DATA_STATE] = type(get_datamodule(self.trainer)).__qualname__

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.migrate_checkpoint(checkpoint)
        resume_at_next_epoch(checkpoint)
        self.trained_steps = checkpoint["trained_steps"]
        self.run_id = checkpoints.get_data_state(checkpoint).get("run_id")
        self.trained_on |= set(checkpoint["trained_on"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike, map_location: str | torch.device = "cpu", **overrides: Any
    ) -> Self:
        """Return the saved module. `overrides` replace settings, and supply networks that were passed as instances."""
        return from_checkpoint(Path(checkpoint_path).expanduser(), cls, overrides).to(map_location)

    def init_from(self, run: str | PathLike) -> list[str]:
        """Copy each layer whose shapes match from `run`, a directory or checkpoint. Return the other layers' names."""
        path = find_run(run, "init_from").resolve()
        checkpoint = checkpoints.load_checkpoint(
            file := checkpoints.get_checkpoint_path(path) if path.is_dir() else path
        )
        saved, current = checkpoint["state_dict"], self.get_trained_state()
        mismatched = [key for key, tensor in current.items() if key not in saved or saved[key].shape != tensor.shape]
        skipped = list(dict.fromkeys(key.rpartition(".")[0] or key for key in mismatched))
        matched = {key: saved[key] for key in current if (key.rpartition(".")[0] or key) not in skipped}
        if not matched:
            raise LitWMError(f"init_from: no layer in {run} matches this {type(self).__name__} in name and shape.")
        self.load_state_dict(self.state_dict() | matched)
        self.initialised_from, self._loaded_steps = to_run_reference(path), checkpoint["trained_steps"]
        self.trained_on |= {*checkpoint["trained_on"], *checkpoints.find_unlisted_episode_ids(checkpoint, file)}
        unused = dict.fromkeys(key.split(".")[0] for key in saved if key not in self.state_dict())
        log.info("Loaded %d of %d tensors from %s.", len(matched), len(current), run)
        for heading, names in [("Layers not loaded", skipped), ("Modules with unused saved tensors", unused)]:
            if names:
                log.info("%s: %s.", heading, ", ".join(names))
        return skipped

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return `state_dict` without the entries of the pretrained module in `source`."""
        prefixes = tuple(f"{name}." for name, m in self.named_modules() if self.source and m is self.source.module)
        return {key: tensor for key, tensor in self.state_dict().items() if not key.startswith(prefixes)}


def _reconcile_optional_heads(module: Learner, state: dict[str, Any], prefix: str, *_: Any) -> None:
    module._has_loaded_weights = True
    for name in module.optional_heads:
        head, head_prefix = getattr(module, name), f"{prefix}{name}."
        saved_keys = [key for key in state if key.startswith(head_prefix)]
        if head is None:
            for key in saved_keys:
                del state[key]
        elif not saved_keys:
            state.update(head.state_dict(prefix=head_prefix))
