"""The base of the online and offline datamodules: the schedule, the replay buffer and batch sampling."""

import inspect
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from lit_wm.common.errors import LitWMError, check_minimum
from lit_wm.common.files import to_local_path
from lit_wm.common.seeding import derive_seed
from lit_wm.datamodules.placement import Storage, StorageBackend, select_storage_backend
from lit_wm.datamodules.recordings import ActionClasses, Recordings, Selection
from lit_wm.datamodules.replay import BeginProgress, Replay
from lit_wm.datamodules.run_state import RunState
from lit_wm.datamodules.schedule import Schedule
from lit_wm.engine import distributed
from lit_wm.engine.batches import Batch
from lit_wm.engine.lightning_internals import get_attached_datamodule, set_hyperparameters
from lit_wm.envs import EnvSpec
from lit_wm.envs.frames import parse_image_size
from lit_wm.settings.constructors import HyperparameterMixin
from lit_wm.settings.limits import check_limits

EXTRA_BYTES_PER_ROW = 256
MAX_REPORTED_DIFFERENCES = 3


def get_datamodule(trainer: Trainer) -> ReplayDataModule:
    if not isinstance(data := get_attached_datamodule(trainer), ReplayDataModule):
        raise LitWMError("Pass an OnlineDataModule or an OfflineDataModule to the trainer as datamodule.")
    return data


def get_datamodule_as[T](trainer: Trainer, data_class: type[T]) -> T:
    if not isinstance(data := get_datamodule(trainer), data_class):
        raise LitWMError(f"The trainer's callbacks need an {data_class.__name__}, not an {type(data).__name__}.")
    return data


def resolve_path(path: str | PathLike | None) -> str | None:
    if path == "":
        raise LitWMError("data.episodes, data.prefill_episodes, data.videos and data.motion must not be empty strings.")
    return None if path is None else str(Path(path).expanduser().resolve())


