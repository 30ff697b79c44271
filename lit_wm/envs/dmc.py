"""DeepMind Control Suite tasks with pixel observations."""

import logging
from functools import cached_property
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Self

import numpy as np

from lit_wm.common.errors import LitWMError, SimulationDiverged, make_unknown_name_error
from lit_wm.envs import gl
from lit_wm.envs.config import OTHER_TASKS
from lit_wm.envs.dmc_appearance import Palette, orbit_camera
from lit_wm.envs.frames import ImageSize
from lit_wm.envs.scene import Layer, PosableScene

CAMERA_IDS = {"quadruped_": 2, "dog_fetch": 2}
"""Camera index by task name prefix. Other tasks use camera 0."""
WALKING_DOMAINS = {"cheetah", "dog", "hopper", "humanoid", "humanoid_CMU", "quadruped", "walker"}
TWIN_SHIFTS = {"cheetah": (-0.28, 0.0), "cartpole": (-0.2, 0.0), "finger": (-0.28, 0.0)}
UNBOUNDED_THRESHOLD = 1e6
FIRST_HIDDEN_GROUP, HIDDEN_GROUP = 3, 5
COARSE_TESSELLATION, SPHERE_TESSELLATION = (8, 2), (12, 8)
"""Slices and stacks. Two stacks turn a sphere into a double cone."""


def load_suite() -> ModuleType:
    if find_spec("dm_control") is None:
        raise LitWMError("DeepMind Control Suite tasks need dm_control. Run: pip install --no-deps dm_control")
    gl.choose_backend()
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        from dm_control import suite
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        raise gl.make_gl_error(error) from error
    return suite


def list_tasks() -> dict[str, tuple[str, str]]:
    return {f"{domain}_{task}": (domain, task) for domain, task in load_suite().ALL_TASKS}


