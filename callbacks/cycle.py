"""The training loop. One Lightning epoch is one call of `TrainingCycle.run_cycle`."""

import time
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_wm.callbacks._module import get_module
from lit_wm.callbacks.checkpoints import Checkpoints
from lit_wm.callbacks.evaluation import Evaluation
from lit_wm.callbacks.relabelling import Relabelling
from lit_wm.callbacks.rollouts import Rollouts
from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import get_datamodule
from lit_wm.engine.lightning_internals import configure_trainer_for_cycles, find_callbacks, set_logger_step_source
from lit_wm.engine.logs import begin_phase, log_scalars


class TrainingCycle(Callback):
    """Runs the stages of each cycle in order, and makes every logger count simulator steps."""

    state_key = "Cycles"  # The key in stored checkpoints.
    _will_compile: bool
    _seconds = 0.0
    """The training time, summed over launches."""

    def run_cycle(self, trainer: Trainer) -> Iterator[None]:
        """Run one cycle. At each `yield`, Lightning samples a batch from the replay and calls `training_step`."""
        data, module = get_datamodule(trainer), get_module(trainer)
        data.begin_cycle()
        if data.state.schedule.first_cycle:
            module.run_warm_start(data)
        for rollouts in find_callbacks(trainer, Rollouts):  # Collect. With data.overlap, this only starts it.
            rollouts.start_collection(trainer)
        if data.state.schedule.first_cycle:
            data.check_frames_vary()
        for relabelling in find_callbacks(trainer, Relabelling):  # Relabel.
            relabelling.relabel_replay(trainer)
        yield from self._run_updates(trainer)  # Update.
        for rollouts in find_callbacks(trainer, Rollouts):
            rollouts.finish_collection(trainer)
        self._finish_cycle(trainer)
        for evaluation in find_callbacks(trainer, Evaluation):  # Evaluate, in Lightning's validation loop.
            evaluation.schedule_evaluation(trainer)
        for checkpoints in find_callbacks(trainer, Checkpoints):  # Save, after every other hook of this epoch.
            checkpoints.schedule_save()

    def _run_updates(self, trainer: Trainer) -> Iterator[None]:
        get_datamodule(trainer).seed_phase("updates")
        update_count = int(trainer.num_training_batches)
        advance = begin_phase(trainer, "compiling and updating" if self._will_compile else "updating", update_count)
        self._will_compile = False
        for _ in range(update_count):
            yield
            advance()
            _step_schedulers(trainer, "step", trainer.global_step)
        _step_schedulers(trainer, "epoch", trainer.current_epoch + 1)

    def _finish_cycle(self, trainer: Trainer) -> None:
        state, module = get_datamodule(trainer).state, get_module(trainer)
        self._seconds = time.monotonic() - self._clock_origin
        log_scalars(trainer, "train", module.pop_metrics() | {"updates": trainer.global_step, "seconds": self._seconds})
        state.cycle_finished, module.trained_steps = True, state.schedule.steps

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._cycle = self.run_cycle(trainer)
        next(self._cycle)

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        next(self._cycle, None)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= get_datamodule(trainer).state.schedule.last_cycle

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            raise LitWMError("trainer.predict is not supported: call the module's act, reconstruct or predict.")
        data, module = get_datamodule(trainer), get_module(trainer)
        if stage == "fit":
            configure_trainer_for_cycles(trainer)
            self._seconds = 0.0
        module.bind_datamodule(data)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With data.overlap, schedule.steps lags schedule.target until the collected episodes are added.
        schedule = get_datamodule(trainer).state.schedule
        set_logger_step_source(trainer, lambda: max(schedule.steps, schedule.target))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        set_logger_step_source(trainer, lambda: get_module(trainer).trained_steps or 0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, module = get_datamodule(trainer), get_module(trainer)
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
            raise LitWMError("ReduceLROnPlateau is not supported: use a scheduler that counts updates or cycles.")
        data.fill_replay(lambda count: begin_phase(trainer, "loading replay", count))
        module.run_id = data.state.run_id
        self._will_compile = bool(module.fast.resolve_for(module.device).compile)
        self._clock_origin = time.monotonic() - self._seconds
        trainer.should_stop = data.state.schedule.last_cycle

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        set_logger_step_source(trainer, None)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seconds = state_dict["seconds"]


def _step_schedulers(trainer: Trainer, interval: str, count: int) -> None:
    """Step the schedulers of `interval` that are due at `count`. Lightning does not, under manual optimisation."""
    for config in trainer.lr_scheduler_configs:
        if config.interval == interval and count % config.frequency == 0:
            config.scheduler.step()  # type: ignore[call-arg]
