"""What a Gymnasium environment declares: its cameras and vectors, its frame stacks and its frame skip."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_wm.common.errors import LitWMError
from lit_wm.envs.frames import is_image
from lit_wm.envs.image_format import is_camera
from lit_wm.envs.keys import RENDER, Keys, choose_observation, split_keys
from lit_wm.envs.nested import get_choices, iterate_leaves

MAX_VECTOR_SIZE = 4096
FRAME_SKIP_ARGUMENTS = ("frameskip", "frame_skip")


def find_wrappers[T](env: Any, wrapper_type: type[T]) -> list[T]:
    inner = find_wrappers(env.env, wrapper_type) if isinstance(env, gym.Wrapper) else []
    return [env, *inner] if isinstance(env, wrapper_type) else inner


def count_stack_axes(env: Any) -> int:
    """Return the number of leading axes that Gymnasium's frame stacks add to the observations of `env`."""
    stacks = find_wrappers(env, gym.wrappers.FrameStackObservation)
    shapes = [leaf.shape or () for _, leaf in iterate_leaves(env.observation_space)] if stacks else []
    sizes = tuple(stack.stack_size for stack in stacks)
    return len(sizes) if all(shape[: len(sizes)] == sizes for shape in shapes) else 0  # A wrapper may reshape them.


def can_render(env: Any) -> bool:
    return env.render_mode == "rgb_array" or "rgb_array" in env.metadata.get("render_modes", ())


def select_keys(
    name: str, env: Any, space: spaces.Space, requested: str | None, all_keys: bool = False, legacy: bool = False
) -> Keys:
    """Return the keys of `space` that `requested` lists.

    The default is the only camera, else `render`, else every vector. With `all_keys`, it is every camera and vector.
    `legacy` selects as `data.env_version` 1 does, which prefers `render` to a frame stack and ignores tuples.
    """
    leaves, stack_axes = dict(iterate_leaves(space)), count_stack_axes(env)
    leaves = {} if legacy and isinstance(space, spaces.Tuple) else leaves
    boxes = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, spaces.Box)}
    cameras = [key for key, box in boxes.items() if is_camera(box.shape[stack_axes:], box.dtype)]
    planes = [key for key in cameras if len(boxes[key].shape) - stack_axes == 2 and boxes[key].dtype != np.uint8]
    cameras = [key for key in cameras if not (legacy and key in planes)]
    single_frames = [key for key in cameras if is_image(boxes[key].shape) and key not in planes]
    flattenable = [key for key, leaf in leaves.items() if key not in cameras and (key in boxes or get_choices(leaf))]
    vectors = [key for key in flattenable if spaces.flatdim(leaves[key]) <= MAX_VECTOR_SIZE]
    if not requested and (not cameras or (legacy and not single_frames)):
        for key in (key for key in flattenable if key not in vectors and not legacy):
            problem = f"The {key} of {name} is no image, and has over {MAX_VECTOR_SIZE} values: {leaves[key]}."
            raise LitWMError(f"{problem} Select other keys, or render, with --data.observation_key.")
        if not (can_render(env) or cameras or vectors):
            raise LitWMError(f"{name} gives no image and no vector: it observes {space} and cannot render RGB.")
        requested = ",".join([RENDER, *vectors * all_keys]) if can_render(env) else None
    elif not requested and (all_keys or len(single_frames) == 1):
        requested = ",".join(cameras + vectors if all_keys else single_frames)
    keys = choose_observation(requested, cameras + [RENDER] * (RENDER in split_keys(requested)), vectors, name)
    if RENDER in keys.images and not can_render(env):
        raise LitWMError(f"{name} cannot render RGB. Its observation keys are: {', '.join(leaves)}.")
    return keys._replace(unused=keys.unused + [key for key in leaves if key not in cameras + vectors])


def describe_frame_skip(name: str, env: Any, arguments: dict[str, Any], action_repeat: int) -> list[str]:
    """Return a note if `env`, made with `arguments`, also skips frames internally, as Atari and ViZDoom do."""
    arguments = (env.spec.kwargs if env.spec else {}) | arguments
    skips = [np.mean(arguments[key]) for key in FRAME_SKIP_ARGUMENTS if arguments.get(key)]
    skips += [wrapper.frame_skip for wrapper in find_wrappers(env, gym.wrappers.AtariPreprocessing)]
    skips += [wrapper._skip for wrapper in find_wrappers(env, gym.wrappers.MaxAndSkipObservation)]
    note = (
        f"{name} holds each action for {(skip := np.prod(skips)):g} frames itself, so with an action repeat of "
        f"{action_repeat} it lasts {skip * action_repeat:g}. For the usual protocol, pass --data.action_repeat 1."
    )
    return [note] if skip > 1 and action_repeat > 1 else []
