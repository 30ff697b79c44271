"""Runs the validation loop when it is due, on episodes that are never trained on."""

from functools import partial

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_wm.callbacks._module import get_module
from lit_wm.datamodules import OfflineDataModule, OnlineDataModule, get_datamodule
from lit_wm.engine.lightning_internals import set_validation_due
from lit_wm.engine.logs import begin_phase, log_scalars
from lit_wm.engine.protocols import SupportsPolicy, SupportsReconstruction, SupportsVisualization
from lit_wm.envs.episode import Episode, compute_return, compute_success_rate
from lit_wm.evaluation.codes import compute_code_scores
from lit_wm.evaluation.image_grids import MAX_CLIP_COUNT, draw_image_rows
from lit_wm.evaluation.media import MEDIA_LOGGERS, log_image_grids
from lit_wm.evaluation.rollout import evaluate_policy
from lit_wm.evaluation.separation import compute_separation_scores
from lit_wm.settings.constructors import HyperparameterMixin


class Evaluation(HyperparameterMixin, Callback):
    """Evaluation, with its images and separation scores. On recordings it scores the held-out episodes.

    Args:
        every: Simulator steps between evaluations. The first cycle and the last always have one.
        episodes: Episodes in each evaluation, and in `test`. The separation probes need two.
    """

    section = "evaluation"

    def __init__(self, every: int = 50_000, episodes: int = 10) -> None:
        self.every, self.episodes = every, episodes

    def schedule_evaluation(self, trainer: Trainer) -> None:
        schedule = get_datamodule(trainer).state.schedule
        set_validation_due(trainer, bool(schedule.count_due(self.every)) or schedule.last_cycle)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        get_datamodule(trainer).state.evaluation_episode_count = self.episodes

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        set_validation_due(trainer, False)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, module = get_datamodule(trainer), get_module(trainer)
        if isinstance(data, OfflineDataModule):
            data.seed_phase("validation")
            recordings = data.held_out or data.training[:MAX_CLIP_COUNT]
            _log_images(trainer, [data.open_episode(episode) for episode in recordings[:MAX_CLIP_COUNT]])
            module.finish_evaluation(data.iterate_selection_episodes(), None)
            begin_phase(trainer, "validating")
        elif isinstance(data, OnlineDataModule) and (agent := module.get_training_agent()):
            evaluate = partial(_evaluate_agent, trainer, data)
            if episodes := evaluate(agent, ""):
                module.finish_evaluation(episodes, evaluate)
            if episodes and trainer.is_global_zero:
                _log_images(trainer, episodes)
                _log_ground_truth_scores(trainer, episodes)
            data.state.evaluation_episodes = episodes


def _evaluate_agent(trainer: Trainer, data: OnlineDataModule, agent: SupportsPolicy, name: str) -> list[Episode]:
    """Return the evaluation episodes of `agent`, and log their scores with `name`, if any, as a suffix."""
    count, suffix = data.state.evaluation_episode_count, name and f"_{name}"
    advance = begin_phase(trainer, "evaluating", count * data.spec.time_limit)
    episodes = list(evaluate_policy(data, agent, "evaluation", advance).values())
    if returns := [compute_return(episode) for episode in episodes]:
        scores = {f"return{suffix}": float(np.mean(returns)), f"return{suffix}_std": float(np.std(returns))}
        log_scalars(trainer, "eval", scores | {k + suffix: v for k, v in compute_success_rate(episodes).items()})
    if diverged_count := count - len(episodes):
        log_scalars(trainer, "eval", {f"diverged_episodes{suffix}": diverged_count})
    return episodes


def _log_images(trainer: Trainer, episodes: list[Episode]) -> None:
    module, loggers = get_module(trainer), [log for log in trainer.loggers if isinstance(log, MEDIA_LOGGERS)]
    if loggers and trainer.is_global_zero and module.env.cameras and isinstance(module, SupportsVisualization):
        begin_phase(trainer, "drawing")
        log_image_grids(loggers, draw_image_rows(module, episodes), module.trained_steps or 0)


def _log_ground_truth_scores(trainer: Trainer, episodes: list[Episode]) -> None:
    module = get_module(trainer)
    begin_phase(trainer, "scoring separation")
    if module.labeller:
        log_scalars(trainer, "iag", compute_code_scores(module.labeller, episodes))
    if isinstance(module, SupportsReconstruction) and "clean" in episodes[0]:
        log_scalars(trainer, "separation", compute_separation_scores(module, episodes))
