"""Gymnasium ids for the built-in tasks, such as `lit_wm/cheetah_run-shifted_agent-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.envs.config import EnvConfig, Split, list_possible_distractors
from lit_wm.envs.make import make_env, make_env_spec

ACTION_REPEATS = {
    **dict.fromkeys(["ball_in_cup_catch", "cheetah_run", "hopper_hop", "walker_run", "walker_stand", "walker_walk"], 4),
    **dict.fromkeys(["finger_spin", "jaco_reach_top_left", "synthetic_reach"], 2),
    "cartpole_swingup": 8,
}
"""The registered tasks, with the action repeats of their configs."""


def make_registered_env(
    distractors: list[str], split: Split = "training", render_mode: str | None = None, **settings: Any
) -> gym.Env:
    """Return the environment of the `EnvConfig` fields `settings`, with actions in the simulator's own units."""
    if render_mode not in (None, "rgb_array"):
        raise LitWMError(f"render_mode must be rgb_array, not {render_mode}.")
    env = make_env(EnvConfig(distractors=tuple(distractors), **settings), split=split)
    if action_range := make_env_spec(env).action_range:
        return gym.wrappers.RescaleAction(env, *np.array(action_range, np.float32))
    return env


def register_envs() -> None:
    for task, action_repeat in ACTION_REPEATS.items():
        for distractors in [[], *([name] for name in list_possible_distractors(task))]:
            arguments = {"task": task, "distractors": distractors, "action_repeat": action_repeat}
            name = "-".join([task, *distractors])
            gym.register(f"lit_wm/{name}-v0", f"{__name__}:make_registered_env", kwargs=arguments)
