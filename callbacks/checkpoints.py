"""Keeps the last finished cycle in host memory, and writes it on a timer and whenever the run stops."""

import io
import math
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning_utilities import apply_to_collection

from lit_wm.common.files import open_atomic_file
from lit_wm.datamodules import get_datamodule
from lit_wm.datamodules.run_state import RunState
from lit_wm.engine.lightning_internals import REQUEUE_PREFIX, dump_checkpoint, redirect_requeue_checkpoints
from lit_wm.engine.logs import begin_phase
from lit_wm.runs.checkpoints import get_checkpoint_path
from lit_wm.settings.constructors import HyperparameterMixin


class Checkpoints(HyperparameterMixin, Checkpoint):
    """Saves `checkpoints/last.ckpt`, and `best.ckpt` by `eval/return`.

    Args:
        every_minutes: Maximum time between writes, unless a cycle is longer. 0 writes every cycle.
    """

    section = "checkpoints"
    monitor, mode, save_top_k, current_score = "eval/return", "max", 1, None  # Loggers read these to upload files.

    def __init__(self, every_minutes: float = 5.0) -> None:
        self._interval_seconds, self._lock = 60 * every_minutes, threading.Lock()
        self._reset_tracking(None)

    def _reset_tracking(self, state: RunState | None) -> None:
        self._state, self._is_save_due = state, False
        self._best_return = self._written_at = self._cycle_started_at = -math.inf
        self._snapshot: tuple[dict[str, Any], list[Path]] | None = None

    @property
    def last_model_path(self) -> str:
        return self._get_existing_path("last")

    @property
    def best_model_path(self) -> str:
        """The path of `best.ckpt`, or of `last.ckpt` if no evaluation has logged a return."""
        return self._get_existing_path("best") or self.last_model_path

    @property
    def best_model_score(self) -> float | None:
        return self._best_return if math.isfinite(self._best_return) else None

    def _get_existing_path(self, name: str) -> str:
        run_dir = self._state.run_dir if self._state else None
        return str(path) if run_dir and (path := get_checkpoint_path(run_dir, name)).exists() else ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._reset_tracking(get_datamodule(trainer).state)
            self._loggers = trainer.loggers
            redirect_requeue_checkpoints(trainer, self._link_last_checkpoint)

    def _link_last_checkpoint(self, path: Path) -> None:
        """Make `path`, from which a requeued SLURM job resumes, a link to the last finished cycle."""
        if not self._lock.locked():  # Otherwise the signal handler has interrupted that same write.
            self.write_snapshot()
        if self.last_model_path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(Path(self.last_model_path).resolve())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.last_model_path:  # Lightning would resume any later job from these links.
            for path in Path(trainer.default_root_dir).glob(f"{REQUEUE_PREFIX}*.ckpt"):
                if path.is_symlink() and path.resolve() == Path(self.last_model_path).resolve():
                    path.unlink()

    def state_dict(self) -> dict[str, Any]:
        return {"best_return": self._best_return}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best_return = state_dict["best_return"]

    def schedule_save(self) -> None:
        self._is_save_due = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due, self._is_save_due = self._is_save_due, False
        if not (is_due and trainer.is_global_zero):
            return
        begin_phase(trainer, "saving")
        score = float(trainer.callback_metrics.get("eval/return", -math.inf))
        improved, self._best_return = score > self._best_return, max(score, self._best_return)
        run_dir = get_datamodule(trainer).state.directory
        paths = [get_checkpoint_path(run_dir, name) for name in ["last", "best"][: 1 + improved]]
        # A copy on the host can still be written when the GPU is blocked on a dead rank.
        checkpoint = dump_checkpoint(trainer)
        checkpoint = apply_to_collection(checkpoint, torch.Tensor, lambda x: x.detach().to("cpu", copy=True))
        for logger in trainer.loggers:
            _flush_logger(logger)
        with self._lock:
            self._snapshot = checkpoint, paths
        now = time.monotonic()
        cycle_seconds, self._cycle_started_at = now - self._cycle_started_at, now
        if improved or now + cycle_seconds - self._written_at >= self._interval_seconds:
            self.write_snapshot()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.write_snapshot()

    def write_snapshot(self) -> None:
        """Write the last finished cycle, unless it is on disk already. Any thread may call it."""
        with self._lock:
            if self._snapshot is None or self._state is None:
                return
            (checkpoint, paths), buffer = self._snapshot, io.BytesIO()
            torch.save(checkpoint, buffer)
            for path in paths:
                with open_atomic_file(path) as file:
                    file.write(buffer.getbuffer())
            self._snapshot, self._written_at = None, time.monotonic()
            self._state.saved_steps = checkpoint["trained_steps"]
        for logger in self._loggers:
            logger.after_save_checkpoint(self)  # type: ignore[arg-type]


def _flush_logger(logger: Logger) -> None:
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.flush()
    else:
        logger.save()
