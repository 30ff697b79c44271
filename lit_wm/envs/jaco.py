"""The Jaco task of the Unsupervised RL Benchmark, built from dm_control's components."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np

from lit_wm.envs.dmc import DMC, HIDDEN_GROUP, load_suite

BRICK_POSITION = (-0.09, 0.09, 0.001)
HAND_START_BOUNDS = (-0.1, -0.1, 0.2), (0.1, 0.1, 0.4)


class JacoReach(DMC):
    """The reward is up to 1 per step when the hand is near a brick. A twin is a second arm on the same base."""

    domain = "jaco"
    time_limit = 250
    twin_shift = (0.0, 0.0)

    def _load_task(self, task: str) -> Any:
        load_suite()
        with warnings.catch_warnings():  # The import enables all deprecation warnings in the process.
            from dm_control import composer
        from dm_control.entities.props import Duplo
        from dm_control.manipulation.reach import Reach
        from dm_control.manipulation.shared import arenas, constants, observations, robots, workspaces

        sensors, box = observations.PERFECT_FEATURES, workspaces.BoundingBox
        self._brick = Duplo()
        target_box, hand_box = box(BRICK_POSITION, BRICK_POSITION), box(*HAND_START_BOUNDS)
        reach = Reach(
            arena=arenas.Standard(),
            arm=robots.make_arm(sensors),
            hand=robots.make_hand(sensors),
            prop=self._brick,
            obs_settings=sensors,
            workspace=SimpleNamespace(target_bbox=target_box, tcp_bbox=hand_box, arm_offset=robots.ARM_OFFSET),
            control_timestep=constants.CONTROL_TIMESTEP,
        )
        for observable in reach.observables.values():
            observable.enabled = False
        self._random_state = np.random.RandomState(0)
        env = composer.Environment(reach, random_state=self._random_state, recompile_mjcf_every_episode=False)
        env.reset()  # The first reset recompiles the model, so look up the camera after it.
        self._camera_id = env.physics.model.name2id("front_close", "camera")
        return env

    def get_state(self) -> dict[str, np.ndarray]:
        return {}

    def render_pose(self, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.physics.bind(self._brick.mjcf_model.find_all("geom")).group = HIDDEN_GROUP
        return super().render_pose(qpos)
