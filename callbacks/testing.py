"""The test loop: scores a module in the simulator and writes a video, or scores it on recordings."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_wm.callbacks._module import get_module
from lit_wm.common.errors import LitWMError
from lit_wm.common.video import write_video
from lit_wm.datamodules import OfflineDataModule, OnlineDataModule, get_datamodule, get_datamodule_as
from lit_wm.engine.fast_module import FastModule
from lit_wm.engine.logs import begin_phase, log_scalars
from lit_wm.engine.protocols import SupportsPolicy
from lit_wm.envs.episode import Episode, compute_return, compute_success_rate
from lit_wm.evaluation import video
from lit_wm.evaluation.rollout import evaluate_policy
from lit_wm.runs.provenance import belongs_to_run, describe_launch
from lit_wm.runs.run_directory import is_run_directory
from lit_wm.runs.scores import save_test_result

log = logging.getLogger("lit_wm")
VIDEO_EPISODE_COUNT = 3
RecordingScorer = Callable[[FastModule, OfflineDataModule], dict[str, Any]]


class Testing(Callback):
    """`result` holds the last test's scores. They are saved in the run directory if the module was trained there.

    Args:
        score_recordings: On recordings, a function that returns further entries of the result.
        details: Further settings that define the test, to be saved with it.
    """

    def __init__(self, score_recordings: RecordingScorer | None = None, details: dict[str, Any] | None = None) -> None:
        self._score_recordings, self._details = score_recordings, details or {}
        self.result: dict[str, Any] = {}

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, self._video_episodes = get_datamodule(trainer), dict[int, Episode]()
        if not isinstance(data, OfflineDataModule):
            self.result = self._test_policy(trainer)
            return
        scores = self._score_recordings(get_module(trainer), data) if self._score_recordings else {}
        data.check_has_held_out()
        self.result = {"recordings": data.episodes, "episodes": [episode.name for episode in data.held_out]} | scores
        torch.manual_seed(data.seed)

    def _test_policy(self, trainer: Trainer) -> dict[str, Any]:
        data, module = get_datamodule_as(trainer, OnlineDataModule), get_module(trainer)
        if not isinstance(module, SupportsPolicy):
            raise LitWMError(f"{type(module).__name__} has no policy to test.")
        count = data.state.evaluation_episode_count

        def run_test(agent: SupportsPolicy, name: str) -> dict[int, Episode]:
            advance = begin_phase(trainer, f"testing {name}".strip(), count * data.spec.time_limit)
            return evaluate_policy(data, agent, "test", advance)

        if not (by_seed := run_test(module, "")):
            raise LitWMError("The simulation diverged in every episode.")
        self._video_episodes = dict(list(by_seed.items())[:VIDEO_EPISODE_COUNT])
        episodes = data.state.evaluation_episodes = list(by_seed.values())
        returns = [compute_return(episode) for episode in episodes]
        scores: dict[str, Any] = {"returns": returns, "mean": float(np.mean(returns)), "std": float(np.std(returns))}
        log_scalars(trainer, "test", {"return": scores["mean"], "return_std": scores["std"]})
        scores |= {"diverged_episodes": count - len(returns)} | compute_success_rate(episodes)
        scores |= module.compute_test_results(episodes, lambda agent, name: list(run_test(agent, name).values()))
        return scores | {"environment": asdict(data.env), "held_out_clips": data.list_held_out_clips("test")}

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, module = get_datamodule(trainer), get_module(trainer)
        if isinstance(data, OfflineDataModule):
            logged = {tag: float(value) for tag, value in trainer.callback_metrics.items() if tag.startswith("test/")}
            self.result = {"losses": {tag.removeprefix("test/"): value for tag, value in logged.items()}} | self.result
        self.result |= {"trained_steps": module.trained_steps, "seed": data.seed} | self._details
        self.result |= {"data": data.settings, "model": module.get_model_config(), "contents": data.contents}
        self.result["launch"] = describe_launch(module.device) | {"precision": trainer.precision}
        if not (trainer.is_global_zero and (run_dir := data.state.run_dir) and is_run_directory(run_dir)):
            return
        if module.trained_steps is None or not belongs_to_run(module.run_id, run_dir):
            return log.warning("The result is not saved in %s, because this module is not from that run.", run_dir)
        log.info("Wrote %s, with a permanent copy in %s", run_dir / "test.json", save_test_result(run_dir, self.result))
        if first_frames := list(islice(frames := self._iterate_video_frames(trainer), 1)):
            write_video(run_dir / "test.mp4", chain(first_frames, frames))
            log.info("Wrote %s", run_dir / "test.mp4")

    def _iterate_video_frames(self, trainer: Trainer) -> Iterator[np.ndarray]:
        for seed, episode in self._video_episodes.items():
            data = get_datamodule_as(trainer, OnlineDataModule)
            large_frames = video.render_large_frames(data.env, data.seed, seed, episode)
            if large_frames.size:  # A state-based environment may have no frames.
                yield from video.compose_video_frames(get_module(trainer), episode, large_frames)