class DMC(PosableScene):
    """One suite task, such as `cheetah_run`.

    `fast_render` reduces the tessellation and the shadow map size, which barely affects a 64-pixel frame. With
    `round_spheres`, a model that has spheres keeps enough tessellation to render them at their true size.
    """

    def __init__(
        self,
        task: str,
        image_size: ImageSize = 64,
        action_repeat: int = 2,
        layers: bool = False,
        fast_render: bool = True,
        round_spheres: bool = True,
    ) -> None:
        self._env = self._load_task(task)
        self.physics = self._env.physics
        bounds = self._env.action_spec()
        bounded = np.broadcast_to(bounds.maximum < UNBOUNDED_THRESHOLD, bounds.shape)
        self._action_centre = np.where(bounded, (bounds.maximum + bounds.minimum) / 2, 0)
        self._action_radius = np.where(bounded, (bounds.maximum - bounds.minimum) / 2, 1)
        super().__init__(image_size, bounds.shape[0], action_repeat, layers)
        self.terminates = self.domain == "lqr"
        self.walks_on_floor = self.domain in WALKING_DOMAINS
        self.twin_shift = TWIN_SHIFTS.get(self.domain, self.twin_shift)
        if (self._action_centre != 0).any() or (self._action_radius != 1).any():
            self.action_range = [(self._action_centre + sign * self._action_radius).tolist() for sign in (-1, 1)]
        self._is_open = True
        self._configure_rendering(fast_render, round_spheres)
        self._index_model()

    def _load_task(self, task: str) -> Any:
        tasks = list_tasks()
        if task not in tasks:
            raise make_unknown_name_error("task", task, [*tasks, *OTHER_TASKS])
        self.domain, name = tasks[task]
        self._camera_id = next((index for prefix, index in CAMERA_IDS.items() if task.startswith(prefix)), 0)
        self._random_state = np.random.RandomState(0)  # Seeded, because some domains randomise their model on load.
        env = load_suite().load(self.domain, name, task_kwargs={"random": self._random_state})
        self._get_task_observation = env.task.get_observation
        env.task.get_observation = lambda physics: {}  # It takes a fifth of a step's time, and is seldom needed.
        return env

    def _configure_rendering(self, fast_render: bool, round_spheres: bool) -> None:
        from mujoco import mjtGeom

        model, visual = self.physics.model, self.physics.model.vis
        if fast_render:
            visual.quality.shadowsize = 2 * max(*self.frame_shape, 64)
            visible_types = [*model.geom_type[model.geom_group < FIRST_HIDDEN_GROUP]]
            visible_types += [*model.site_type[model.site_group < FIRST_HIDDEN_GROUP]]
            has_spheres = np.isin(visible_types, [int(mjtGeom.mjGEOM_SPHERE), int(mjtGeom.mjGEOM_ELLIPSOID)]).any()
            tessellation = SPHERE_TESSELLATION if round_spheres and has_spheres else COARSE_TESSELLATION
            visual.quality.numslices, visual.quality.numstacks = tessellation
        buffer_size = [side * (1 + self.layers) for side in self.frame_shape]  # Doubled for `render_fine_layers`.
        default_size = (0, 0) if fast_render else (visual.global_.offheight, visual.global_.offwidth)
        visual.global_.offheight, visual.global_.offwidth = map(max, zip(buffer_size, default_size, strict=True))

    @cached_property
    def _camera(self) -> Any:
        from dm_control.mujoco import Camera

        try:
            return Camera(self.physics, *self.frame_shape, self._camera_id)
        except Exception as error:  # Each backend raises a different exception type.
            raise gl.make_gl_error(error) from error

    def _index_model(self) -> None:
        from mujoco import mjtGeom, mjtJoint, mjtObj

        model = self.physics.model
        self._geom_object = int(mjtObj.mjOBJ_GEOM)
        self._is_floor = np.isin(model.geom_type, [int(mjtGeom.mjGEOM_PLANE), int(mjtGeom.mjGEOM_HFIELD)])
        hinge, slide = model.jnt_type == int(mjtJoint.mjJNT_HINGE), model.jnt_type == int(mjtJoint.mjJNT_SLIDE)
        limited = (hinge | slide) & model.jnt_limited.astype(bool)
        self._limited_joints = model.jnt_qposadr[limited]
        self._unlimited_hinges = model.jnt_qposadr[hinge & ~limited & (not self.walks_on_floor)]

    def reset_state(self, rng: np.random.Generator) -> None:
        self._random_state.seed(rng.integers(2**32))
        self._env.reset()

    def step_physics(self, action: np.ndarray) -> tuple[float, bool]:
        from dm_control.rl.control import PhysicsError

        try:
            step = self._env.step(self._action_centre + self._action_radius * action)
        except PhysicsError as error:
            raise SimulationDiverged(str(error)) from error
        return float(step.reward), bool(step.last() and step.discount == 0)

    def render(self) -> np.ndarray:  # type: ignore[override]
        return self._camera.render().copy()

    def render_layers(self) -> np.ndarray:
        return self._render_camera_layers(self._camera)

    def render_fine_layers(self) -> np.ndarray:
        """Return the layers at twice the resolution, which gives the fraction of each pixel that a layer covers."""
        return self._render_camera_layers(self._fine_camera)

    @cached_property
    def _fine_camera(self) -> Any:
        return type(self._camera)(self.physics, *(2 * side for side in self.frame_shape), self._camera_id)

    def _render_camera_layers(self, camera: Any) -> np.ndarray:
        ids, object_types = np.moveaxis(camera.render(segmentation=True), -1, 0)
        is_geom = object_types == self._geom_object
        floor = is_geom & self._is_floor[np.where(is_geom, ids, 0)]
        return np.where(ids < 0, Layer.BACKDROP, np.where(floor, Layer.FLOOR, Layer.AGENT)).astype(np.uint8)

    def get_qpos(self) -> np.ndarray:
        return self.physics.data.qpos.astype(np.float32)

    def get_state(self) -> dict[str, np.ndarray]:
        return self._get_task_observation(self.physics)

    def get_pose(self) -> np.ndarray:
        qpos = self.get_qpos()
        angles = qpos[self._unlimited_hinges]
        return np.concatenate([qpos[self._limited_joints], np.sin(angles), np.cos(angles)])

    def render_pose(self, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Hide the static geoms: they are not part of the twin, and take most of the rendering time.
        model = self.physics.model
        model.geom_group[model.geom_bodyid == 0] = HIDDEN_GROUP
        model.site_group[model.site_bodyid == 0] = HIDDEN_GROUP
        self.physics.data.qpos[:] = qpos
        with self.physics.suppress_physics_errors():
            self.physics.forward()
        return self.render(), self.render_layers() == Layer.AGENT

    def copy_state_from(self, other: Self) -> None:
        from mujoco import mj_copyData, mjr_uploadHField

        mj_copyData(self.physics.data.ptr, self.physics.model.ptr, other.physics.data.ptr)
        for name in ("geom_size", "geom_rgba", "site_size", "site_rgba"):  # Tasks resize and hide their targets.
            getattr(self.physics.model, name)[:] = getattr(other.physics.model, name)
        model, terrain = self.physics.model, other.physics.model.hfield_data
        if not np.array_equal(model.hfield_data, terrain):  # quadruped_escape generates it for each episode.
            model.hfield_data[:] = terrain
            with self.physics.contexts.gl.make_current() as context:
                context.call(mjr_uploadHField, model.ptr, self.physics.contexts.mujoco.ptr, 0)

    def shift_colours(self, sky: np.ndarray, floor: np.ndarray, body: np.ndarray) -> None:
        self._palette.apply_offsets(sky, floor, body)

    @cached_property
    def _palette(self) -> Palette:
        return Palette(self.physics)

    def orbit_camera(self, azimuth: float, elevation: float) -> None:
        orbit_camera(self.physics, self._camera_id, azimuth, elevation)

    def describe_renderer(self) -> str:
        if not self._render_frame().size:
            return super().describe_renderer()
        with self.physics.contexts.gl.make_current() as context:
            return context.call(gl.describe_renderer)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            for name in ("_camera", "_fine_camera"):
                vars(self).pop(name, None)
            self.physics.free()  # Otherwise OSMesa prints tracebacks at exit.
