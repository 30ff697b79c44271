"""Construction of an environment from an `EnvConfig`."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from lit_wm.common.errors import LitWMError
from lit_wm.envs.car_racing import CarRacing
from lit_wm.envs.config import ROBOSUITE_TASKS, EnvConfig, Split
from lit_wm.envs.custom import CustomEnv
from lit_wm.envs.distractors.catalogue import SceneRole, add_distractors
from lit_wm.envs.dmc import DMC
from lit_wm.envs.jaco import JacoReach
from lit_wm.envs.robosuite import Robosuite
from lit_wm.envs.scene import Scene
from lit_wm.envs.spec import EnvSpec
from lit_wm.envs.synthetic import SyntheticReach


def make_env(
    config: EnvConfig, seed: int = 0, split: Split = "training", get_scene: Callable[[SceneRole], Any] | None = None
) -> gym.Env:
    """Return the environment of `config`, with its distractors.

    `seed` and `split` select the video clips and the twin's motions. `reset(seed=...)` seeds everything else.
    `get_scene` supplies each simulator instance, which is by default a new one.
    """
    get_scene = get_scene or (lambda role: make_base_env(config))
    env = get_scene("task")
    if config.distractors:
        make_env_spec(env).check_has_camera("data.distractors")
    return add_distractors(env, config, get_scene, seed, split)


def make_base_env(config: EnvConfig) -> gym.Env:
    if config.is_vector:
        raise LitWMError(f"make_env makes one environment, but {config.task} is a vector environment.")
    if config.is_custom:
        return CustomEnv(config.task.removeprefix("gym:"), config)
    if config.task == "car_racing":
        return CarRacing(config)
    arguments = config.image_size, config.action_repeat, bool(config.distractors)
    scene: Scene
    if config.task == "synthetic_reach":
        scene = SyntheticReach(*arguments)
    elif config.task in ROBOSUITE_TASKS:
        scene = Robosuite(config.task, *arguments, config.fast_render)
    elif config.task == "jaco_reach_top_left":
        scene = JacoReach(config.task, *arguments, config.fast_render, round_spheres=not config.is_legacy)
    else:
        scene = DMC(config.task, *arguments, config.fast_render, round_spheres=not config.is_legacy)
        if (config.time_limit or 0) > scene.time_limit:
            raise LitWMError(f"data.time_limit must be at most {scene.time_limit}, not {config.time_limit}.")
    scene.time_limit = config.time_limit or scene.time_limit
    if config.observation_key:
        scene.select_keys(config.observation_key)
    return scene


def make_env_spec(env: gym.Env) -> EnvSpec:
    return env.get_wrapper_attr("env_spec")
