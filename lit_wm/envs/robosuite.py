"""robosuite's table-top tasks, configured as in RL-ViGen."""

import logging
import os
from typing import Any

import numpy as np

from lit_wm.common.errors import check_extra_installed
from lit_wm.envs import gl
from lit_wm.envs.config import ROBOSUITE_TASKS
from lit_wm.envs.frames import ImageSize
from lit_wm.envs.scene import Layer, Scene

CAMERA, CONTROL_HZ = "agentview", 20
COLLISION_GROUP = 0


def _import_robosuite() -> Any:
    check_extra_installed("robosuite", "robosuite", without_deps="robosuite==1.5.2 dm_control==1.0.41")
    gl.choose_backend()
    try:
        import mujoco  # noqa: F401  Importing it first locks the backend, which robosuite would change.
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        raise gl.make_gl_error(error) from error
    # robosuite also rejects an EGL device index that is not the index of a visible GPU.
    saved_environ = dict(os.environ)
    os.environ.pop("MUJOCO_EGL_DEVICE_ID", None)
    logging.disable(logging.WARNING)
    try:
        import robosuite
    finally:
        logging.disable(logging.NOTSET)
        os.environ.update(saved_environ)
    logging.getLogger("robosuite_logs").setLevel(logging.ERROR)
    return robosuite


class ModelRenderer:
    """Renders `model` with MuJoCo's renderer. robosuite's renderer mixes up the environments of one process."""

    def __init__(self, model: Any, shape: tuple[int, int]) -> None:
        import mujoco

        self._options = mujoco.MjvOption()
        self._options.geomgroup[COLLISION_GROUP] = 0
        self._options.sitegroup[:] = 0
        self._geom_object = int(mujoco.mjtObj.mjOBJ_GEOM)
        try:
            self.renderer = mujoco.Renderer(model, *shape)
        except Exception as error:  # Each backend raises a different exception type.
            raise gl.make_gl_error(error) from error

    def render(self, data: Any) -> np.ndarray:
        self.renderer.update_scene(data, CAMERA, self._options)
        return self.renderer.render()

    def render_geom_ids(self, data: Any) -> np.ndarray:
        """Return the geom id of each pixel, or -1 where there is none."""
        self.renderer.enable_segmentation_rendering()
        ids, object_types = np.moveaxis(self.render(data), -1, 0)
        self.renderer.disable_segmentation_rendering()
        return np.where(object_types == self._geom_object, ids, -1)


class Robosuite(Scene):
    """Panda arms under operational-space control, with the shaped reward."""

    domain = "robosuite"
    time_limit = 500

    def __init__(self, task: str, image_size: ImageSize, action_repeat: int, layers: bool, fast_render: bool) -> None:
        name, arm_count = ROBOSUITE_TASKS[task]
        self._env = _import_robosuite().make(
            name,
            robots=["Panda"] * arm_count,
            control_freq=CONTROL_HZ,
            reward_shaping=True,
            has_offscreen_renderer=False,
            use_camera_obs=False,
            use_object_obs=False,
            ignore_done=True,
            hard_reset=False,
            seed=0,
        )
        super().__init__(image_size, self._env.action_dim, action_repeat, layers)
        self.model, self.data = self._env.sim.model._model, self._env.sim.data._data
        if fast_render:
            self.model.vis.quality.shadowsize = 4 * max(*self.frame_shape, 64)
            self.model.vis.global_.offheight, self.model.vis.global_.offwidth = self.frame_shape
        self._renderer = ModelRenderer(self.model, self.frame_shape)
        self.geom_names = [self.model.geom(index).name for index in range(self.model.ngeom)]
        # The extra last entry is for geom id -1.
        self._is_backdrop = np.array([name.startswith(("floor", "wall")) for name in self.geom_names] + [True])
        self._joint_indices = np.concatenate([robot._ref_joint_pos_indexes for robot in self._env.robots])

    def reset_state(self, rng: np.random.Generator) -> None:
        self._env.rng.bit_generator.state = rng.bit_generator.state  # In place, because robosuite's samplers share it.
        self._env.reset()

    def step_physics(self, action: np.ndarray) -> tuple[float, bool]:
        return float(self._env.step(action)[1]), False

    def render(self) -> np.ndarray:  # type: ignore[override]
        return self._renderer.render(self.data)

    def render_layers(self) -> np.ndarray:
        is_backdrop = self._is_backdrop[self._renderer.render_geom_ids(self.data)]
        return np.where(is_backdrop, Layer.BACKDROP, Layer.AGENT).astype(np.uint8)

    def get_qpos(self) -> np.ndarray:
        return self.data.qpos.astype(np.float32)

    def get_pose(self) -> np.ndarray:
        return self.get_qpos()[self._joint_indices]

    def describe_renderer(self) -> str:
        self.render()
        return gl.describe_renderer()

    def close(self) -> None:
        self._renderer.renderer.close()
