"""Sending scalars to the loggers, and progress to the progress bar."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_wm.engine.lightning_internals import find_callbacks


class PhaseObserver(ABC):
    """A callback that is notified when each phase of a cycle begins."""

    @abstractmethod
    def begin_phase(self, name: str, total: int | None) -> Callable[..., None]:
        """Return a function that counts the work of phase `name`, which has `total` units."""


def log_scalars(trainer: Trainer, section: str, values: Mapping[str, float]) -> None:
    """Log `values` as `section`/name. Training bypasses `self.log`, which would add host work to every update."""
    tagged = {f"{section}/{name}": value for name, value in values.items()}
    if trainer.validating or trainer.testing:
        for tag, value in tagged.items():
            trainer.lightning_module.log(tag, float(value), prog_bar=tag == "eval/return", rank_zero_only=True)
        return
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in tagged.items()})
    for logger in trainer.loggers:
        logger.log_metrics(tagged)


def begin_phase(trainer: Trainer, name: str, total: int | None = None) -> Callable[..., None]:
    """Notify each `PhaseObserver` that phase `name` begins. Return a function that counts its `total` units."""
    counters = [observer.begin_phase(name, total) for observer in find_callbacks(trainer, PhaseObserver)]  # type: ignore[type-abstract]

    def advance(amount: int = 1) -> None:
        if trainer.received_sigterm and trainer.world_size == 1:  # Lightning checks only between batches.
            raise SIGTERMException
        for counter in counters:
            counter(amount)

    return advance
