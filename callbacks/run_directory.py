"""Checks, locks and describes the run directory, and reports the run's status when it ends."""

import logging
import secrets
import shlex
import signal
from pathlib import Path

from filelock import BaseFileLock
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_wm.callbacks._module import get_module
from lit_wm.callbacks.checkpoints import Checkpoints
from lit_wm.common.errors import LitWMError
from lit_wm.common.files import to_local_path
from lit_wm.datamodules import OnlineDataModule, get_datamodule
from lit_wm.engine.lightning_internals import find_callbacks
from lit_wm.evaluation.tensorboard import RunLogger, purge_events_from
from lit_wm.runs import run_directory
from lit_wm.runs.checkpoints import PRETRAINED_DIRECTORY, get_checkpoint_path
from lit_wm.runs.identity import hash_user_sources
from lit_wm.runs.packed import check_not_packed
from lit_wm.runs.provenance import belongs_to_run, describe_launch, record_launch
from lit_wm.settings.constructors import HyperparameterMixin, get_class_path
from lit_wm.settings.files import Settings

log = logging.getLogger("lit_wm")
FAILURE_TAGS = {"train/skipped_updates": "updates were skipped", "train/diverged_episodes": "episodes diverged"}


class RunDirectory(Callback):
    """The first callback. Each `fit` starts from a new `RunState`, which only a checkpoint can advance.

    Args:
        run_dir: Overrides the datamodule's `run_dir`.
    """

    def __init__(self, run_dir: Path | None = None) -> None:
        self._run_dir, self._is_open = run_dir, False
        self._lock: BaseFileLock | None = None
        self.trainer_settings: Settings | None = None
        """The `trainer` section of config.yaml. By default the precision and the devices."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = get_datamodule(trainer)
        if stage == "fit" and not self._is_open:
            data.reset_run()
        data.state.run_dir = self._run_dir or data.state.run_dir
        if data.state.run_dir:
            check_not_packed(data.state.run_dir)

    def _get_settings(self, trainer: Trainer) -> Settings:
        data, module = get_datamodule(trainer), get_module(trainer)
        settings = {"module": get_class_path(type(module)), "env_steps": data.env_steps, "seed_everything": data.seed}
        settings |= {"init_from": module.initialised_from, "data": data.settings | data.get_resolved_settings()}
        settings["model"] = module.settings | ({"pretrained": module.pretrained_path} if module.base_argument else {})
        settings |= {callback.section: callback.settings for callback in find_callbacks(trainer, HyperparameterMixin)}
        layout = {"precision": trainer.precision, "devices": trainer.num_devices, "num_nodes": trainer.num_nodes}
        return settings | {"trainer": self.trainer_settings or layout}

    def check_run(self, trainer: Trainer, resuming: bool) -> list[run_directory.Change]:
        """Return the settings that differ from the saved config.yaml, without writing anything.

        Raise LitWMError if the directory overlaps an input, holds another run, or does not allow those changes.
        """
        data, module = get_datamodule(trainer), get_module(trainer)
        run_dir, saved = data.state.directory, run_directory.read_saved_settings(data.state.directory)
        if resuming and (saved is None or not belongs_to_run(data.state.run_id, run_dir)):
            raise LitWMError(f"{run_dir} is not that checkpoint's run. To start from its weights, use init_from.")
        if not resuming and run_directory.has_checkpoint(run_dir):
            remedy = f"Continue it with ckpt_path='{get_checkpoint_path(run_dir)}', or choose another run_dir."
            raise LitWMError(f"{run_dir} holds a run. {remedy}")
        if not resuming and trainer.global_step:
            raise LitWMError(f"This Trainer is at global_step {trainer.global_step}. A new run needs a new Trainer.")
        data.check_settings()
        run_directory.check_paths_disjoint(run_dir, self._get_settings(trainer), saved)
        if resuming and saved:  # A checkpoint does not hold these two paths.
            module.initialised_from = module.initialised_from or saved.get("init_from")
            module.pretrained_path = module.pretrained_path or saved["model"].get("pretrained")
        if saved and saved["model"].get("pretrained") == (copy_path := str((run_dir / PRETRAINED_DIRECTORY).resolve())):
            module.pretrained_path = module.pretrained_path or copy_path  # Rank 0, or an earlier attempt, recorded it.
        adjustable = [f"data.{name}" for name in data.adjustable] + [f"model.{name}" for name in module.adjustable]
        return run_directory.check_setting_changes(saved, self._get_settings(trainer), adjustable)

    def open_run(self, trainer: Trainer, resuming: bool, is_writer: bool) -> None:
        """Check the run. The rank that `is_writer` also locks the directory and records this launch."""
        data, module, self._is_open = get_datamodule(trainer), get_module(trainer), True
        state, changes = data.state, self.check_run(trainer, resuming)
        summary = _describe_run(trainer)  # It selects the replay's storage, which may not fit.
        self._fast_path_failures, self._failure_counts = dict[str, str](), dict.fromkeys(FAILURE_TAGS, 0)
        if not is_writer:
            return
        self._lock = run_directory.lock_run_directory(state.directory)
        self.check_run(trainer, resuming)  # Another process may have written before the lock was taken.
        state.run_id = state.run_id if resuming else secrets.token_hex(8)
        if module.source and module.pretrained_path is None:
            module.pretrained_path = str((state.directory / PRETRAINED_DIRECTORY).resolve())
        persistent_changes = [change for change in changes if not change.matches_any(run_directory.LAUNCH_SETTINGS)]
        self._launch = describe_launch(trainer.strategy.root_device, trainer.num_devices * trainer.num_nodes)
        self._launch["sources"] = hash_user_sources(module, self._get_settings(trainer))
        self._launch["initial_weights"] = None if resuming else state.initial_weights
        if persistent_changes:  # Before config.yaml is overwritten, because the next launch detects changes against it.
            entries = [{"steps": state.schedule.steps, **change._asdict()} for change in persistent_changes]
            record_launch(state.directory, state.run_id, self._launch, entries)
        run_directory.save_settings(state.directory, self._get_settings(trainer))
        record_launch(state.directory, state.run_id, self._launch)
        copy_dir = state.directory / PRETRAINED_DIRECTORY
        if module.source and copy_dir.exists() and not resuming and module.source.path != str(copy_dir.resolve()):
            # It is from an attempt that saved no checkpoint, perhaps with another agent.
            copy_dir.rename(copy_dir.with_name(f".superseded-{state.run_id}"))
        if module.source and not copy_dir.exists():
            module.source.save_copy(copy_dir)
        lines = [f"Continuing from {state.schedule.steps:,} steps."] if resuming else []
        log.info("\n".join([*lines, *(f"Changed {change}." for change in changes), *summary]))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = get_datamodule(trainer)
        if not self._is_open:
            data.state.run_dir = data.state.run_dir or trainer.strategy.broadcast(_get_default_directory(trainer))
            self.open_run(trainer, trainer.ckpt_path is not None, trainer.is_global_zero)
        if trainer.loggers and not _find_run_loggers(trainer):
            trainer.loggers.append(RunLogger(data.state.directory))
        if isinstance(data, OnlineDataModule):
            rank_label = f" of local rank {trainer.local_rank}" if trainer.num_devices > 1 else ""
            log.info("Renderer%s: %s", rank_label, data.pool.describe_env().renderer)
        for note in data.notes if trainer.is_global_zero else []:
            log.info("%s", note)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in _find_run_loggers(trainer) if trainer.is_global_zero else []:
            purge_events_from(logger.experiment, get_datamodule(trainer).state.saved_steps + 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for tag in FAILURE_TAGS:
            self._failure_counts[tag] += int(trainer.callback_metrics.pop(tag, 0))
        state, failures = get_datamodule(trainer).state, get_module(trainer).get_fast_path_failures()
        if trainer.is_global_zero and failures != self._fast_path_failures:
            record_launch(state.directory, state.run_id, self._launch | {"turned_off": failures})
            self._fast_path_failures = failures

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            is_complete = get_datamodule(trainer).state.is_complete
            status = "Finished." if is_complete else f"Stopped early by {_get_stop_reason(trainer)}."
            log.info("%s %s", status, self.save_run(trainer))

    def save_run(self, trainer: Trainer) -> str:
        """Write the last finished cycle. Return a message that says what is saved and which command comes next."""
        savers, sentences = find_callbacks(trainer, Checkpoints), []
        try:
            for checkpoints in savers:
                checkpoints.write_snapshot()
        except LitWMError as error:  # An earlier checkpoint may still be resumed.
            sentences.append(str(error))
        state = get_datamodule(trainer).state
        name, saved, budget = shlex.quote(state.directory.as_posix()), state.saved_steps, state.schedule.budget
        sentences += [f"{saved:,} of {budget:,} steps are saved in {name}." if saved else "Nothing is saved."]
        sentences += [] if state.cycle_finished else ["The interrupted cycle is discarded."]
        sentences += [f"{count:,} {FAILURE_TAGS[tag]}." for tag, count in self._failure_counts.items() if count]
        if savers:
            sentences += [f"Next: python -m lit_wm {'test' if saved >= budget else 'fit'} --run_dir {name}"]
        return " ".join(sentences)

    def teardown(self, *args: object, **kwargs: object) -> None:
        if self._lock:
            self._lock.release()
        self._lock, self._is_open = None, False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Lightning's has the exit status 0.
            exception.code = 128 + signal.SIGTERM
        try:
            if self._lock and get_datamodule(trainer).state.schedule.target:
                exception.add_note(status := self.save_run(trainer))
                if isinstance(exception, KeyboardInterrupt | SIGTERMException):  # No traceback shows their notes.
                    log.info("Stopped by %s. %s", "SIGTERM" if trainer.received_sigterm else "SIGINT", status)
        finally:
            self.teardown()


def _find_run_loggers(trainer: Trainer) -> list[TensorBoardLogger]:
    run_dir = get_datamodule(trainer).state.directory.resolve()
    loggers = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    return [logger for logger in loggers if Path(logger.log_dir).resolve() == run_dir]


def _get_default_directory(trainer: Trainer) -> Path:
    if trainer.ckpt_path and run_directory.is_run_directory(resumed := Path(trainer.ckpt_path).resolve().parents[1]):
        return resumed
    if isinstance(trainer.logger, TensorBoardLogger | CSVLogger):
        return to_local_path(trainer.logger.log_dir, "The logger's log_dir")
    module, parent = get_module(trainer), to_local_path(trainer.default_root_dir, "default_root_dir") / "runs"
    return run_directory.make_run_dir_name(parent, type(module).__name__, module.env.task)


def _get_stop_reason(trainer: Trainer) -> str:
    remaining = (timer.time_remaining() for timer in find_callbacks(trainer, Timer))
    if any(seconds is not None and seconds <= 0 for seconds in remaining):
        return "max_time"
    if 0 <= trainer.max_steps <= trainer.global_step:
        return "max_steps"
    if 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch:
        return "max_epochs"
    return "EarlyStopping" if trainer.early_stopping_callbacks else "a callback"


def _describe_run(trainer: Trainer) -> list[str]:
    data, module = get_datamodule(trainer), get_module(trainer)
    name, parameter_count = shlex.quote(data.state.directory.as_posix()), sum(p.numel() for p in module.parameters())
    return [
        f"Run directory: {name}",
        f"Monitor with:  tensorboard --logdir {name}",
        f"{type(module).__name__} ({parameter_count / 1e6:.1f}M parameters) on {data.description}, "
        f"{trainer.num_devices * trainer.num_nodes} x {trainer.strategy.root_device.type}, {trainer.precision}",
        f"Replay: up to {data.replay_rows:,} frames, {data.replay_bytes / 1e9:.2f} GB ({data.storage_backend.name})",
    ]
