"""Appearance changes for robosuite in the style of RL-ViGen: random textures and colours, and a moving light."""

import copy
from typing import cast

import gymnasium as gym
import numpy as np
from PIL import Image

from lit_wm.common.seeding import derive_seed
from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.dmc_appearance import get_texture_pixels
from lit_wm.envs.robosuite import ModelRenderer, Robosuite
from lit_wm.envs.scene import Info

SCENE_COUNT, COLOUR_JITTER = 10, 0.2
ROBOT_PARTS = ("robot", "gripper", "mount", "fixed_mount")
LIGHT_HEIGHT, LIGHT_SPEED, LIGHT_RANGE = 4.0, 0.03, 3.0
RGB_TEXTURE = 1


class Appearance(Distractor):
    """Renders each frame again from a modified copy of the model, so that the clean frame is preserved.

    The scene index is the episode's seed modulo 10, so an evaluation's consecutive seeds cover all scenes equally.
    """

    def __init__(self, env: gym.Env, extreme: bool) -> None:
        super().__init__(env)
        self._base_env, self._extreme = cast(Robosuite, env.unwrapped), extreme
        self._model = model = copy.copy(self._base_env.model)
        self._renderer: ModelRenderer | None = None
        self._scene_index, self._textured_index = 0, -1
        is_robot = np.array([name.startswith(ROBOT_PARTS) for name in self._base_env.geom_names])
        self._geoms = np.flatnonzero(~is_robot)
        self._materials = np.setdiff1d(model.geom_matid[~is_robot], [-1, *model.geom_matid[is_robot]])
        self._textures = np.setdiff1d(model.mat_texid[self._materials, RGB_TEXTURE], [-1])
        model.light_castshadow[0] |= extreme

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        self._scene_index = (self._scene_index + 1 if seed is None else seed) % SCENE_COUNT
        return super().reset(seed=seed, options=options)

    def begin(self, rng: np.random.Generator) -> None:
        if self._scene_index != self._textured_index:
            self._randomize_textures(np.random.default_rng(derive_seed("scene", self._extreme, self._scene_index)))
        for name, indices in [("geom_rgba", self._geoms), ("mat_rgba", self._materials)]:
            default = getattr(self._base_env.model, name)[indices, :3]
            offset = COLOUR_JITTER * (rng.uniform(size=default.shape) - default)
            getattr(self._model, name)[indices, :3] = default + offset

    def _randomize_textures(self, rng: np.random.Generator) -> None:
        model = self._model
        for index in self._textures:
            pixels = get_texture_pixels(model, index)
            height, width, _ = pixels.shape
            pixels[..., :3] = _sample_texture(rng, contrast=1.0 if self._extreme else 0.3).resize((width, height))
        self._close_renderer()
        self._renderer, self._textured_index = ModelRenderer(model, self._base_env.frame_shape), self._scene_index

    def paint(self, image: np.ndarray, layers: np.ndarray, time: int) -> Info:
        assert self._renderer
        light = self._base_env.data.light_xpos[0]
        default_position = light.copy()
        if self._extreme:
            distance = LIGHT_SPEED * time * self._base_env.action_repeat
            offset = abs((distance - LIGHT_RANGE) % (4 * LIGHT_RANGE) - 2 * LIGHT_RANGE) - LIGHT_RANGE
            light[:] = np.array([0, 0, LIGHT_HEIGHT]) + offset
        image[:] = self._renderer.render(self._base_env.data)
        light[:] = default_position
        return {"scene": self._scene_index}

    def _close_renderer(self) -> None:
        if self._renderer:
            self._renderer.renderer.close()

    def close(self) -> None:
        self._close_renderer()
        super().close()


def _sample_texture(rng: np.random.Generator, contrast: float) -> Image.Image:
    """Return a grid or stripes of random colours, which differ from a base colour by up to `contrast` / 2."""
    grid_shape = (*rng.choice([1, 4, 16, 48], 2, replace=False), 3)
    colours = rng.uniform(0.2, 0.9, 3) + contrast * rng.uniform(-0.5, 0.5, grid_shape)
    return Image.fromarray((255 * colours.clip(0, 1)).astype(np.uint8))
