"""The mutable state of one run, which the datamodule and the callbacks share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_wm.datamodules.schedule import Schedule
from lit_wm.envs.episode import Episode

COUNTERS = ("steps", "target", "previous_target", "episodes")


@dataclass
class RunState:
    """Each `fit` creates a new instance, so state passes between runs only through a checkpoint."""

    schedule: Schedule
    run_dir: Path | None
    run_id: str | None = None
    """Links checkpoints and modules to the run directory. None for a run created before version 0.3.0."""
    initial_weights: str | None = None
    """The steps and the hash of the module's weights before this run, unless they were newly initialised."""
    cycle_finished: bool = True
    saved_steps: int = 0
    """The step count of the latest checkpoint on disk."""
    checkpoint: dict[str, Any] = field(default_factory=dict)
    """The datamodule's state in the checkpoint that this launch resumed from."""
    trained_content_ids: set[str] = field(default_factory=set)
    """The module's `trained_on` set. No clip or recording in it counts as held out."""
    privileged_keys: tuple[str, ...] = ()
    """The ground-truth keys that the module needs in its batches."""
    evaluation_episode_count: int = 1
    evaluation_episodes: list[Episode] = field(default_factory=list)
    """The episodes of the current evaluation or test, which the loaders yield."""

    @property
    def directory(self) -> Path:
        assert self.run_dir, "the RunDirectory callback sets run_dir before training"
        return self.run_dir

    @property
    def is_complete(self) -> bool:
        return self.schedule.last_cycle and self.cycle_finished

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self.schedule, name) for name in COUNTERS}
        return counters | {"cycle_finished": self.cycle_finished, "run_id": self.run_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.checkpoint, self.run_id, self.saved_steps = state_dict, state_dict.get("run_id"), state_dict["steps"]
        for name in COUNTERS:
            setattr(self.schedule, name, state_dict[name])
