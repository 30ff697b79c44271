"""Every use of Lightning's private API. `tests/test_lightning.py` checks each."""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.callbacks.timer import Interval
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.strategy import FlatDDPStrategy

NEVER = 2**62
REQUEUE_PREFIX = "hpc_ckpt_"
TRAINER_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(Trainer).parameters.items()}


def get_callbacks(trainer: Trainer) -> list[Callback]:
    """Return the callback list of `trainer`, not a copy, so that it can be modified in place."""
    return trainer.callbacks  # type: ignore[attr-defined]


def find_callbacks[T](trainer: Trainer, callback_class: type[T]) -> list[T]:
    return [callback for callback in get_callbacks(trainer) if isinstance(callback, callback_class)]


def get_attached_datamodule(trainer: Trainer) -> object:
    return trainer.datamodule  # type: ignore[attr-defined]


def attach_to_trainer(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    """Connect `module` and `data` to `trainer`, as `Trainer.fit` does at its start."""
    trainer.state.fn, trainer.datamodule = TrainerFn.FITTING, data  # type: ignore[attr-defined]
    module.trainer = data.trainer = trainer
    trainer.strategy.connect(module)


def set_hyperparameters(owner: Any, settings: dict[str, Any]) -> None:
    """Set `owner.hparams` to `settings`. `save_hyperparameters` would capture objects that checkpoints cannot hold."""
    owner._hparams, owner._hparams_initial = AttributeDict(settings), AttributeDict(settings)
    owner._log_hyperparams = True


def is_stock_checkpoint(callback: Callback) -> bool:
    """Return whether `callback` is the ModelCheckpoint that a Trainer adds by default."""
    if type(callback) is not ModelCheckpoint:
        return False
    default = ModelCheckpoint()
    names = ("state_key", "dirpath", "filename", "save_last", "save_top_k", "save_weights_only")
    return all(getattr(callback, name) == getattr(default, name) for name in names)


def configure_trainer_for_cycles(trainer: Trainer) -> None:
    """Make each epoch of `trainer` one cycle: validated only when due, and never interrupted by max_time."""
    trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]  # Cycles differ in length.
    trainer.num_sanity_val_steps = 0
    set_validation_due(trainer, False)
    for callback in get_callbacks(trainer):
        if isinstance(callback, Timer):
            callback._interval = Interval.epoch
        if isinstance(callback, ModelCheckpoint):
            if callback._train_time_interval:
                raise LitWMError("ModelCheckpoint's train_time_interval is not supported: use Checkpoints.")
            if callback._save_on_train_epoch_end is None:  # A validation metric is stale until validation has run.
                callback._save_on_train_epoch_end = (callback.monitor or "train/").startswith("train/")
    if type(trainer.strategy) is DDPStrategy and trainer.strategy._start_method == "popen":
        trainer.strategy.__class__ = FlatDDPStrategy
    if not isinstance(trainer.strategy, FlatDDPStrategy | SingleDeviceStrategy):
        raise LitWMError(f"trainer.strategy must be auto or ddp in a script, not {type(trainer.strategy).__name__}.")


def set_validation_due(trainer: Trainer, due: bool) -> None:
    trainer.check_val_every_n_epoch = trainer.current_epoch + 1 if due else NEVER  # type: ignore[attr-defined]


def set_logger_step_source(trainer: Trainer, get_step: Callable[[], int] | None) -> None:
    """Make the loggers of `trainer` write each scalar at `get_step()`, and not at the batch count. None undoes it."""
    for logger in trainer.loggers:
        vars(logger).pop("log_metrics", None)
        if get_step is not None:
            vars(logger)["log_metrics"] = lambda metrics, step=None, log=logger.log_metrics: log(metrics, get_step())


def redirect_requeue_checkpoints(trainer: Trainer, save: Callable[[Path], None]) -> None:
    """Make rank 0 call `save` for the checkpoint of a SLURM requeue, which `trainer` would write in mid-cycle."""

    def save_checkpoint(filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        if not Path(filepath).name.startswith(REQUEUE_PREFIX):
            type(trainer).save_checkpoint(trainer, filepath, *args, **kwargs)
        elif trainer.is_global_zero:
            save(Path(filepath))

    if SLURMEnvironment.detect():
        vars(trainer)["save_checkpoint"] = save_checkpoint


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    state["callbacks"].pop("Timer", None)  # max_time applies per launch. Otherwise a run could not resume.
    return state


def resume_at_next_epoch(checkpoint: dict[str, Any]) -> None:
    """Mark `checkpoint`'s epoch complete. If saved in validation, it would resume with the next epoch's batches."""
    if "loops" not in checkpoint:
        return
    loop = checkpoint["loops"]["fit_loop"]
    for counts in loop["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, counts["started"]))
    for progress in (loop["epoch_loop.batch_progress"], loop["epoch_loop.val_loop.batch_progress"]):
        total = dict.fromkeys(progress["total"], progress["total"]["ready"])
        progress.update(total=total, current=dict.fromkeys(total, 0), is_last_batch=False)


def replace_mps_with_cpu(strategy: Strategy) -> None:
    """Move `strategy` to the CPU if it is on Apple's MPS, which a stock Trainer selects and which has no float64."""
    if isinstance(strategy, SingleDeviceStrategy) and strategy.root_device.type == "mps":
        logging.getLogger("lit_wm").warning("Apple's MPS accelerator is not supported, so this Trainer uses the CPU.")
        strategy.accelerator, strategy._root_device = CPUAccelerator(), torch.device("cpu")
