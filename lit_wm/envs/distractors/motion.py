"""Sources of a twin's motion: a run directory, a bundled motion bank, or smoothed random actions."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.envs.config import Split, select_split
from lit_wm.envs.episode import list_episode_files, load_episode
from lit_wm.envs.scene import PosableScene

BANKS = Path(__file__).parent / "banks"
BANK_ACTION_REPEAT = 2
RANDOM_MOTION_COUNT = 256
ACTION_AUTOCORRELATION = 0.8
HELD_OUT_STRIDE = 5


class Motion(NamedTuple):
    """One recorded episode. Row t contains a position and the action that led to it."""

    qpos: np.ndarray
    action: np.ndarray
    action_repeat: int

    def get_row_index(self, sim_step: int) -> int:
        return sim_step // self.action_repeat % len(self.qpos)

    def sample_start(self, rng: np.random.Generator, time_limit: int) -> int:
        """Return a random simulator step. An episode of `time_limit` steps wraps around only if the motion is short."""
        last_row, episode_rows = len(self.qpos) - 1, time_limit // self.action_repeat
        start_count = last_row - episode_rows + 1 if last_row >= 2 * episode_rows else last_row + 1
        return self.action_repeat * int(rng.integers(start_count))

    def compute_mean_action(self, start: int, end: int) -> np.ndarray:
        """Return the mean of the actions that lead from simulator step `start` to simulator step `end`."""
        first, last = start // self.action_repeat, end // self.action_repeat
        return self.action[np.arange(min(first + 1, last), last + 1) % len(self.qpos)].mean(0)


class MotionBank(NamedTuple):
    """The motions `get_motion(index)`, for each of `indices`."""

    indices: Sequence[int]
    get_motion: Callable[[int], Motion]

    def select_split(self, split: Split) -> MotionBank:
        """Return the motions of `split`. A single motion serves every split.

        Held-out motions are evenly spaced, because the skill of recorded episodes grows with their index.
        """
        if len(self.indices) == 1:
            return self
        held_out = self.indices[min(HELD_OUT_STRIDE, len(self.indices)) - 1 :: HELD_OUT_STRIDE]
        return self._replace(indices=select_split(sorted({*self.indices} - {*held_out}), held_out, split, legacy=False))


def load_motion_bank(twin: PosableScene, run_dir: str | None = None, random_episode_count: int = 1) -> MotionBank:
    """Return the motions of `run_dir`, else the bundled ones, else random ones of `random_episode_count` episodes."""
    if run_dir is not None:
        motions = _load_recorded_motions(Path(run_dir), twin)
    elif (BANKS / f"{twin.domain}.npz").exists():
        motions = _load_bundled_motions(twin.domain)
    else:
        generate_motion = cache(partial(_generate_random_motion, twin, random_episode_count))
        return MotionBank(range(RANDOM_MOTION_COUNT), generate_motion)
    return MotionBank(range(len(motions)), motions.__getitem__)


@cache
def _load_bundled_motions(domain: str) -> list[Motion]:
    with np.load(BANKS / f"{domain}.npz") as bank:
        pairs = zip(bank["qpos"], bank["action"].astype(np.float32), strict=True)
    return [Motion(qpos, action, BANK_ACTION_REPEAT) for qpos, action in pairs]


def _load_recorded_motions(run_dir: Path, twin: PosableScene) -> list[Motion]:
    motions = []
    for path in list_episode_files(run_dir / "episodes"):
        episode = load_episode(path, ["qpos", "action", "sim_steps"])
        shapes = {"qpos": twin.get_qpos().shape, "action": twin.action_space.shape, "sim_steps": ()}
        if {key: rows.shape[1:] for key, rows in episode.items()} != shapes:
            raise LitWMError(f"data.motion: {path} is not a lit_wm recording of a {twin.domain}.")
        motions.append(Motion(episode["qpos"], episode["action"], int(episode["sim_steps"].max())))
    if not motions:
        raise LitWMError(f"data.motion must be a run directory, but {run_dir / 'episodes'} contains no episodes.")
    return motions


def _generate_random_motion(twin: PosableScene, episode_count: int, seed: int) -> Motion:
    rng = np.random.default_rng(seed)
    twin.reset_state(rng)
    assert twin.action_space.shape
    noise = rng.normal(size=twin.action_space.shape)
    qpos, actions = [twin.get_qpos()], [np.zeros_like(noise)]
    for _ in range(episode_count * twin.time_limit // twin.action_repeat):
        noise = ACTION_AUTOCORRELATION * noise + np.sqrt(1 - ACTION_AUTOCORRELATION**2) * rng.normal(size=noise.shape)
        actions.append(np.tanh(noise))
        for _ in range(twin.action_repeat):
            twin.step_physics(actions[-1])
        qpos.append(twin.get_qpos())
    return Motion(np.stack(qpos), np.stack(actions).astype(np.float32), twin.action_repeat)
