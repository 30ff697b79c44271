"""The command line's Trainer, and the setup that any Trainer needs to run training cycles."""

from lit_wm.trainer.run_trainer import RunTrainer, make_trainer

__all__ = ["RunTrainer", "make_trainer"]
