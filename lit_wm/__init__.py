"""World-model agents that learn from pixels with visual distractors.

The public names are imported lazily, so that simulator processes start without PyTorch.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_wm.common.errors import LitWMError
    from lit_wm.datamodules import OfflineDataModule, OnlineDataModule
    from lit_wm.modules import AD3, IAG, SCMA, TIA, Dreamer, InverseDynamics, R2Dreamer
    from lit_wm.runs import list_pretrained, load_pretrained
    from lit_wm.trainer import make_trainer
    from lit_wm.trainer.config import load_settings

__all__ = [
    "AD3",
    "IAG",
    "SCMA",
    "TIA",
    "Dreamer",
    "InverseDynamics",
    "LitWMError",
    "OfflineDataModule",
    "OnlineDataModule",
    "R2Dreamer",
    "list_pretrained",
    "load_pretrained",
    "load_settings",
    "make_trainer",
]
_SUBMODULES = {
    "LitWMError": "common.errors",
    "OfflineDataModule": "datamodules",
    "OnlineDataModule": "datamodules",
    "list_pretrained": "runs",
    "load_pretrained": "runs",
    "load_settings": "trainer.config",
    "make_trainer": "trainer",
}

_log = logging.getLogger("lit_wm")
_log.setLevel(logging.INFO)
if not logging.root.hasHandlers():  # As Lightning does, so that a script's output names its run directory.
    _log.handlers, _log.propagate = [logging.StreamHandler()], False


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lit_wm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lit_wm.{_SUBMODULES.get(name, 'modules')}"), name)