class ReplayDataModule(HyperparameterMixin, LightningDataModule, ABC):
    """The datamodules' base class. Steps are simulator steps, and every size is the total over all ranks.

    Args:
        env_steps: Total simulator steps of the run.
        seed: Seeds the simulators, the sampling and the noise. By default that of `seed_everything`, or else 0.
        run_dir: The run directory. By default that of the trainer's logger.
        image_size: The side of each camera's frame, from 16 to 128, or its height and width, as in 96x128.
        observation_key: The images and vectors to observe, comma-separated, as in front,wrist,joints. By default the
            only image. The key render selects an environment's rendered view, and state all its vectors.
        camera: The same as observation_key, for recordings.
        swap_red_blue: Swap the red and blue channels of recordings. By default only for ALOHA's JPEGs, which are BGR.
        action_key: The key of the actions in recordings. Several comma-separated keys are concatenated.
        action_range: The lower and upper bounds of recorded actions, which are scaled to -1 and 1. By default the
            environment's or the pretrained run's, and otherwise those of the training episodes. It also sets the
            range of an environment's unbounded actions.
        cycle_steps: Steps in each cycle of collection and updates. With null, num_envs * time_limit.
        updates_per_step: Updates for each simulator step.
        batch_size: Sequences in a batch.
        sequence_length: Frames in a sequence.
        chained_sequences: Mean number of consecutive sequences across which the model's recurrent state is carried.
        replay_storage: Where the replay is stored. auto selects the first of device, memory and disk that fits.
        skip_damaged_episodes: Skip episodes that are missing or unreadable.
    """

    section = "data"
    not_settings = ("env_steps", "seed", "run_dir")
    adjustable: tuple[str, ...] = (
        *("updates_per_step", "batch_size", "sequence_length", "cycle_steps", "chained_sequences"),
        *("replay_storage", "skip_damaged_episodes"),
    )
    run_caches: ClassVar[tuple[str, ...]] = ("state", "storage_backend", "replay", "replay_rows")
    """The cached properties that belong to one run."""

    def __init__(
        self,
        env_steps: int = 1_000_000,
        seed: int | None = None,
        run_dir: str | PathLike | None = None,
        image_size: int | str | list[int] = 64,
        camera: str | None = None,
        action_key: str = "action",
        action_range: list[list[float]] | None = None,
        cycle_steps: int | None = 5000,
        updates_per_step: float = 0.1,
        batch_size: int = 16,
        sequence_length: int = 8,
        chained_sequences: int = 8,
        replay_storage: Storage = "auto",
        skip_damaged_episodes: bool = False,
        observation_key: str | list[str] | None = None,
        swap_red_blue: bool | None = None,
    ) -> None:
        super().__init__()
        check_minimum(1, "", env_steps=env_steps)
        check_limits("", {"env_steps": env_steps})
        self.env_steps, self.seed = int(env_steps), int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.run_dir = None if run_dir is None else to_local_path(run_dir, "run_dir")
        self.observation_key = ",".join(observation_key) if isinstance(observation_key, list) else observation_key
        # A single observation_key names the environment's camera, and prefill_episodes may use another name.
        use_for_recordings = "episodes" in self.settings or "," in (self.observation_key or "")
        recording_keys = camera or (self.observation_key if use_for_recordings else None)
        self.selection = Selection(recording_keys, action_key, parse_image_size(image_size), swap_red_blue)
        self.settings.update(image_size=self.selection.image_size, observation_key=self.observation_key)
        self.action_range = self.settings["action_range"]
        self.cycle_steps, self.updates_per_step = cycle_steps, updates_per_step
        self.batch_size, self.sequence_length, self.chained_sequences = batch_size, sequence_length, chained_sequences
        self.replay_storage, self.skip_damaged_episodes = replay_storage, skip_damaged_episodes
        set_hyperparameters(self, self.settings)

    @cached_property
    @abstractmethod
    def spec(self) -> EnvSpec:
        """The sizes that a module is built for. The first access starts a simulator or reads the recordings."""

    @abstractmethod
    def make_schedule(self) -> Schedule: ...

    @cached_property
    def state(self) -> RunState:
        return RunState(self.make_schedule(), self.run_dir)

    def reset_run(self) -> None:
        """Discard the state and the replay of any earlier run."""
        for name in self.run_caches:
            vars(self).pop(name, None)

    @property
    @abstractmethod
    def episode_rows(self) -> int:
        """Frames in the longest episode."""

    @cached_property
    @abstractmethod
    def replay_rows(self) -> int: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """A short description of the source of the episodes."""

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """Messages to log at the start of a run, such as the unused observation keys."""

    @cached_property
    @abstractmethod
    def contents(self) -> dict[str, dict[str, str]]:
        """File names by content id, for each role: `training`, `held_out` and any other."""

    @abstractmethod
    def fill_replay(self, begin_progress: BeginProgress) -> None:
        """Load the episodes that exist before training into the replay."""

    @classmethod
    def list_exclusive_settings(cls) -> list[str]:
        """Return the names of the settings that this class adds to those of `ReplayDataModule`."""
        return [name for name in inspect.signature(cls.__init__).parameters if name not in ("self", "kwargs")]

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the settings whose defaults are derived from the data. This may read the data."""
        return {}

    def read_recordings(self, path: str, action_classes: ActionClasses | None = None) -> Recordings:
        action_classes = "continuous" if (bounds := self.action_range) else action_classes
        recordings = Recordings(Path(path), self.selection, self.skip_damaged_episodes, action_classes)
        size = recordings.action_size
        if bounds is not None and (list(map(len, bounds)) != [size, size] or np.greater(*bounds).any()):
            raise LitWMError(
                f"data.action_range (given, or from the pretrained run) needs {size} lower bounds "
                f"and as many upper bounds for the actions in {path}, with lower <= upper; got {bounds}."
            )
        return recordings

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _local_rank_count(self) -> int:
        return self.trainer.num_devices if self.trainer else 1

    @property
    def rank_count(self) -> int:
        return self.trainer.num_devices * self.trainer.num_nodes if self.trainer else 1

    @property
    def replay_bytes(self) -> int:
        row_bytes = 3 * math.prod(self.spec.frame_shape) + 4 * self.spec.vector_size + EXTRA_BYTES_PER_ROW
        return self.replay_rows * row_bytes

    @cached_property
    def storage_backend(self) -> StorageBackend:
        directory = next(path for path in (self.state.directory.absolute() / "_").parents if path.is_dir())
        rank_count = self._local_rank_count
        return select_storage_backend(self.replay_bytes, self.replay_storage, self._device, directory, rank_count)

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.replay_rows, self.storage_backend.allocate, self.state.privileged_keys)

    def check_settings(self) -> None:
        """Raise LitWMError if a setting would fail later, or if the data differs from the resumed checkpoint's."""
        self.check_batch("data", self.batch_size, self.sequence_length)
        if not self.state.checkpoint.get("cycle_finished", True):
            raise LitWMError("Cannot resume from a checkpoint that was saved mid-cycle. Pass it as init_from instead.")
        for role, saved in self.state.checkpoint.get("contents", {}).items():
            current = self.contents[role]
            if list(saved) != list(current):
                differences = [f"{saved[key]} was modified or removed" for key in saved if key not in current]
                differences += [f"{current[key]} was added" for key in current if key not in saved]
                raise LitWMError(
                    f"The {role.replace('_', '-')} data differs from the checkpoint: "
                    f"{', '.join(differences[:MAX_REPORTED_DIFFERENCES]) or 'the order has changed'}. "
                    "Restore it, or start a new run with --init_from."
                )

    def check_frames_vary(self) -> None:
        """Raise LitWMError if a camera shows one and the same colour in every frame of the replay."""
        for index, key in enumerate(self.spec.image_keys):
            if (colour := self.replay.find_constant_colour(index, self.spec.cameras)) is not None:
                raise LitWMError(
                    f"Every frame of the camera {key} has the one colour {colour}. The simulator probably draws "
                    "nothing without a display or under SDL_VIDEODRIVER=dummy, or the camera is off."
                )

    def check_batch(self, section: str, batch_size: int, length: int, per_rank: int = 1) -> None:
        check_minimum(2, section, sequence_length=length)
        if length > self.episode_rows:
            raise LitWMError(f"{section}.sequence_length is {length}, but an episode has {self.episode_rows} frames.")
        if batch_size < per_rank * self.rank_count:
            requirement = f"each of the {self.rank_count} ranks needs at least {per_rank}"
            raise LitWMError(f"{section}.batch_size is {batch_size}, but {requirement}.")

    def begin_cycle(self) -> None:
        self.state.schedule.begin_cycle()
        self.state.cycle_finished = False

    def seed_phase(self, phase: str) -> None:
        """Seed PyTorch's global RNG from the run's seed, the cycle, `phase` and the rank only."""
        torch.manual_seed(self.get_phase_seed(phase))

    def get_phase_seed(self, phase: str) -> int:
        return derive_seed(self.seed, phase, self.state.schedule.target, distributed.get_rank())

    def sample_batches(
        self, purpose: str, count: int, batch_size: int, length: int, chain_length: int = 1
    ) -> Iterator[Batch]:
        """Yield this rank's slice of `count` batches. All ranks use one seed, so the slices partition each batch."""
        rng = np.random.default_rng(derive_seed(self.seed, purpose, self.state.schedule.target))
        rank_slice = distributed.get_rank_slice(batch_size)
        if chain_length > 1:
            yield from islice(self.replay.stream_batches(rng, batch_size, length, chain_length, rank_slice), count)
        else:
            yield from (self.replay.sample_batch(rng, batch_size, length, rank_slice) for _ in range(count))

    def train_dataloader(self) -> LazyLoader:
        count, shape = self.state.schedule.count_next_updates(), (self.batch_size, self.sequence_length)
        return LazyLoader(count, lambda: self.sample_batches("batches", count, *shape, self.chained_sequences))

    def test_dataloader(self) -> LazyLoader:
        return self.val_dataloader()

    def state_dict(self) -> dict[str, Any]:
        return self.state.state_dict() | {"contents": self.contents}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.trainer or self.trainer.state.fn == "fit":  # A test loads only the checkpoint's weights.
            self.state.load_state_dict(state_dict)


class LazyLoader:
    """A sized loader without workers, so that Lightning samples no batch before the callbacks have collected."""

    def __init__(self, length: int, make_iterator: Callable[[], Iterator[Batch]]) -> None:
        self._length, self._make_iterator = length, make_iterator

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return self._make_iterator()
