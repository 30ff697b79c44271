"""A Trainer that is bound to one run directory."""

import logging
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_wm.callbacks import Progress, Relabelling, RunDirectory
from lit_wm.callbacks.shutdown import Shutdown
from lit_wm.common.errors import LitWMError
from lit_wm.common.files import to_local_path
from lit_wm.datamodules import ReplayDataModule
from lit_wm.engine.gpu import check_gpu_usable
from lit_wm.engine.lightning_internals import TRAINER_DEFAULTS, attach_to_trainer, find_callbacks, get_callbacks
from lit_wm.evaluation.tensorboard import RunLogger
from lit_wm.runs.checkpoints import get_checkpoint_path, get_data_state, load_checkpoint, load_weights
from lit_wm.runs.run_directory import LAUNCH_SETTINGS, has_checkpoint, read_saved_settings
from lit_wm.trainer import hardware, ranks

if TYPE_CHECKING:
    from lit_wm.modules import Learner

log = logging.getLogger("lit_wm")
DEFAULTS = {
    "devices": 1,
    "max_epochs": -1,
    "benchmark": True,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}


def make_trainer(run_dir: str | PathLike, **settings: Any) -> RunTrainer:
    """Return the command line's trainer for `run_dir`. `settings` are the arguments of Lightning's Trainer.

    Its `fit` resumes an existing run, saves and exits on a signal, and starts any additional ranks. It shows one
    progress bar for the whole run, and defaults to bf16 on hardware with native support.
    """
    directory, settings = to_local_path(run_dir, "run_dir"), TRAINER_DEFAULTS | DEFAULTS | settings
    directory_callback = RunDirectory(directory)
    progress_bars = [] if settings["enable_progress_bar"] is False else [Progress()]
    settings["callbacks"] = [directory_callback, *progress_bars, *hardware.to_list(settings["callbacks"])]
    if settings["logger"] is not False:
        settings["logger"] = [RunLogger(directory), *hardware.to_list(settings["logger"])]
    try:  # Under SLURM, Lightning loads any requeue checkpoint that it finds in default_root_dir.
        settings = hardware.resolve_trainer_arguments(settings) | {"default_root_dir": directory}
        trainer = RunTrainer(**settings)
    except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
        raise LitWMError(str(error)) from error
    trainer.directory_callback, trainer.rank_command = directory_callback, [sys.executable, *sys.orig_argv[1:]]
    return trainer


class RunTrainer(Trainer):
    directory_callback: RunDirectory
    rank_command: list[str]
    """The command that starts each local rank. By default the command line of this process."""

    def fit(self, model: Learner, datamodule: ReplayDataModule) -> None:  # type: ignore[override]
        try:
            self._launch_run(model, datamodule)
        finally:
            datamodule.teardown("fit")

    def _launch_run(self, model: Learner, data: ReplayDataModule) -> None:
        resuming, state = self._check_run(model, data), data.state
        if state.schedule.last_cycle:
            name, steps = shlex.quote(state.directory.as_posix()), state.schedule.target
            return log.info(f"The run in {name} already reached {steps:,} steps. Raise --env_steps to continue it.")
        cluster = getattr(self.strategy, "cluster_environment", None)
        if cluster is not None and not cluster.creates_processes_externally:
            data.teardown("fit")
            raise SystemExit(ranks.supervise_ranks(self.rank_command, self.num_devices))
        if self.strategy.root_device.type == "cuda":  # It opens a CUDA context, which a supervisor does not need.
            check_gpu_usable(self.strategy.root_device)
        is_writer = cluster is None or cluster.node_rank() == cluster.local_rank() == 0
        try:
            self.directory_callback.open_run(self, resuming, is_writer)
            with self._save_on_signals(is_writer):
                path = get_checkpoint_path(state.directory) if resuming else None
                super().fit(model, datamodule=data, ckpt_path=path, weights_only=True)
        except OSError as error:
            status = "".join(f"\n{note}" for note in getattr(error, "__notes__", []))
            raise LitWMError(f"I/O error in the run in {state.directory}: {error}" + status) from error
        finally:
            self.directory_callback.teardown()

    def _check_run(self, model: Learner, data: ReplayDataModule) -> bool:
        """Restore and validate the run before any file is written or rank started, and return whether it is resumed."""
        attach_to_trainer(self, model, data)
        model.configure_callbacks()
        self.directory_callback.setup(self, model, "fit")
        model.bind_datamodule(data)
        run_dir = data.state.directory
        if resuming := read_saved_settings(run_dir) is not None and has_checkpoint(run_dir):
            checkpoint = load_checkpoint(path := get_checkpoint_path(run_dir))
            data.load_state_dict(get_data_state(checkpoint))
        all_changes = self.directory_callback.check_run(self, resuming)
        changes = [str(change) for change in all_changes if not change.matches_any(LAUNCH_SETTINGS)]
        if changes and data.state.schedule.last_cycle:
            raise LitWMError(
                f"The run in {run_dir} already reached env_steps={data.env_steps}, so it cannot change "
                f"{'; '.join(changes)}. Raise --env_steps, or choose another --run_dir."
            )
        if resuming:
            load_weights(model, checkpoint, path)
        for relabelling in find_callbacks(self, Relabelling):
            relabelling.setup(self, model, "fit")
        return resuming

    def _finalize_run(self) -> str:
        status = self.directory_callback.save_run(self)
        for logger in self.loggers:
            with suppress(Exception):  # No logger's failure may hide the status.
                logger.finalize("failed")
        return status

    @contextmanager
    def _save_on_signals(self, is_writer: bool) -> Iterator[None]:
        if "ipykernel" in sys.modules or threading.current_thread() is not threading.main_thread():
            yield  # An interrupt must not exit a notebook kernel. The run is still saved, as on any exception.
            return
        with Shutdown(self._finalize_run if is_writer else lambda: None) as shutdown:
            get_callbacks(self).insert(0, shutdown)
            try:
                yield
            finally:
                get_callbacks(self).remove(shutdown)
