"""The optional capabilities of a module, which callbacks test for with `isinstance`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from lit_wm.engine.batches import Batch
from lit_wm.envs.episode import Episode
from lit_wm.envs.policies import Policy, RawObservationPolicy

if TYPE_CHECKING:
    from lit_wm.networks.recurrent_denoiser import RecurrentDenoiser


class Reconstruction(NamedTuple):
    """A world model's decoded images and latent features for a batch."""

    images: dict[str, Tensor]
    """[T, B, H, W, 3] in [0, 1]: `joint`, and any parts such as `task`, `distractor` and `mask`."""
    features: dict[str, Tensor]
    """[T, B, F] for each branch."""


@runtime_checkable
class SupportsPolicy(Protocol):
    def policy(self, episodes: int, explore: bool) -> Policy | RawObservationPolicy:
        """Return a policy for `episodes` parallel episodes, in its initial state."""


PolicyEvaluator = Callable[[SupportsPolicy, str], list[Episode]]
"""Returns the episodes of an agent on the current evaluation's seeds. The string labels its progress and scores."""


@runtime_checkable
class SupportsVisualization(Protocol):
    privileged: tuple[str, ...]
    """The ground-truth keys that its batches must include."""

    @property
    def device(self) -> torch.device: ...

    def draw(self, batch: Batch) -> dict[str, Tensor]:
        """Return visualisations of `batch` by name, each [T, B, H, W, 3] in [0, 1]."""


@runtime_checkable
class SupportsReconstruction(SupportsVisualization, Protocol):
    def reconstruct_batch(self, batch: Batch, context: int | None = None) -> Reconstruction:
        """Reconstruct the first `context` frames of `batch` (by default all), and predict the rest from its actions."""


class Labeller(Protocol):
    """The interface of the `labeller` of a module whose batches need an `implicit_action` in each row."""

    label_size: int

    def update(self, batch: Batch) -> None: ...

    def pop_metrics(self) -> dict[str, float]: ...

    def label_episode(self, episode: Batch, seed: int) -> Tensor:
        """Return the labels [T, label_size] of `episode`, whose tensors are [T, ...]."""

    def imagine(self, image: Tensor, action: Tensor, label: Tensor) -> Tensor | None:
        """Return T + 1 frames in [0, 1] from `image` [B, H, W, 3] and `action`, `label` [T, B, ...], or None."""


class SupportsDenoising(SupportsPolicy, Protocol):
    @property
    def recurrent_denoiser(self) -> RecurrentDenoiser | None:
        """The denoiser with its memory, if it has one."""

    def denoise(self, images: Tensor) -> Tensor:
        """Return the uint8 `images` [B, H, W, 3] denoised, each without memory."""
