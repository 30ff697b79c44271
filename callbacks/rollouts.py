"""Collects the episodes of each cycle, before its updates or during them."""

import os
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from statistics import fmean
from threading import Event

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_wm.callbacks._module import get_module
from lit_wm.common.errors import LitWMError
from lit_wm.common.seeding import derive_seed
from lit_wm.datamodules import OnlineDataModule, get_datamodule_as
from lit_wm.engine.graphs import WARM_UP_CALLS
from lit_wm.engine.logs import begin_phase, log_scalars
from lit_wm.envs.episode import Episode, compute_return, compute_success_rate
from lit_wm.envs.pool import POLL_SECONDS
from lit_wm.evaluation.rollout import collect_episodes, gather_episodes, get_rank_seeds, run_episodes

MAX_CONSECUTIVE_DIVERGED = 20


class Rollouts(Callback):
    """The first cycle uses random actions, as does every cycle of a module that has no policy.

    With `data.overlap`, a thread collects with a copy of the policy from before the cycle's updates. Its episodes
    enter the replay after those updates, so the result does not depend on thread timing. If the updates
    use every core, the thread runs after them, because a preempted OpenMP thread stalls all the others.
    """

    _pending_job: Callable[[], list] | None = None
    _future: Future | None = None

    def start_collection(self, trainer: Trainer) -> None:
        """Collect the cycle's episodes or, with `data.overlap`, prepare the thread that will."""
        data, module = get_datamodule_as(trainer, OnlineDataModule), get_module(trainer)
        self._summaries: list[Episode] = []
        self._diverged_count = self._diverged_streak = 0
        schedule = data.state.schedule
        runner = module.get_async_policy_runner() if data.overlap and not schedule.first_cycle else None
        if not runner or schedule.steps >= schedule.target:
            return self._collect_to_target(trainer, data)
        self._episode_ids, self._cancelled = data.allocate_episode_ids(), Event()
        seeds = _get_episode_seeds(data, self._episode_ids)
        policy = runner.make_detached_policy(len(get_rank_seeds(seeds)), data.get_phase_seed("rollouts"))
        self._pending_job = partial(collect_episodes, data, policy, seeds, "training", self._raise_if_cancelled)

    def finish_collection(self, trainer: Trainer) -> None:
        """Wait for the thread, if this cycle has one, and add its episodes to the replay."""
        self._start_thread()
        if self._future:
            advance = begin_phase(trainer, "collecting")
            while not wait([self._future], POLL_SECONDS).done:
                advance(0)
            data, results, self._future = get_datamodule_as(trainer, OnlineDataModule), self._future.result(), None
            self._add_episodes(data, self._episode_ids, gather_episodes(results))
            self._collect_to_target(trainer, data)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        # Not earlier: compiling patches PyTorch for all threads, and capturing a graph forbids some CUDA calls.
        if batch_idx == WARM_UP_CALLS and _has_idle_core(trainer):
            self._start_thread()

    def on_train_epoch_end(self, *args: object, **kwargs: object) -> None:
        if self._future:  # The cycle was interrupted.
            self._cancelled.set()
            self._future.exception()
        self._future = self._pending_job = None

    on_exception = on_train_epoch_end

    def _start_thread(self) -> None:
        if self._pending_job:
            executor = ThreadPoolExecutor(1, "rollouts")
            self._future, self._pending_job = executor.submit(self._pending_job), None
            executor.shutdown(wait=False)

    def _raise_if_cancelled(self, steps: int) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def _collect_to_target(self, trainer: Trainer, data: OnlineDataModule) -> None:
        module, schedule = get_module(trainer), data.state.schedule
        data.seed_phase("rollouts")
        agent = None if schedule.first_cycle and module.random_prefill else module.get_training_agent()
        if schedule.steps < schedule.target:
            advance = begin_phase(trainer, "collecting" if agent else "prefill", schedule.target - schedule.steps)
        while schedule.steps < schedule.target:
            ids = data.allocate_episode_ids()
            with module.use_eval_mode():
                episodes = run_episodes(data, agent, _get_episode_seeds(data, ids), "training", advance)
            self._add_episodes(data, ids, episodes)
        if self._summaries:
            steps = (int(summary["sim_steps"].sum()) for summary in self._summaries)
            means = {"return": fmean(map(compute_return, self._summaries)), "episode_steps": fmean(steps)}
            counts = {"diverged_episodes": self._diverged_count, "replay_frames": len(data.replay)}
            log_scalars(trainer, "train", means | counts | compute_success_rate(self._summaries))

    def _add_episodes(self, data: OnlineDataModule, ids: range, episodes: list[Episode | None]) -> None:
        for episode_id, episode in zip(ids, episodes, strict=True):
            self._diverged_count += episode is None
            self._diverged_streak = self._diverged_streak + 1 if episode is None else 0
            if episode is not None:
                data.add_episode(episode_id, episode)
                self._summaries.append({key: episode[key] for key in {"reward", "sim_steps", "success"} & set(episode)})
        if self._diverged_streak >= MAX_CONSECUTIVE_DIVERGED:
            raise LitWMError(f"The simulation diverged in {self._diverged_streak} episodes in a row.")


def _has_idle_core(trainer: Trainer) -> bool:
    on_gpu = trainer.strategy.root_device.type == "cuda"
    return on_gpu or torch.get_num_threads() * trainer.num_devices < (os.process_cpu_count() or 1)


def _get_episode_seeds(data: OnlineDataModule, ids: range) -> list[int]:
    return [derive_seed(data.seed, "episode", episode_id) for episode_id in ids]
