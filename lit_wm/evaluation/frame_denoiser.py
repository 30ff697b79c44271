"""Applies a trained denoiser to observations of any size, layout and dtype."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvSpec
from lit_wm.envs.frames import find_channel_axis
from lit_wm.envs.image_format import find_value_range
from lit_wm.envs.keys import choose_key, split_keys
from lit_wm.envs.nested import get_leaf, is_tensor, iterate_leaves, map_leaves, to_numpy
from lit_wm.evaluation.denoiser_memory import DenoiserMemory, describe_mismatch
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.detail import denoise_views
from lit_wm.networks.recurrent_denoiser import RecurrentDenoiser

Channels = Literal["first", "last"]


class _Layout:
    """Converts between one entry of an observation and pixels [N, H, W, 3] in [-0.5, 0.5]."""

    def __init__(self, space: gym.Space, channels: Channels | None, bgr: bool) -> None:
        if not isinstance(space, gym.spaces.Box) or len(space.shape) < 3:
            raise LitWMError(f"The denoiser needs colour images, not {space}.")
        axis = {"first": -3, "last": -1, None: find_channel_axis(space.shape)}[channels]
        if axis is None or space.shape[axis] % 3 or space.shape[axis] > min(np.delete(space.shape[-3:], axis)):
            raise LitWMError(
                f"Cannot find red, green and blue in the shape {space.shape}. The denoiser needs colour, so apply it "
                "before any greyscale conversion."
            )
        self._axis, self._bgr = axis, bgr
        self.frame_count = math.prod(space.shape[:-3]) * space.shape[axis] // 3
        self._bounds, self._extremes = (float(space.low.min()), float(space.high.max())), (np.inf, -np.inf)

    def to_pixels(self, images: np.ndarray, device: torch.device) -> Tensor:
        if images.dtype != np.uint8 or self._bounds != (0, 255) or self._extremes[0] == np.inf:
            self._extremes = min(self._extremes[0], float(images.min())), max(self._extremes[1], float(images.max()))
            self._low, high = find_value_range("The camera", images.dtype, self._bounds, *self._extremes)
            self._range = high - self._low
        planes = torch.from_numpy(np.array(images, order="C")).to(device).movedim(self._axis, -3)
        pixels = planes.reshape(-1, 3, *planes.shape[-2:]).movedim(1, -1).float()
        return (pixels.flip(-1) if self._bgr else pixels).sub(self._low).div_(self._range).sub_(0.5)

    def from_pixels(self, pixels: Tensor, original: np.ndarray) -> np.ndarray:
        values = (pixels.flip(-1) if self._bgr else pixels).add(0.5).mul_(self._range).add_(self._low)
        values = values.round_() if np.issubdtype(original.dtype, np.integer) else values
        frames = np.moveaxis(original, self._axis, -3)
        is_padding = ~frames.reshape(len(values), -1).any(1)  # A frame stack pads with zeros at an episode's start.
        values[torch.from_numpy(is_padding)] = 0
        planes = values.movedim(-1, 1).reshape(frames.shape)
        return planes.movedim(-3, self._axis).cpu().numpy().astype(original.dtype, order="C")


class ObservationDenoiser:
    """`wrappers.FrameDenoiser` describes the arguments. With no denoiser, observations pass unchanged."""

    def __init__(
        self,
        space: gym.Space,
        denoiser: Denoiser | None,
        key: str | Sequence[str] | None = None,
        channels: Channels | None = None,
        bgr: bool = False,
    ) -> None:
        spaces, names = dict(iterate_leaves(space)), split_keys(key) if isinstance(key, str | None) else key
        keys = list(spaces)
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            if not names:
                raise LitWMError(f"Pass key= to name the image among {keys}.")
            keys = [choose_key("key", name, spaces, "the observation") for name in names]
        self._denoiser, self._layouts = denoiser, {name: _Layout(spaces[name], channels, bgr) for name in keys}
        if denoiser and denoiser.cameras not in (1, len(keys)):
            raise LitWMError(f"The denoiser takes {denoiser.cameras} cameras, but key= selects {len(keys)} images.")
        self._memory: DenoiserMemory | None = None

    @property
    def uses_memory(self) -> bool:
        """Whether the actions are used to predict each frame."""
        return self._memory is not None

    def attach_memory(
        self, network: RecurrentDenoiser, trained_env: EnvSpec, action_space: gym.Space | None, action_repeat: int
    ) -> str | None:
        """Use the memory of `network` from now on, or return why these observations and actions do not allow it."""
        frame_count, camera_count = sum(layout.frame_count for layout in self._layouts.values()), trained_env.cameras
        if frame_count != camera_count:
            return f"it takes {camera_count} frames in each observation, not {frame_count}"
        if not (reason := describe_mismatch(trained_env, action_space, action_repeat)):
            self._memory = DenoiserMemory(network, trained_env, action_repeat)
        return reason

    def __call__(self, observation: Any, action: Any = None) -> Any:
        """Return `observation` denoised. `action` is the one that led to it, and None starts an episode."""
        if action is None:
            return self.start_episodes(observation)
        self.advance_step(action)
        return self.denoise_current(observation)

    def advance_step(self, action: Any) -> None:
        if self._memory:
            self._memory.advance_step(action)

    def start_episodes(self, observations: Any, mask: ArrayLike | None = None) -> Any:
        """Return `observations` denoised. They start an episode in all rows, or in those that `mask` selects."""
        if self._memory:
            self._memory.start_episodes(mask)
        return self.denoise_current(observations)

    @torch.no_grad()
    def denoise_current(self, observation: Any, rows: slice = slice(None)) -> Any:
        """Return `observation` denoised, as the current one of the episodes `rows`."""
        if self._denoiser is None:
            return observation
        device = next(self._denoiser.parameters()).device
        images = {key: to_numpy(get_leaf(observation, key)) for key in self._layouts}
        views = [layout.to_pixels(images[key], device) for key, layout in self._layouts.items()]
        if self._memory:
            denoised = self._memory.denoise_views(views, rows)
        else:
            groups = [views] if self._denoiser.cameras > 1 else [[view] for view in views]
            denoised = [view for group in groups for view in denoise_views(self._denoiser, group)]
        pairs = zip(self._layouts.items(), denoised, strict=True)
        outputs = {key: layout.from_pixels(view, images[key]) for (key, layout), view in pairs}
        return map_leaves(lambda key, value: _match_type(outputs[key], value) if key in outputs else value, observation)


def _match_type(image: np.ndarray, original: Any) -> Any:
    return torch.from_numpy(image).to(original.device) if is_tensor(original) else image
