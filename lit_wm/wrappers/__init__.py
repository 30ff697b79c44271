"""Wrappers for any Gymnasium loop: one records episodes, and the others apply a trained denoiser to observations.

They are imported lazily, because `Record` needs no PyTorch, and only `VecDenoise` needs Stable-Baselines3.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_wm.wrappers.denoising import Denoise, FrameDenoiser, VectorDenoise
    from lit_wm.wrappers.recording import Record

__all__ = ["Denoise", "FrameDenoiser", "Record", "VectorDenoise"]
_SUBMODULES = dict.fromkeys(__all__, "denoising") | {"Record": "recording", "VecDenoise": "stable_baselines"}


def __getattr__(name: str) -> Any:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'lit_wm.wrappers' has no attribute {name!r}")
    return getattr(import_module(f"lit_wm.wrappers.{_SUBMODULES[name]}"), name)
