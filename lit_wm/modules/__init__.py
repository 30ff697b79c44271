"""LightningModules. Each defines its losses, and `lit_wm.engine` runs the updates."""

from lit_wm.engine.fast_module import Losses
from lit_wm.engine.fast_path import FastPath
from lit_wm.modules.ad3 import AD3
from lit_wm.modules.base import Learner
from lit_wm.modules.dreamer import Dreamer
from lit_wm.modules.iag import IAG
from lit_wm.modules.iag_settings import IAGSettings
from lit_wm.modules.inverse_dynamics import InverseDynamics
from lit_wm.modules.r2_dreamer import R2Dreamer
from lit_wm.modules.scma import SCMA
from lit_wm.modules.tia import TIA
from lit_wm.modules.two_branches import TwoBranches

__all__ = [
    "AD3",
    "IAG",
    "SCMA",
    "TIA",
    "Dreamer",
    "FastPath",
    "IAGSettings",
    "InverseDynamics",
    "Learner",
    "Losses",
    "R2Dreamer",
    "TwoBranches",
]
