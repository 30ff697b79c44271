"""A callback that times the phases of a run, and writes `timings.json` to its run directory."""

import json
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from lit_wm.datamodules import OnlineDataModule, get_datamodule_as
from lit_wm.engine.logs import PhaseObserver

ACTING_STEPS = 30


def get_synchronised_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


class Stopwatch(Callback, PhaseObserver):
    """In the file, `seconds` holds each phase's last duration, and `each` its seconds per unit of work.

    Args:
        warm_up: Units at the start of a phase that `each` excludes.
    """

    def __init__(self, warm_up: int = 1) -> None:
        self._warm_up = warm_up
        self._results: dict[str, Any] = {"seconds": {}, "each": {}}
        self._phase: str | None = None

    def begin_phase(self, name: str, total: int | None) -> Callable[..., None]:
        name = name.removeprefix("compiling and ")
        self._end_phase()
        self._phase, self._start_time = name, get_synchronised_time()
        self._unit_count, self._warm_up_count, self._warm_up_end = 0, 0, 0.0

        def advance(amount: int = 1) -> None:
            self._unit_count += amount
            if self._unit_count >= self._warm_up and not self._warm_up_count:
                self._warm_up_count, self._warm_up_end = self._unit_count, get_synchronised_time()

        return advance

    def _end_phase(self) -> None:
        if self._phase is not None:
            self._results["seconds"][self._phase] = get_synchronised_time() - self._start_time
            if self._unit_count > self._warm_up_count > 0:
                seconds = get_synchronised_time() - self._warm_up_end
                self._results["each"][self._phase] = seconds / (self._unit_count - self._warm_up_count)
        self._phase = None

    def on_train_batch_end(self, *args: Any) -> None:
        if "first_update_at" not in self._results:
            self._results["first_update_at"] = get_synchronised_time()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_phase()
        data = get_datamodule_as(trainer, OnlineDataModule)
        frames = np.zeros((data.num_envs, *data.spec.frame_shape, 3), np.uint8)
        policy = pl_module.policy(len(frames), explore=True)
        times = [(policy(frames), get_synchronised_time())[1] for _ in range(ACTING_STEPS)]
        self._results["each"]["acting"] = float(np.median(np.diff(times)))
        peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self._results["peak_bytes"] = torch.cuda.max_memory_reserved() if pl_module.device.type == "cuda" else peak_rss
        self._results["parameters"] = sum(parameter.numel() for parameter in pl_module.parameters())
        self._results["precision"] = trainer.precision
        (data.state.directory / "timings.json").write_text(json.dumps(self._results))
