"""Validates a Trainer's settings and orders its callbacks for training cycles."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_wm.callbacks import Checkpoints
from lit_wm.common.errors import LitWMError
from lit_wm.engine.lightning_internals import NEVER, get_callbacks, is_stock_checkpoint

# Maps each setting to (default, remedy). Lightning would ignore these, or they would silently alter the cycle.
UNSUPPORTED = {
    "fast_dev_run": (False, "use the smoke preset"),
    "overfit_batches": (0, "batches come from the replay"),
    "accumulate_grad_batches": (1, "lower data.batch_size instead"),
    "gradient_clip_val": (None, "use model.grad_clip"),
    "limit_train_batches": (1.0, "use data.updates_per_step"),
    "limit_test_batches": (1.0, "use evaluation.episodes"),
    "val_check_interval": (1.0, "use evaluation.every"),
    "min_epochs": (None, "use env_steps"),
    "min_steps": (None, "use env_steps"),
}


def check_trainer_settings(trainer: Trainer) -> None:
    rejected = {
        name: remedy
        for name, (default, remedy) in UNSUPPORTED.items()
        if repr(getattr(trainer, name) or None) != repr(default or None)
    }
    if trainer.check_val_every_n_epoch not in (1, NEVER):
        rejected["check_val_every_n_epoch"] = "use evaluation.every"
    if repr(trainer.limit_val_batches) not in ("1.0", "0", "0.0"):
        rejected["limit_val_batches"] = "use evaluation.episodes, or 0 for no evaluation"
    for name, remedy in rejected.items():
        raise LitWMError(f"trainer.{name} is not supported: {remedy}.")


def arrange_callbacks(trainer: Trainer, defaults: list[Callback]) -> None:
    """Order the callbacks of `trainer`: `defaults` (or the user's of the same class), others, then checkpointing."""
    callbacks = get_callbacks(trainer)
    module_callbacks = [next((c for c in callbacks if isinstance(c, type(default))), default) for default in defaults]
    checkpointers = [c for c in callbacks if isinstance(c, Checkpoint) and not is_stock_checkpoint(c)]
    if trainer.checkpoint_callbacks and not any(isinstance(callback, Checkpoints) for callback in checkpointers):
        checkpointers.append(Checkpoints())
    other_callbacks = [c for c in callbacks if c not in module_callbacks and not isinstance(c, Checkpoint)]
    callbacks[:] = [*module_callbacks, *other_callbacks, *checkpointers]
