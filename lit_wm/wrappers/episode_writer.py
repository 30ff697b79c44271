"""Writes the episodes of one environment, in the format that `data.episodes` reads."""

import copy
import json
import secrets
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.envs.action_codec import ActionCodec
from lit_wm.envs.episode import LAYOUT_KEYS, make_layout_arrays, write_arrays
from lit_wm.envs.frames import LARGEST_SIDE, resize_images
from lit_wm.envs.introspection import count_stack_axes, select_keys
from lit_wm.envs.keys import RENDER
from lit_wm.envs.nested import to_numpy
from lit_wm.envs.observation_codec import ObservationCodec

RANGE_KEYS = ("action_low", "action_high")
RESERVED_KEYS = ("action", "reward", "discount", "is_terminal", "sim_steps", "format_version", "codecs", *RANGE_KEYS)


class EpisodeWriter:
    """`spaces` are the observation space and the action space of `env`, or of one of its environments."""

    def __init__(
        self, env: Any, spaces: tuple[gym.Space, gym.Space], directory: str | PathLike, observation_key: str | None
    ) -> None:
        name, self._directory = type(env.unwrapped).__name__, Path(directory).expanduser()
        self._space, self._stack_axes, self.action_codec = spaces[0], count_stack_axes(env), ActionCodec(spaces[1])
        self._keys = select_keys(name, env, self._space, observation_key, all_keys=True)
        self.needs_render = RENDER in self._keys.images
        if self.needs_render and env.render_mode != "rgb_array":
            remedy = "Create it with render_mode='rgb_array', or pass observation_key='state'."
            raise LitWMError(f"{name} has no image observation. {remedy}")
        self._codec: ObservationCodec | None = None
        self._rows: list[dict[str, Any]] = []
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LitWMError(f"Could not create {self._directory}: {error.strerror}.") from error

    @property
    def is_recording(self) -> bool:
        return bool(self._rows)

    def begin_episode(self, observation: Any, rendered: Any) -> None:
        self.save_episode()
        self._first_inputs = copy.deepcopy((observation, rendered))  # The next step converts them.
        self._rows = [_make_row(np.zeros(self.action_codec.size, np.float32), 0.0, False, sim_steps=0)]

    def add_step(self, observation: Any, rendered: Any, flat_action: np.ndarray, reward: Any, terminated: Any) -> None:
        if self._codec is None:
            samples = [self._first_inputs[0], observation]
            self._codec = ObservationCodec.from_samples(
                self._space, self._keys, samples, LARGEST_SIDE, self._stack_axes
            )
        if len(self._rows) == 1:
            self._rows[0] |= _convert_observation(self._codec, *self._first_inputs)
        row = _make_row(flat_action, to_numpy(reward).item(), bool(terminated), sim_steps=1)
        self._rows.append(row | _convert_observation(self._codec, observation, rendered))

    def repeat_observation(self, flat_action: np.ndarray, reward: Any, terminated: Any) -> None:
        """Add a step whose observation an autoreset has discarded. It gets the previous one."""
        if len(self._rows) == 1:
            return self.add_step(*self._first_inputs, flat_action, reward, terminated)
        self._rows.append(self._rows[-1] | _make_row(flat_action, to_numpy(reward).item(), bool(terminated), 1))

    def save_episode(self) -> None:
        rows, self._rows = self._rows, []
        if len(rows) < 2 or self._codec is None:
            return
        arrays = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        formats = {
            part: {_to_array_name(key): fields for key, fields in entries.items()}
            for part, entries in self._codec.to_dict().items()
        }
        constants = {"codecs": json.dumps({"action": self.action_codec.to_dict(), "observation": formats}).encode()}
        constants.update(zip(RANGE_KEYS, self.action_codec.bounds if self.action_codec.range else [], strict=False))
        arrays |= {key: np.broadcast_to(value, (len(rows), *np.shape(value))) for key, value in constants.items()}
        arrays |= make_layout_arrays(arrays["action"], 1, self.action_codec.classes)
        write_arrays(
            self._directory / f"{datetime.now():%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}-{len(rows)}.npz", arrays
        )


def _make_row(action: np.ndarray, reward: float, terminated: bool, sim_steps: int) -> dict[str, Any]:
    outcome = {"reward": np.float32(reward), "discount": np.float32(not terminated), "is_terminal": terminated}
    return outcome | {"action": action, "sim_steps": sim_steps}


def _to_array_name(key: str) -> str:
    return f"observation/{key}" if key in (*RESERVED_KEYS, *LAYOUT_KEYS) else key


def _convert_observation(codec: ObservationCodec, observation: Any, rendered: Any) -> dict[str, np.ndarray]:
    images = [_limit_image_size(image) for image in codec.read_images(observation, rendered)]
    names = map(_to_array_name, [*codec.images, *codec.vectors])
    return dict(zip(names, images + codec.read_vectors(observation), strict=True))


def _limit_image_size(image: np.ndarray) -> np.ndarray:
    height, width = (min(side, LARGEST_SIDE) for side in image.shape[-3:-1])
    return resize_images(image, f"{height}x{width}").reshape(height, width, 3).copy()
