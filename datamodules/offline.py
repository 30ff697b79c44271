"""The LightningDataModule for offline training on recordings."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import batched
from typing import Any

import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules.base import LazyLoader, ReplayDataModule, resolve_path
from lit_wm.datamodules.recordings import Recordings
from lit_wm.datamodules.recordings.cache import CachedEpisode
from lit_wm.datamodules.replay import BeginProgress
from lit_wm.datamodules.schedule import Schedule
from lit_wm.engine import distributed
from lit_wm.engine.batches import Batch, stack_sequences, to_rows
from lit_wm.envs import EnvSpec
from lit_wm.envs.config import RECORDINGS
from lit_wm.envs.episode import (
    SAMPLE_DIRECTORY,
    SAMPLE_FRAMES,
    Episode,
    has_format_version,
    list_episode_files,
    make_episode_filename,
    save_episode,
    select_sample_indices,
)

DEFAULT_CYCLE_STEPS = 1000
READER_VERSION = 2
MAX_OPEN_EPISODES = 64  # Each holds a file descriptor.


class OfflineDataModule(ReplayDataModule):
    """Trains on recordings. No simulator runs: each of `env_steps` only counts for `updates_per_step` updates.

    Args:
        episodes: The recordings: .npz files, ALOHA's, robomimic's or V-D4RL's .hdf5, or a LeRobot or Minari data set.
        validation_share: The fraction of the episodes that is held out.
        reader_version: The revision of the readers of recordings. 1 is that of lit_wm 0.2.0 and earlier.
    """

    adjustable = (*ReplayDataModule.adjustable, "episodes")

    def __init__(
        self, episodes: str, validation_share: float = 0.1, reader_version: int = READER_VERSION, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if reader_version not in range(1, READER_VERSION + 1):
            raise LitWMError(f"data.reader_version must be from 1 to {READER_VERSION}, not {reader_version}.")
        self.selection = self.selection._replace(is_legacy=reader_version == 1)
        if self.observation_key not in (None, self.selection.keys):
            raise LitWMError("data.camera and data.observation_key differ. Set only data.observation_key.")
        self.episodes = self.settings["episodes"] = str(resolve_path(episodes))
        self.validation_share, self._uses_pretrained_range = validation_share, False
        self._pretrained_spec: EnvSpec | None = None

    @cached_property
    def recordings(self) -> Recordings:
        """The recordings, with integer actions encoded as the pretrained module, if any, expects them."""
        recordings, pretrained = self.read_recordings(self.episodes), self._pretrained_spec
        if pretrained is None or recordings.integer_classes is None or recordings.action_size == pretrained.action_size:
            return recordings
        if pretrained.discrete:
            return self.read_recordings(self.episodes, (recordings.integer_classes[0], pretrained.action_size))
        return self.read_recordings(self.episodes, "continuous")

    def make_schedule(self) -> Schedule:
        return Schedule(self.env_steps, self.cycle_steps or DEFAULT_CYCLE_STEPS, 0, self.updates_per_step)

    @cached_property
    def _validation_split(self) -> list[CachedEpisode]:
        """The validation episodes: evenly spaced, and independent of the seed."""
        episodes, fraction = self.recordings.episodes, self.validation_share
        max_count = len(episodes) if fraction == 1 else len(episodes) - 1
        count = min(max(round(fraction * len(episodes)), fraction > 0), max_count)
        return [episodes[(2 * index + 1) * len(episodes) // (2 * count)] for index in range(count)]

    @cached_property
    def training(self) -> list[CachedEpisode]:
        validation = set(self._validation_split)
        return [episode for episode in self.recordings.episodes if episode not in validation]

    @property
    def held_out(self) -> list[CachedEpisode]:
        """The validation split without trained-on episodes. In a test where some are trained on, all other episodes."""
        trained_ids = self.state.trained_content_ids | (set() if self._is_testing else self._get_training_ids())
        new_episodes = [episode for episode in self.recordings.episodes if episode.ids.isdisjoint(trained_ids)]
        if self._is_testing and len(new_episodes) < len(self.recordings.episodes):
            return new_episodes
        return [episode for episode in self._validation_split if episode.ids.isdisjoint(trained_ids)]

    def _get_training_ids(self) -> set[str]:
        return {episode_id for episode in self.training for episode_id in episode.ids}

    def iterate_selection_episodes(self) -> Iterator[Episode]:
        """Yield episodes on which a module may select among its variants. They then no longer count as held out.

        They are half of the validation split or, if that has fewer than two episodes, training episodes.
        """
        episodes = self._validation_split[::2] if len(self._validation_split) > 1 else self.training
        for episode in episodes[:: 1 + len(episodes) // MAX_OPEN_EPISODES]:
            self.state.trained_content_ids.update(episode.ids)
            yield self.open_episode(episode)

    @property
    def _is_testing(self) -> bool:
        return bool(self.trainer and self.trainer.state.fn != "fit")

    @cached_property
    def contents(self) -> dict[str, dict[str, str]]:
        roles = {"training": self.training, "held_out": self._validation_split}
        return {role: {episode.content_id: episode.name for episode in episodes} for role, episodes in roles.items()}

    @cached_property
    def spec(self) -> EnvSpec:
        recordings, bounds = self.recordings, self.action_range
        if bounds is None and not (recordings.normalised or self._uses_pretrained_range):
            actions = np.concatenate([episode.action[1:] for episode in self.training or self._validation_split])
            bounds = recordings.find_action_range(actions)
        codecs = recordings.episodes[0].metadata.codecs or {}
        return EnvSpec(
            image_size=self.selection.image_size,
            action_size=recordings.action_size,
            terminates=any(episode.metadata.terminated for episode in recordings.episodes),
            action_repeat=1,
            task=RECORDINGS,
            discrete=recordings.discrete,
            has_rewards=recordings.has_rewards,
            action_range=bounds,
            image_keys=recordings.keys.images,
            vector_keys=recordings.keys.vectors,
            vector_size=recordings.vector_size,
            action_classes=recordings.action_classes,
            action_format=codecs.get("action"),
            observation_format=codecs.get("observation"),
            recorded_repeat=recordings.episodes[0].metadata.action_repeat or None,
        )

    def set_action_range_from(self, pretrained_spec: EnvSpec) -> None:
        """Scale actions as the module of `pretrained_spec` expects, unless `action_range` is set."""
        self._pretrained_spec = pretrained_spec
        if self.settings["action_range"] is None:
            self._uses_pretrained_range = pretrained_spec.task == RECORDINGS or not self.recordings.normalised
            self.action_range = pretrained_spec.action_range if self._uses_pretrained_range else None
            vars(self).pop("spec", None)

    @property
    def description(self) -> str:
        rewards = "" if self.spec.has_rewards else ", with no rewards"
        return f"{len(self.training)} recorded episodes ({len(self.held_out)} more are held out){rewards}"

    @property
    def notes(self) -> list[str]:
        return self.recordings.notes

    @property
    def episode_rows(self) -> int:
        return max(map(len, self.training))

    @cached_property
    def replay_rows(self) -> int:
        return sum(map(len, self.training))

    def get_resolved_settings(self) -> dict[str, Any]:
        return {"action_range": self.spec.action_range}

    def check_settings(self) -> None:
        if not self.training:
            raise LitWMError(f"data.validation_share={self.validation_share} leaves no episode to train on. Lower it.")
        if self.state.privileged_keys:
            raise LitWMError("Ground-truth distractor actions need the shifted_agent distractor, and no recordings.")
        if not self.matches_fingerprint(self.state.checkpoint):
            raise LitWMError(f"{self.episodes} differs from the checkpoint's data. Restore its episodes.")
        super().check_settings()

    def check_has_held_out(self) -> None:
        if not self.held_out:
            raise LitWMError("No episode is held out. Pass --data.validation_share 1 to test on all new episodes.")

    def matches_fingerprint(self, state: dict[str, Any]) -> bool:
        """Return whether the recordings match the hash in `state`, which only version 1 checkpoints store."""
        return "fingerprint" not in state or state["fingerprint"] == self.recordings.fingerprint

    def open_episode(self, episode: CachedEpisode) -> Episode:
        return self.recordings.open_episode(episode, self.spec.action_range)

    def fill_replay(self, begin_progress: BeginProgress) -> None:
        self.state.trained_content_ids.update(self._get_training_ids())
        advance = begin_progress(len(self.training))
        for index, episode in enumerate(self.training):
            self.replay.add_episode(index, self.open_episode(episode))
            advance()
        self.state.schedule.episodes = len(self.training)
        if distributed.get_rank() == 0 and not self.state.schedule.target:
            self._save_sample()

    def _save_sample(self) -> None:
        directory = self.state.directory / SAMPLE_DIRECTORY
        for stale_path in filter(has_format_version, list_episode_files(directory)):
            stale_path.unlink()
        for index in select_sample_indices(list(map(len, self.training))):
            episode = {key: rows[:SAMPLE_FRAMES] for key, rows in self.open_episode(self.training[index]).items()}
            save_episode(directory / make_episode_filename(index, len(episode["action"])), episode)

    def begin_cycle(self) -> None:
        super().begin_cycle()
        self.state.schedule.steps = self.state.schedule.target

    def val_dataloader(self) -> LazyLoader:
        """Return a loader of length at least 1, because validation logs images even with no held-out batch."""
        return LazyLoader(max(1, len(self._list_held_out_windows())), self.iterate_held_out_batches)

    def _list_held_out_windows(self) -> list[list[tuple[CachedEpisode, slice]]]:
        """Return the windows of each batch. They overlap by one frame, so each transition occurs exactly once."""
        by_length: dict[int, list[tuple[CachedEpisode, slice]]] = defaultdict(list)
        for episode in self.held_out:
            for start in range(0, len(episode) - 1, self.sequence_length - 1):
                length = min(self.sequence_length, len(episode) - start)
                by_length[length].append((episode, slice(start, start + length)))
        return [list(batch) for group in by_length.values() for batch in batched(group, self.batch_size, strict=False)]

    def iterate_held_out_batches(self) -> Iterator[Batch]:
        load_rows = lru_cache(1)(lambda episode: to_rows(self.open_episode(episode)))
        for windows in self._list_held_out_windows():
            sequences = [{key: rows[span] for key, rows in load_rows(episode).items()} for episode, span in windows]
            yield stack_sequences(sequences)
