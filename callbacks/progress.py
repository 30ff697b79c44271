"""A progress bar in simulator steps that also shows the current phase."""

import sys
import time
from collections.abc import Callable

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lit_wm.datamodules import get_datamodule
from lit_wm.engine.logs import PhaseObserver, log_scalars

TERMINAL_INTERVAL_SECONDS, LOG_INTERVAL_SECONDS = 0.2, 15.0
BAR_FORMAT = "{percentage:3.0f}%|{bar:10}| {desc}"
SCORE_LABELS = {"train/return": "return", "eval/return": "eval"}


class Progress(ProgressBar, PhaseObserver):
    """Redraws one line on a terminal. Otherwise prints a line every `LOG_INTERVAL_SECONDS` and for each new phase."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._is_terminal = True, sys.stderr.isatty()
        self._phase, self._completed = "", 0
        self._total: int | None = None
        self._shown_phases: set[str] = set()
        self._shown_at = 0.0
        self._scores: dict[str, float] = {}
        self._steps_per_second: float | None = None
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = get_datamodule(trainer).state.schedule
        self._cycle_start = self._estimate_start = time.monotonic(), schedule.steps
        self._cycle_count = 0
        if self._enabled and self._is_terminal:
            self._bar = tqdm(total=schedule.budget, bar_format=BAR_FORMAT, dynamic_ncols=True)

    def begin_phase(self, name: str, total: int | None) -> Callable[..., None]:
        self._phase, self._total, self._completed = name, total, 0
        self._show_status(force=self._is_terminal or name not in self._shown_phases)
        self._shown_phases.add(name)
        return self._advance_phase

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        self._scores = {label: float(logged[tag]) for tag, label in SCORE_LABELS.items() if tag in logged}
        now = time.monotonic(), get_datamodule(trainer).state.schedule.steps
        log_scalars(trainer, "train", {"steps_per_second": _compute_step_rate(self._cycle_start, now)})
        self._steps_per_second = _compute_step_rate(self._estimate_start, now)
        self._cycle_start, self._cycle_count = now, self._cycle_count + 1
        if self._cycle_count == 1:  # The first cycle includes start-up and compilation, so later estimates exclude it.
            self._estimate_start = self._cycle_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.begin_phase("done" if get_datamodule(trainer).state.is_complete else "stopped", None)
        self._close_bar()

    def on_exception(self, *args: object, **kwargs: object) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance_phase(self, amount: int = 1) -> None:
        self._completed += amount
        self._show_status()

    def _show_status(self, force: bool = False) -> None:
        interval = TERMINAL_INTERVAL_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS
        if not self._enabled or not (force or time.monotonic() - self._shown_at > interval):
            return
        self._shown_at = time.monotonic()
        if self.trainer.state.fn != "fit":
            end = "\r" if self._is_terminal else "\n"
            print(f"{self._phase} {self._completed}/{self._total}", end=end, file=sys.stderr)
            return
        schedule = get_datamodule(self.trainer).state.schedule
        parts = [f"{schedule.steps:,}/{schedule.budget:,} steps"]
        parts.append(f"{self._phase} {self._completed}/{self._total}" if self._total else self._phase)
        parts += [f"{label} {score:.1f}" for label, score in self._scores.items()]
        if self._steps_per_second:
            start_time, start_steps = self._cycle_start
            remaining = max(schedule.budget - start_steps, 0) / self._steps_per_second - (self._shown_at - start_time)
            parts += [f"{self._steps_per_second:.0f} steps/s", f"{tqdm.format_interval(max(remaining, 0))} left"]
        if self._bar is None:
            print(" | ".join(parts), file=sys.stderr, flush=True)
        else:
            self._bar.n = min(schedule.steps, schedule.budget)
            self._bar.set_description_str(" | ".join(parts))


def _compute_step_rate(start: tuple[float, int], end: tuple[float, int]) -> float:
    """Return the steps per second between two (time, steps) pairs."""
    return (end[1] - start[1]) / (end[0] - start[0])
