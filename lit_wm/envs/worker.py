"""The simulators of one worker process. Episodes are recorded here, so a step sends only the observation."""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil

from lit_wm.common.errors import LitWMError, SimulationDiverged
from lit_wm.common.processes import is_process_alive
from lit_wm.envs import gl
from lit_wm.envs.config import VIDEO_DISTRACTORS, EnvConfig, Split
from lit_wm.envs.distractors.catalogue import SceneRole
from lit_wm.envs.episode import STORED_KEYS, Episode, make_layout_arrays
from lit_wm.envs.make import make_base_env, make_env, make_env_spec
from lit_wm.envs.scene import Info, Scene
from lit_wm.envs.spec import EnvSpec

# Not SDL's dummy video driver, under which highway-env draws nothing.
HEADLESS_VARIABLES = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
NOT_FINITE = "a reward, an action or a vector is not a finite 32-bit number"
DISTRACTORS_WITH_HELD_OUT_DATA = {*VIDEO_DISTRACTORS, "procedural_clutter", "shifted_agent"}
CLOSE_SECONDS = 2.0
MAX_REWARD = float(np.finfo(np.float32).max)


class Observation(NamedTuple):
    image: np.ndarray
    vector: np.ndarray | None
    raw_observation: Any
    """The unconverted observation if the policy requested it, else None."""


class EnvDescription(NamedTuple):
    spec: EnvSpec
    renderer: str
    notes: list[str]
    """Messages to log at the start of a run."""


Outcome = Observation | Episode | SimulationDiverged
"""The next observation while an episode runs; at its end, the complete episode or the error that discarded it."""


class EpisodeRecorder:
    """Steps `env` through one episode and records its rows."""

    def __init__(self, env: gym.Env, seed: int, keep_ground_truth: bool, send_raw: bool = False) -> None:
        self._env, self._keep_ground_truth, self._send_raw = env, keep_ground_truth, send_raw
        self._rows: list[Info] = []
        self._successes: list[bool | None] = []
        self._spec = make_env_spec(env)
        image, info = env.reset(seed=seed)
        self.first_observation = self._record_step(image, np.zeros(self._spec.action_size), 0.0, False, info)

    def step(self, action: np.ndarray) -> Outcome:
        try:
            image, reward, terminated, truncated, info = self._env.step(action)
        except SimulationDiverged as error:
            return error
        observation = self._record_step(image, action, reward := float(reward), terminated, info)
        arrays = [action, *(row["vector"] for row in self._rows[-2:] if "vector" in row)]
        if not (abs(reward) <= MAX_REWARD and all(np.isfinite(values).all() for values in arrays)):
            return SimulationDiverged(NOT_FINITE)
        return self._build_episode() if terminated or truncated else observation

    def _record_step(
        self, image: np.ndarray, action: np.ndarray, reward: float, terminated: bool, info: Info
    ) -> Observation:
        row: Info = info | {
            "image": image,
            "action": action.astype(np.float32),
            "reward": np.float32(reward if abs(reward) <= MAX_REWARD else np.inf),
            "discount": np.float32(not terminated),
        }
        raw_observation = row.pop("raw_observation", image)
        self._successes.append(row.pop("success", None))
        self._rows.append({k: v for k, v in row.items() if self._keep_ground_truth or k in STORED_KEYS})
        return Observation(image, row.get("vector"), raw_observation if self._send_raw else None)

    def _build_episode(self) -> Episode:
        episode = {key: np.stack([row[key] for row in self._rows]) for key in self._rows[0]}
        if set(self._successes) != {None}:
            episode["success"] = np.array(self._successes, bool)
        return episode | make_layout_arrays(episode["action"], self._spec.cameras, self._spec.action_classes)


class Worker:
    def __init__(self, config: EnvConfig, seed: int) -> None:
        self._config, self._seed = config, seed
        self._envs: dict[tuple[int, Split], gym.Env] = {}
        self._scenes: dict[tuple[int, SceneRole], gym.Env] = {}
        self._recorders: dict[int, EpisodeRecorder] = {}

    def _get_env(self, index: int, split: Split = "training") -> gym.Env:
        split = split if DISTRACTORS_WITH_HELD_OUT_DATA & set(self._config.distractors) else "training"
        if (index, split) not in self._envs:
            self._envs[index, split] = make_env(self._config, self._seed, split, partial(self._get_scene, index))
        return self._envs[index, split]

    def _get_scene(self, index: int, role: SceneRole) -> gym.Env:
        """Return a simulator instance. Each has a large OpenGL context, so splits share them, and all one twin."""
        if (key := (0 if role == "twin" else index, role)) not in self._scenes:
            self._scenes[key] = make_base_env(self._config)
        return self._scenes[key]

    def describe_env(self) -> EnvDescription:
        env = self._get_env(0)
        renderer = env.unwrapped.describe_renderer() if isinstance(env.unwrapped, Scene) else "environment-defined"
        spec = replace(make_env_spec(env), task=self._config.task)
        return EnvDescription(spec, renderer, env.get_wrapper_attr("notes"))

    def get_raw_spaces(self) -> tuple[gym.Space, gym.Space]:
        return self._get_env(0).get_wrapper_attr("raw_spaces")

    def reset(self, seeds: dict[int, int], split: Split, send_raw: bool) -> dict[int, Outcome]:
        self._recorders = {
            slot: EpisodeRecorder(self._get_env(env_index, split), seed, split != "training", send_raw)
            for env_index, (slot, seed) in enumerate(seeds.items())
        }
        return {slot: recorder.first_observation for slot, recorder in self._recorders.items()}

    def step(self, actions: dict[int, np.ndarray]) -> dict[int, Outcome]:
        return {slot: self._recorders[slot].step(action) for slot, action in actions.items()}

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


def set_headless_variables() -> None:
    for name, value in HEADLESS_VARIABLES.items() if sys.platform == "linux" else ():
        os.environ.setdefault(name, value)


def serve_requests(pipe: Connection) -> None:
    """Serve requests on `pipe` until it closes, which also happens if the parent process dies."""
    config, seed, cuda_index, parent_pid = pipe.recv()
    threading.Thread(target=_exit_after_parent, args=[parent_pid], daemon=True).start()
    gl.disable_mesa_threads()
    set_headless_variables()
    gl.preloads_triton = config.is_custom  # Built-in tasks never import PyTorch here.
    gl.cuda_index = cuda_index
    worker = Worker(config, seed)
    try:
        while True:
            pipe.send(_handle_request(worker, *pipe.recv()))
    except EOFError, ConnectionError:
        worker.close()


def _exit_after_parent(parent_pid: int) -> None:
    """End this process soon after `parent_pid` ends, even if a simulator never returns."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while is_process_alive(parent):
            time.sleep(0.5)
    time.sleep(CLOSE_SECONDS)
    os._exit(1)


def _handle_request(worker: Worker, method: str, *arguments: Any) -> Any:
    try:
        return getattr(worker, method)(*arguments)
    except LitWMError as error:
        return error
    except Exception:
        return LitWMError(f"A simulator failed:\n{traceback.format_exc(limit=-3).rstrip()}")
