"""The LightningDataModule for online training: simulators fill the replay, and each episode is saved."""

import math
import os
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lit_wm.common.errors import LitWMError, check_minimum
from lit_wm.common.files import compute_content_id
from lit_wm.datamodules import clip_splits
from lit_wm.datamodules.base import LazyLoader, ReplayDataModule, resolve_path
from lit_wm.datamodules.prefill import check_prefill
from lit_wm.datamodules.recordings import ActionClasses, Recordings
from lit_wm.datamodules.replay import BeginProgress
from lit_wm.datamodules.schedule import Schedule
from lit_wm.datamodules.store import EpisodeStore
from lit_wm.engine import distributed
from lit_wm.engine.batches import Batch, stack_sequences, to_rows
from lit_wm.envs import EnvConfig, EnvSpec
from lit_wm.envs.config import ENV_VERSION, Split
from lit_wm.envs.distractors.catalogue import list_video_clips, split_video_clips
from lit_wm.envs.distractors.clips import check_clips
from lit_wm.envs.episode import Episode, compute_episode_id, list_episode_files
from lit_wm.envs.keys import RENDER
from lit_wm.envs.pool import DEFAULT_TIMEOUT_SECONDS, SimulatorPool
from lit_wm.envs.vector import VectorSimulator

DEFAULT_CAPACITY, DEFAULT_PREFILL_CAPACITY = 25_000, 1_000_000


