"""Colour and camera changes for DeepMind Control Suite tasks."""

from typing import Any

import numpy as np

SKY, FLOOR, BODY = np.array([0.4, 0.6, 0.8]), np.array([0.1, 0.2, 0.3]), np.array([0.7, 0.5, 0.3])
SECOND_FLOOR_OFFSET = 0.1


class Palette:
    """Recolours the suite's shared sky, floor and body, always relative to their default colours."""

    def __init__(self, physics: Any) -> None:
        self._physics, model = physics, physics.model
        names = [name for name in ("skybox", "grid") if name in physics.named.model.tex_type.axes.row.names]
        self._textures = {name: get_texture_pixels(model, model.name2id(name, "texture")) for name in names}
        self._defaults = {name: pixels.copy() for name, pixels in self._textures.items()}

    def apply_offsets(self, sky: np.ndarray, floor: np.ndarray, body: np.ndarray) -> None:
        """Add the RGB offsets `sky`, `floor` and `body` to the default colours."""
        materials = self._physics.named.model.mat_rgba
        if "self" in materials.axes.row.names:
            materials["self", :3] = np.clip(BODY + body, 0, 1)
        if "skybox" in self._defaults:
            # The sky is a gradient to black, so each channel is scaled. Stars stay white.
            scales, levels = np.clip(SKY + sky, 0, 1) / SKY, np.arange(256)
            for channel, scale in enumerate(scales):
                table = np.where(levels == 255, 255, np.minimum(levels * scale, 255)).astype(np.uint8)
                self._textures["skybox"][..., channel] = table[self._defaults["skybox"][..., channel]]
        if "grid" in self._defaults:
            squares = self._defaults["grid"][1:-1, 1:-1]  # The border lines keep their colour.
            is_second_colour = squares[..., :1] > squares[..., 0].min()
            colours = np.clip(FLOOR + floor, 0, 1) + SECOND_FLOOR_OFFSET * is_second_colour
            self._textures["grid"][1:-1, 1:-1] = 255 * np.minimum(colours, 1)
        for name in self._defaults:
            self._upload_texture(name)

    def _upload_texture(self, name: str) -> None:
        from mujoco import mjr_uploadTexture

        model, contexts = self._physics.model, self._physics.contexts
        with contexts.gl.make_current() as context:
            context.call(mjr_uploadTexture, model.ptr, contexts.mujoco.ptr, model.name2id(name, "texture"))


def get_texture_pixels(model: Any, index: int) -> np.ndarray:
    """Return a writable [H, W, C] view of texture `index` in the MuJoCo `model`."""
    shape = model.tex_height[index], model.tex_width[index], model.tex_nchannel[index]
    return model.tex_data[model.tex_adr[index] :][: np.prod(shape)].reshape(shape)


def orbit_camera(physics: Any, camera: int, azimuth: float, elevation: float) -> None:
    """Rotate `camera` around the body that it tracks, keeping its focus point. The next physics step resets it."""
    data, model = physics.data, physics.model
    position, backward = data.cam_xpos[camera], data.cam_xmat[camera].reshape(3, 3)[:, 2]
    body = data.subtree_com[1]
    focus = position - backward * np.linalg.norm(body - position)
    centre = body if model.cam_mode[camera] else np.zeros(3)
    x, y, z = position - centre
    radius = np.linalg.norm([x, y, z])
    azimuth += np.arctan2(y, x)
    polar = np.clip(np.arccos(z / radius) - elevation, 1e-3, np.pi / 2)
    direction = np.array([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
    position = centre + radius * direction
    backward = _to_unit_vector(position - focus)
    right = _to_unit_vector(np.cross([0, 0, 1], backward))
    data.cam_xpos[camera] = position
    data.cam_xmat[camera] = np.stack([right, np.cross(backward, right), backward], 1).ravel()


def _to_unit_vector(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
