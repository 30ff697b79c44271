"""Gymnasium's Car Racing, configured as in the AD3 paper."""

from typing import Any

import numpy as np
from PIL import Image

from lit_wm.common.errors import check_extra_installed
from lit_wm.envs.config import EnvConfig
from lit_wm.envs.custom import CustomEnv
from lit_wm.envs.scene import Info, Layer

ZOOM_STEPS, FRACTION_ABOVE_DASHBOARD = 50, 80 / 96


class CarRacing(CustomEnv):
    """Crops the dashboard, and labels the grass as `Layer.BACKDROP`."""

    def __init__(self, config: EnvConfig) -> None:
        check_extra_installed("car-racing", "Box2D", "pygame")
        super().__init__("CarRacing-v3", config)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed, options=options)
        for _ in range(ZOOM_STEPS):  # Skip the opening zoom. It does not count towards the time limit.
            observation = self.env.unwrapped.step(0 if self.env_spec.discrete else np.zeros(3))[0]
        return self.convert_observation(observation, 0)

    def extract_images(self, observation: Any) -> list[np.ndarray]:
        return [image[: round(FRACTION_ABOVE_DASHBOARD * len(image))] for image in super().extract_images(observation)]

    def render_layers(self, image: np.ndarray, frame_shape: tuple[int, ...]) -> np.ndarray:
        is_grass = image[..., 1] > np.maximum(image[..., 0], image[..., 2])
        layers = Image.fromarray(np.where(is_grass, Layer.BACKDROP, Layer.AGENT).astype(np.uint8))
        return np.array(layers.resize((frame_shape[1], frame_shape[0]), Image.Resampling.NEAREST))
