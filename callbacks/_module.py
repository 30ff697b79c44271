"""Typed access to the trainer's module. Modules import callbacks, so this import is for type checking only."""

from typing import TYPE_CHECKING, cast

from lightning.pytorch import Trainer

if TYPE_CHECKING:
    from lit_wm.modules import Learner


def get_module(trainer: Trainer) -> Learner:
    return cast("Learner", trainer.lightning_module)
