"""Runs batches of episodes on a vector environment, in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from lit_wm.common.errors import SimulationDiverged
from lit_wm.envs import nested, user_env
from lit_wm.envs.config import VECTOR_PREFIX, EnvConfig, Split
from lit_wm.envs.episode import Episode, make_layout_arrays
from lit_wm.envs.introspection import describe_frame_skip
from lit_wm.envs.keys import RENDER
from lit_wm.envs.observation_codec import ObservationCodec
from lit_wm.envs.policies import Policy, RawObservationPolicy
from lit_wm.envs.scene import Info
from lit_wm.envs.spec import EnvSpec
from lit_wm.envs.worker import NOT_FINITE, EnvDescription, set_headless_variables

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")


def get_autoreset_mode(envs: Any) -> AutoresetMode:
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def was_reset_in_step(mode: AutoresetMode, info: Info) -> bool:
    """Return whether the step that gave `info` has already reset the environments whose episodes it ended."""
    return mode is AutoresetMode.SAME_STEP or bool(info.keys() & FINAL_OBSERVATION_KEYS)


def find_final_observation(info: Info, index: int) -> Any:
    """Return the last observation of environment `index`, which a same-step autoreset put in `info`, or None."""
    return next((nested.get_row(info[key], index) for key in FINAL_OBSERVATION_KEYS if key in info), None)


class VectorSimulator:
    """It has `SimulatorPool`'s interface. A batch resets all `num_envs` environments, and keeps one episode each."""

    def __init__(self, config: EnvConfig, num_envs: int) -> None:
        set_headless_variables()
        name, self._count = config.task.removeprefix(VECTOR_PREFIX), num_envs
        self._envs, keys = user_env.open_user_env(name, config, num_envs)
        time_limit, self._mode = user_env.get_time_limit(name, self._envs, config), get_autoreset_mode(self._envs)
        self._spaces = user_env.get_single_spaces(self._envs, num_envs)
        self._action_codec = user_env.make_action_codec(self._spaces[1], config)
        batches = user_env.probe_env(name, self._envs, self._action_codec, num_envs)
        samples = [nested.get_row(batch, 0) for batch in batches]
        self._codec = ObservationCodec.from_samples(self._spaces[0], keys, samples, config.image_size)
        vector_size = sum(map(len, self._codec.read_vectors(samples[0])))
        self._spec = EnvSpec.from_codecs(self._codec, self._action_codec, vector_size, time_limit, config)
        self._notes = keys.notes + describe_frame_skip(name, self._envs, config.env_kwargs, config.action_repeat)

    def describe_env(self) -> EnvDescription:
        return EnvDescription(self._spec, "environment-defined", self._notes)

    def get_raw_spaces(self) -> tuple[gym.Space, gym.Space]:
        return self._spaces

    def run_episodes(
        self,
        seeds: Sequence[int],
        policy: Policy | RawObservationPolicy,
        split: Split = "training",
        on_step: Callable[[int], object] = lambda active_count: None,
    ) -> list[Episode | SimulationDiverged]:
        """Run one episode for each of `seeds`, which are at most `num_envs`. The first seed resets the whole batch."""
        self._observations, count = self._envs.reset(seed=seeds[0])[0], len(seeds)
        self._has_success = False
        rows = [self._make_row(np.zeros((self._count, self._spec.action_size), np.float32), self._encode_batch())]
        active = np.arange(self._count) < count
        for time in range(0, self._spec.time_limit, self._spec.action_repeat):
            inputs = {key: rows[-1][key] for key in ("image", "vector") if key in rows[-1]}
            action = np.zeros_like(rows[0]["action"])
            if isinstance(policy, RawObservationPolicy):
                action[:count] = policy.act([nested.get_row(self._observations, index) for index in range(count)])
            else:
                action[:count] = policy(*(values[:count] for values in inputs.values()))
            on_step(int(active.sum()))
            rows.append(self._make_row(action, {key: values.copy() for key, values in inputs.items()}))
            self._fill_row(rows[-1], active, min(self._spec.action_repeat, self._spec.time_limit - time))
            if not active.any():
                break
        columns = {
            key: np.stack([row[key] for row in rows], 1) for key in rows[0] if key != "success" or self._has_success
        }
        return [self._build_episode(columns, index) for index in range(count)]

    def _make_row(self, action: np.ndarray, inputs: Episode) -> Episode:
        zeros = np.zeros(self._count, np.float32)
        outcomes = {"reward": zeros, "discount": zeros + 1, "sim_steps": zeros.astype(int), "success": zeros > 0}
        return inputs | outcomes | {"action": action}

    def _encode_batch(self) -> Episode:
        rendered = None
        if RENDER in self._codec.images:
            rendered = np.stack([nested.to_numpy(image) for image in self._envs.render()])
        return self._codec.encode(self._observations, (self._count,), rendered, strict=True)

    def _fill_row(self, row: Episode, active: np.ndarray, step_count: int) -> None:
        """Apply the action of `row` for `step_count` steps, and fill `row`. Clear `active` where episodes end."""
        action = user_env.match_array_type(self._action_codec.decode(np.nan_to_num(row["action"])), self._observations)
        for step in range(1, step_count + 1):
            self._observations, *outcomes, info = self._envs.step(action)
            reward, terminated, truncated = (nested.to_numpy(values).reshape(self._count) for values in outcomes)
            done = np.logical_or(terminated, truncated)
            with np.errstate(over="ignore"):
                row["reward"][active] += reward[active]
            row["sim_steps"] += active
            row["discount"][np.logical_and(active, terminated)] = 0
            for source in (info, info.get("final_info", {})):
                for key in source.keys() & user_env.SUCCESS_KEYS:
                    row["success"] |= np.logical_and(active, nested.to_numpy(source[key]).reshape(self._count))
                    self._has_success = True
            self._write_observations(row, active & (done | (step == step_count)), done, info)
            active &= ~done
            if not active.any():
                return
            if self._mode is AutoresetMode.DISABLED and done.any():
                self._observations = self._envs.reset(options={"reset_mask": done})[0]

    def _write_observations(self, row: Episode, due: np.ndarray, done: np.ndarray, info: Info) -> None:
        """Write the observations where `due`. If an autoreset has discarded one, `row` keeps the previous one."""
        was_reset = done & was_reset_in_step(self._mode, info)
        for key, values in self._encode_batch().items() if (current := due & ~was_reset).any() else ():
            row[key][current] = values[current]
        for index in np.flatnonzero(due & was_reset).tolist() if RENDER not in self._codec.images else ():
            if (observation := find_final_observation(info, index)) is not None:
                for key, values in self._codec.encode(observation, strict=True).items():
                    row[key][index] = values

    def _build_episode(self, columns: Episode, index: int) -> Episode | SimulationDiverged:
        row_count = 1 + np.count_nonzero(columns["sim_steps"][index])
        episode = {key: values[index, :row_count].copy() for key, values in columns.items()}
        if not all(np.isfinite(episode.get(key, 0)).all() for key in ("action", "reward", "vector")):
            return SimulationDiverged(NOT_FINITE)
        return episode | make_layout_arrays(episode["action"], self._spec.cameras, self._spec.action_classes)

    def close(self) -> None:
        self._envs.close()