class OnlineDataModule(ReplayDataModule):
    """Collects episodes from simulators.

    Args:
        task: A DMC suite task such as walker_run, jaco_reach_top_left, car_racing, robosuite_door, robosuite_lift,
            robosuite_two_arm_peg_in_hole, synthetic_reach, gym:ID, gym:MODULE:ID, the path of a gym.Env class or of a
            function that returns one, or vector: and an id or a path, for a batch of num_envs environments.
        env_kwargs: Arguments for a Gymnasium environment.
        distractors: Any of shifted_agent, natural_video, procedural_clutter, video_easy, video_hard,
            color_hard, moving_view, occlusion, eval_easy and eval_extreme, or the class path of a Distractor.
        videos: Clips, or directories of frames, for the video distractors. Without them natural_video
            becomes procedural_clutter, and video_hard downloads the benchmark's.
        held_out_clips: How many of the last clips evaluation and test reserve, half each. By default a fifth.
        motion: A run directory whose episodes the shifted agent replays, instead of the built-in motion.
        action_repeat: Simulator steps for each action.
        time_limit: Simulator steps in an episode. By default the task's own.
        fast_render: Render with less tessellation and smaller shadow maps.
        prefill_episodes: Recordings to load into the replay at the start. They do not count towards env_steps.
        num_envs: Maximum number of episodes collected in parallel.
        workers: Simulator processes for each rank. By default as many as cores and episodes allow.
        prefill_steps: Steps of the first cycle, which uses random actions unless the module has a trained policy. It
            is at least one sequence long.
        overlap: Collect a cycle's episodes during its updates instead of before them, if the module supports it.
        replay_capacity: Maximum frames kept for sampling. By default 25,000, or two whole episodes if that is more.
            With prefill_episodes the default is 1,000,000, so that the recordings are not evicted early.
        blend_edges: Blend the agent's partially covered edge pixels with the video instead of the clean background.
        twin_shift: The shifted agent's offset, as [down, right] in fractions of the frame. [0, 0] is behind the agent.
        video_frames: natural_video loops over only this many frames, as in AD3's paper. With null it shows every clip.
        env_version: The revision of the built-in tasks and distractors. 1 is that of lit_wm 0.2.0 and earlier.
        simulator_timeout: Seconds that a simulator process may take to start, reset or step before the run stops.
    """

    adjustable = (*ReplayDataModule.adjustable, "videos", "motion", "num_envs", "workers", "overlap", "replay_capacity")
    adjustable += ("simulator_timeout",)
    run_caches = (*ReplayDataModule.run_caches, "store", "prefill_rows")

    def __init__(
        self,
        task: str = "cheetah_run",
        env_kwargs: dict[str, Any] | None = None,
        distractors: list[str] | str = "",
        videos: str | None = None,
        held_out_clips: int | None = None,
        motion: str | None = None,
        action_repeat: int = 2,
        time_limit: int | None = None,
        fast_render: bool = True,
        prefill_episodes: str | None = None,
        num_envs: int = 10,
        workers: int | None = None,
        prefill_steps: int = 5000,
        overlap: bool = True,
        replay_capacity: int | None = None,
        blend_edges: bool = True,
        twin_shift: list[float] | None = None,
        video_frames: int | None = None,
        env_version: int = ENV_VERSION,
        simulator_timeout: float = DEFAULT_TIMEOUT_SECONDS,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        names = distractors.replace(",", " ").split() if isinstance(distractors, str) else list(distractors)
        if videos is None:
            names = ["procedural_clutter" if name == "natural_video" else name for name in names]
        for name in (name for name in [task, *names] if not isinstance(name, str) or "__main__" in name):
            raise LitWMError(f"Simulator processes cannot import {name}. Pass a class path outside __main__.")
        videos, motion, self.prefill_episodes = map(resolve_path, (videos, motion, prefill_episodes))
        self.settings.update(distractors=names, videos=videos, motion=motion, prefill_episodes=self.prefill_episodes)
        resolved: dict[str, Any] = {"distractors": tuple(names), "env_kwargs": env_kwargs or {}}
        self.env = EnvConfig(**{field.name: self.settings[field.name] for field in fields(EnvConfig)} | resolved)
        self.num_envs, self.workers, self.prefill_steps = num_envs, workers, prefill_steps
        self.overlap = overlap and not self.env.is_vector  # It would share this process's OpenGL and CUDA state.
        self.replay_capacity = replay_capacity

    @cached_property
    def store(self) -> EpisodeStore:
        return EpisodeStore(self.state.directory / "episodes")

    @cached_property
    def pool(self) -> SimulatorPool | VectorSimulator:
        if self.env.is_vector:
            return VectorSimulator(self.env, math.ceil(self.num_envs / self.rank_count))
        check_clips(list_video_clips(self.env))
        core_count = (os.process_cpu_count() or 1) // self._local_rank_count
        worker_count = self.workers or max(1, core_count - self.overlap)
        return SimulatorPool(self.env, worker_count, self.seed, self._device.index, self.settings["simulator_timeout"])

    @cached_property
    def spec(self) -> EnvSpec:
        spec = self.pool.describe_env().spec
        if not self.trainer:  # The GPU to render on is not known yet.
            vars(self).pop("pool").close()
        return spec

    @cached_property
    def recordings(self) -> Recordings:
        spec, first_class = self.spec, int(np.min(getattr(self.spec.action_codec.space, "start", 0)))
        classes: ActionClasses = (first_class, spec.action_size) if spec.discrete else "continuous"
        recordings = self.read_recordings(str(self.prefill_episodes), classes)
        recordings.split_joint_actions(spec.action_classes)
        return recordings

    def make_schedule(self) -> Schedule:
        cycle_steps = self.cycle_steps or self.num_envs * self.spec.time_limit
        # The first cycle must collect at least sequence_length frames, however short its episodes are.
        prefill_steps = max(self.prefill_steps, self.sequence_length * self.env.action_repeat)
        return Schedule(self.env_steps, cycle_steps, prefill_steps, self.updates_per_step)

    @property
    def description(self) -> str:
        return " + ".join([self.env.task, *self.env.distractors])

    def get_raw_spaces(self) -> tuple[gym.Space, gym.Space]:
        """Return the environment's raw observation and action spaces, for an external `model.policy`."""
        if (self.env.is_custom or self.env.task == "car_racing") and self.env.distractors:
            raise LitWMError("data.distractors must be empty: they do not change model.policy's raw observations.")
        if RENDER in self.spec.image_keys:
            raise LitWMError("model.policy needs an image in the observation. Select one with data.observation_key.")
        return self.pool.get_raw_spaces()

    @property
    def notes(self) -> list[str]:
        prefill_notes = self.recordings.notes if self.prefill_episodes and not self.state.checkpoint else []
        notes, training_count = self.pool.describe_env().notes + prefill_notes, len(self.contents["training"])
        if training_count:
            counts = [len(self.list_held_out_clips(split)) or "the same" for split in ("validation", "test")]
            notes.append(f"Clips: {training_count} for training, {counts[0]} for evaluation and {counts[1]} for test.")
        elif {"procedural_clutter", "eval_extreme"} & set(self.env.distractors):
            notes.append("The background is procedural_clutter, not the natural video benchmark. Set --data.videos.")
        return notes

    @cached_property
    def contents(self) -> dict[str, dict[str, str]]:
        training, held_out = (
            {key: clip_splits.get_clip_name(clip) for key, clip in clips.items()}
            for clips in split_video_clips(self.env)
        )
        motion = list_episode_files(Path(self.env.motion) / "episodes") if self.env.motion else []
        return {"training": training, "held_out": held_out, "motion": {compute_content_id([p]): p.name for p in motion}}

    def get_resolved_settings(self) -> dict[str, Any]:
        return {"held_out_clips": len(self.contents["held_out"])}

    def list_held_out_clips(self, split: Split) -> list[str]:
        """Return the names of the held-out clips that `split` shows."""
        return list(map(clip_splits.get_clip_name, clip_splits.get_held_out_clips(self.env, split).values()))

    def check_clips_held_out(self, split: Split) -> None:
        clip_splits.check_clips_held_out(self.env, split, self.state.trained_content_ids)

    def val_dataloader(self) -> LazyLoader:
        """Return a loader that yields each evaluation episode as a batch of size 1."""
        return LazyLoader(self.state.evaluation_episode_count, self._iterate_evaluation_batches)

    def _iterate_evaluation_batches(self) -> Iterator[Batch]:
        for episode in self.state.evaluation_episodes:
            yield stack_sequences([to_rows(episode, self.state.privileged_keys)])

    @property
    def episode_rows(self) -> int:
        return math.ceil(self.spec.time_limit / self.env.action_repeat) + 1

    @cached_property
    def prefill_rows(self) -> int:
        """Frames in `prefill_episodes`. A resumed run has its own copy, and does not read the original recordings."""
        if self.state.checkpoint:
            return self.state.checkpoint.get("prefill_rows", 0)
        return self.recordings.rows if self.prefill_episodes else 0

    @cached_property
    def replay_rows(self) -> int:
        """The replay's capacity, limited to the frames that the run can produce."""
        if self.spec.terminates:  # Worst case: one-step episodes, then a last batch of full-length episodes.
            collected_rows = 2 * self.env_steps + (self.num_envs + 1) * self.episode_rows
        else:
            collected_rows = math.ceil(self.env_steps / self.spec.time_limit) * self.episode_rows
        default_capacity = max(DEFAULT_PREFILL_CAPACITY if self.prefill_rows else DEFAULT_CAPACITY, self._min_capacity)
        return min(self.replay_capacity or default_capacity, self.prefill_rows + collected_rows)

    @property
    def _min_capacity(self) -> int:
        return self.prefill_rows + 2 * self.episode_rows * (self.num_envs if self.env.is_vector else 1)

    def check_settings(self) -> None:
        check_minimum(self._min_capacity, "data", replay_capacity=self.replay_capacity)
        if self.spec.terminates:  # The first cycle must collect at least sequence_length frames.
            check_minimum(self.sequence_length * self.env.action_repeat, "", env_steps=self.env_steps)
        if self.prefill_episodes and not self.state.checkpoint:
            check_prefill(self.recordings, str(self.prefill_episodes), self.spec, self._prefill_range)
        self.check_clips_held_out("validation")
        self.check_clips_held_out("test")
        if self.state.privileged_keys and (self.prefill_episodes or "shifted_agent" not in self.env.distractors):
            raise LitWMError("Ground-truth distractor actions need the shifted_agent distractor, and no recordings.")
        super().check_settings()

    @property
    def _prefill_range(self) -> list[list[float]] | None:
        is_scaled = self.recordings.normalised or (not self.env.is_custom and self.recordings.declared_range)
        return self.action_range or (self.recordings.declared_range if is_scaled else self.spec.action_range)

    def teardown(self, stage: str) -> None:
        if "pool" in vars(self):
            vars(self).pop("pool").close()

    def reset_run(self) -> None:
        if "store" in vars(self):
            self.store.close()
        super().reset_run()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def allocate_episode_ids(self) -> range:
        """Return ids for the next parallel episodes: enough to reach the cycle's target, and at most `num_envs`."""
        schedule, length = self.state.schedule, float(self.spec.time_limit)
        if self.spec.terminates and self.replay.spans:  # Episodes may be much shorter than time_limit.
            recent_spans = list(islice(reversed(self.replay.spans), self.num_envs))
            length = self.env.action_repeat * fmean(span.length - 1 for span in recent_spans)
        end = schedule.budget if self.env.is_vector else schedule.target  # A vector environment steps all in any case.
        count = min(self.num_envs, math.ceil((end - schedule.steps) / length))
        schedule.episodes += count
        return range(schedule.episodes - count, schedule.episodes)

    def add_episode(self, episode_id: int, episode: Episode) -> None:
        self.replay.add_episode(episode_id, episode)
        self.state.trained_content_ids.add(compute_episode_id(episode))
        self.state.schedule.steps += int(episode["sim_steps"].sum())
        if distributed.get_rank() == 0:
            self.store.save_episode(episode_id, episode)

    def state_dict(self) -> dict[str, Any]:
        self.store.wait_for_writes()  # A checkpoint must list only episodes that are on disk.
        entries = [[span.episode_id, span.length] for span in self.replay.spans]
        return super().state_dict() | {"replay": torch.tensor(entries), "prefill_rows": self.prefill_rows}

    def fill_replay(self, begin_progress: BeginProgress) -> None:
        self.state.trained_content_ids.update(clip_splits.list_training_ids(self.env))
        if self.state.checkpoint:
            entries = self.state.checkpoint["replay"].tolist()
            self.store.restore_replay(self.replay, entries, self.skip_damaged_episodes, begin_progress)
        if distributed.get_rank() == 0:
            self.store.archive_superseded_episodes(self.state.schedule.episodes)
        if self.prefill_episodes and not self.state.checkpoint:
            schedule, advance = self.state.schedule, begin_progress(len(self.recordings.episodes))
            for episode in self.recordings.episodes:
                self.add_episode(schedule.episodes, self.recordings.open_episode(episode, self._prefill_range))
                self.state.trained_content_ids.update(episode.ids)
                self.store.wait_for_writes()  # Otherwise all episodes would be memory-mapped at once.
                schedule.episodes += 1
                advance()
