"""Conversion of users' observations and actions to the modules' tensors, with the codecs of an `EnvSpec`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch
from lit_wm.envs import EnvSpec, nested


def _split_rows(values: Any, is_tuple_nested: bool) -> list[Any]:
    """Return `values` as a list. A dictionary of batches, or with `is_tuple_nested` a tuple, is split into rows."""
    if isinstance(values, Mapping) or (is_tuple_nested and isinstance(values, tuple)):
        return [nested.get_row(values, index) for index in range(len(next(nested.iterate_leaves(values))[1]))]
    return list(values)


def _observes_tuples(env: EnvSpec) -> bool:
    return any(key.partition("/")[0].isdigit() for key in env.image_keys + env.vector_keys)


def to_sequence(observations: Any, env: EnvSpec) -> list[Any]:
    if not (rows := _split_rows(observations, _observes_tuples(env))):
        raise LitWMError("Expected at least one image, but the sequence is empty.")
    return rows


def is_single(observation: Any, env: EnvSpec) -> bool:
    """Return whether `observation` is unbatched."""
    if isinstance(observation, list) or (isinstance(observation, tuple) and not _observes_tuples(env)):
        if not observation or isinstance(observation[0], Mapping | tuple) or np.ndim(observation[0]) > 2:
            return False
        observation = np.asarray(observation)
    return not env.observation_codec.find_batch_shape(observation)


def to_frames(observations: Any, env: EnvSpec) -> Tensor:
    """Return the uint8 frames of the sequence `observations`, which need not hold the vectors."""
    codec, rows = env.observation_codec, to_sequence(observations, env)
    return torch.from_numpy(np.stack([codec.to_frame(codec.read_images(row, strict=False)) for row in rows]))


def to_observations(observations: Any, env: EnvSpec) -> Batch:
    """Return `image` and any `vector` for the sequence `observations`."""
    rows = [env.observation_codec.encode(row) for row in to_sequence(observations, env)]
    inputs = {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]}
    if env.vector_size and (size := inputs["vector"].shape[1]) != env.vector_size:
        raise LitWMError(f"{', '.join(env.vector_keys)} must have {env.vector_size} values in total, not {size}.")
    return inputs


def from_user_actions(actions: Any, env: EnvSpec) -> Tensor:
    """Return the agent's actions [T, A] for the sequence `actions` of the environment. One-hots pass unchanged."""
    codec = env.action_codec
    rows = _split_rows(actions, is_tuple_nested=codec.space.shape is None)
    if not (env.discrete and codec.space.shape == () and rows and np.shape(rows[0]) == (env.action_size,)):
        rows = [codec.encode(row) for row in rows]
    return torch.from_numpy(np.array(list(map(nested.to_numpy, rows)), np.float32).reshape(-1, env.action_size))


def to_batch(images: Any, actions: Any, env: EnvSpec, device: torch.device, open_loop: bool = False) -> Batch:
    """Return one sequence in which `actions[t]` follows `images[t]`. With `open_loop`, `actions` may be longer."""
    inputs, action = to_observations(images, env), from_user_actions(actions, env)
    frames = inputs["image"]
    if len(action) < len(frames) - 1 or (len(action) > len(frames) and not open_loop):
        raise LitWMError(f"{len(frames)} images need the {len(frames) - 1} actions between them, not {len(action)}.")
    action = torch.cat([torch.zeros(1, env.action_size), action if open_loop else action[: len(frames) - 1]])
    indices = torch.arange(len(action))
    batch = {key: values[indices.clamp(max=len(frames) - 1)] for key, values in inputs.items()}
    batch |= {"action": action, "is_first": indices == 0}
    return {key: values[:, None].to(device) for key, values in batch.items()}
