"""Creation of a user-defined environment, single or vector, and of the codecs that fit it."""

import ast
import copy
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.envs import gl
from lit_wm.envs.action_codec import ActionCodec
from lit_wm.envs.config import VECTOR_PREFIX, EnvConfig
from lit_wm.envs.introspection import select_keys
from lit_wm.envs.keys import RENDER, Keys
from lit_wm.envs.nested import is_tensor, iterate_leaves, map_leaves, remove_batch_axis, to_numpy

CLASS_PATH = re.compile(r"[\w.]+[.:]\w+")
SUCCESS_KEYS = ("success", "is_success")
PROBE_STEPS = 3
"""Random steps at the start, whose observations determine the codec."""


def open_user_env(name: str, config: EnvConfig, num_envs: int | None = None) -> tuple[Any, Keys]:
    """Return the environment `name`, able to render if `render` is among its observed keys, and those keys.

    With `num_envs`, it is a vector environment of that size.
    """
    arguments = _parse_tuples(config.env_kwargs)
    env = _create_env(name, arguments, config.time_limit, num_envs)
    space = get_single_spaces(env, num_envs)[0]
    keys = select_keys(name, env, space, config.observation_key, legacy=config.is_legacy)
    if RENDER in keys.images and env.render_mode != "rgb_array":
        env.close()
        env = _create_env(name, arguments | {"render_mode": "rgb_array"}, config.time_limit, num_envs)
    return env, keys


def _parse_tuples(value: Any) -> Any:
    """Return `value` with each string such as "(48, 48)" as a tuple, which YAML cannot express."""
    if isinstance(value, dict):
        return {key: _parse_tuples(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_parse_tuples, value))
    with suppress(SyntaxError, ValueError):
        if isinstance(value, str) and value.startswith("(") and isinstance(parsed := ast.literal_eval(value), tuple):
            return parsed
    return value


def _create_env(name: str, arguments: dict[str, Any], time_limit: int | None, num_envs: int | None) -> Any:
    """Create `name`: a registered id with an optional `MODULE:` prefix, or the path of a class or a function."""
    with suppress(LitWMError):  # The environment may not need OpenGL.
        gl.choose_backend()
    arguments = arguments | ({"num_envs": num_envs} if num_envs else {})
    try:
        if factory := _find_factory(name):
            _check_unbatched(name, factory, num_envs)
            env = factory(**arguments)
        else:
            arguments = arguments | ({"max_episode_steps": time_limit} if time_limit else {})
            env = gym.make_vec(name, **arguments) if num_envs else gym.make(name, disable_env_checker=True, **arguments)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise LitWMError(f"Could not make the environment {name!r}: {error}") from error
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        raise LitWMError(f"{name} must be a subclass of gym.Env, or a function that returns one, not {type(env)}.")
    _check_unbatched(name, env, num_envs)
    if num_envs and (actual := count_envs(env)) != num_envs:
        raise LitWMError(f"{name} must have the num_envs={num_envs} that it is given, not {actual}.")
    return env


def _find_factory(name: str) -> Any:
    """Return the class or function at the path `name`, or None if `name` is a registered id."""
    if not CLASS_PATH.fullmatch(name):
        return None
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        if isinstance(error, AttributeError) and ":" in name:
            return None
        raise LitWMError(f"Cannot import {name}: {error}") from error


def count_envs(env: Any) -> int:
    return getattr(env, "num_envs", None) or getattr(env.unwrapped, "num_envs", 1)


def _check_unbatched(name: str, env: Any, num_envs: int | None) -> None:
    """Raise LitWMError if `env`, an instance or a class, is batched although no `num_envs` is expected."""
    is_vector = issubclass(env if isinstance(env, type) else type(env), gym.vector.VectorEnv)
    if not num_envs and (is_vector or (isinstance(env, gym.Env) and count_envs(env) > 1)):
        remedy = f"Pass --data.task {VECTOR_PREFIX}{name}, and its size as --data.num_envs."
        raise LitWMError(f"{name} is a batch of environments. {remedy}")


def get_single_spaces(env: Any, num_envs: int | None) -> tuple[gym.Space, gym.Space]:
    """Return the observation space and the action space of one environment of `env`."""
    if not num_envs:
        return env.observation_space, env.action_space
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space
    return remove_batch_axis(env.observation_space, num_envs), remove_batch_axis(env.action_space, num_envs)


def get_time_limit(name: str, env: Any, config: EnvConfig) -> int:
    registered_limit = env.spec and (env.spec.max_episode_steps or env.spec.kwargs.get("max_episode_steps"))
    if not (time_limit := config.time_limit or registered_limit):
        raise LitWMError(f"{name} has no max_episode_steps. Pass --data.time_limit.")
    return time_limit


def make_action_codec(space: gym.Space, config: EnvConfig) -> ActionCodec:
    """Return the codec of `space`, in which `config.action_range` replaces the range of each unbounded value."""
    codec = ActionCodec(space, joint=config.is_legacy)
    if config.is_legacy or config.action_range is None or codec.range is None or np.isfinite(codec.bounds).all():
        return codec
    if np.shape(given := np.array(config.action_range, object)) != (2, codec.size) or np.greater(*given).any():
        raise LitWMError(f"data.action_range needs {codec.size} lower values and as many upper ones, for {space}.")
    return ActionCodec(space, np.where(np.isfinite(codec.bounds).all(0), codec.range, given.astype(float)).tolist())


def match_array_type(action: Any, observation: Any) -> Any:
    """Return `action` as tensors on the device of `observation` if that holds tensors, and otherwise unchanged."""
    if not is_tensor(leaf := next(iterate_leaves(observation))[1]):
        return action
    import torch

    return map_leaves(lambda _, values: torch.as_tensor(values, device=leaf.device), action)


def probe_env(name: str, env: Any, codec: ActionCodec, num_envs: int | None = None) -> list[Any]:
    """Return copies of the first observations of `env` under random actions."""
    actions = np.random.default_rng(0).uniform(-1, 1, (PROBE_STEPS, num_envs or 1, codec.size))
    with wrap_api_errors(name):
        if not (isinstance(result := env.reset(seed=0), tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise LitWMError(f"{name}'s reset must return: observation, info.")
        samples = [copy.deepcopy(result[0])]
        for batch in actions:
            action = match_array_type(codec.decode(batch), samples[0]) if num_envs else codec.decode(batch[0])
            observation, _, terminated, truncated, _ = env.step(action)
            if to_numpy(terminated).any() or to_numpy(truncated).any():  # It may have been reset already.
                break
            samples.append(copy.deepcopy(observation))
    return samples


@contextmanager
def wrap_api_errors(name: str) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise LitWMError(f'{name} needs a package: {error}\nFor Gymnasium tasks: pip install ".[gym]"') from error
    except ValueError as error:
        if "values to unpack (expected 5, got 4)" not in str(error):
            raise
        raise LitWMError(f"{name}'s step must return: observation, reward, terminated, truncated, info.") from error
