"""Loading and validation of the pretrained run that SCMA adapts."""

import shlex
from os import PathLike

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvSpec
from lit_wm.envs.config import RECORDINGS
from lit_wm.envs.episode import load_run_sample
from lit_wm.modules.clean_episodes import collect_clean_episodes
from lit_wm.modules.dreamer import Dreamer
from lit_wm.modules.two_branches import TwoBranches
from lit_wm.runs.packed import is_packed_model, resolve_run
from lit_wm.runs.pretrained import PretrainedModel


def read_clean_run(run_dir: str | PathLike, env: EnvSpec | None, needs_policy: bool) -> PretrainedModel:
    """Return the agent of `run_dir`, which must have no distractors, with a sample of its episodes.

    A packed model has no episodes, so its agent collects them.
    """
    try:
        source = PretrainedModel.from_run(run_dir, Dreamer)
        if source.config and source.config["data"].get("distractors"):
            raise LitWMError(f"--model.pretrained {run_dir} was not trained on clean pixels.")
        check_same_env(env or source.module.env, source.module.env, needs_policy)
        if source.config and is_packed_model(resolve_run(run_dir)):
            source.episodes = collect_clean_episodes(source.module, source.config["data"])
        else:
            source.episodes = load_run_sample(resolve_run(run_dir))
        if not source.episodes:
            raise LitWMError(f"--model.pretrained {run_dir} has no episodes, which the warm start needs.")
    except LitWMError as error:
        raise LitWMError(f"{error} {describe_pretraining(env)}" if env else str(error)) from error
    return source


def can_predict_frames(agent: Dreamer) -> bool:
    """Return whether the task branch of `agent` predicts a whole frame from earlier frames and actions alone."""
    return agent.has_decoder and not isinstance(agent, TwoBranches) and not agent.env.vector_size


def describe_pretraining(env: EnvSpec) -> str:
    task_flags = f"--data.task {shlex.quote(env.task)} --data.action_repeat {env.action_repeat}"
    flags = f"{'--data.episodes CLEAN' if env.task == RECORDINGS else task_flags} --data.image_size {env.image_size}"
    return f"To train one:\npython -m lit_wm fit --module Dreamer {flags} --run_dir RUN_DIR"


def check_same_env(env: EnvSpec, trained_env: EnvSpec, needs_policy: bool) -> None:
    env.check_matches(trained_env, "The pretrained agent")
    env.check_action_scale(trained_env)
    if env.task != RECORDINGS and needs_policy:
        trained_env.check_policy_trained()
    if RECORDINGS not in (env.task, trained_env.task):
        env.check_matches(trained_env, "The pretrained agent", "task", "action_repeat")
    elif env.task != RECORDINGS and trained_env.recorded_repeat not in (None, env.action_repeat):
        repeats = f"{trained_env.recorded_repeat}, but this run has {env.action_repeat}"
        raise LitWMError(f"The pretrained agent's recordings have action_repeat {repeats}.")
