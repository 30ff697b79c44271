"""The stages of a training cycle. `TrainingCycle.run_cycle` runs them in order.

Each module adds the callbacks that it needs. One that is passed to the Trainer replaces the default of its class.
"""

from lit_wm.callbacks.checkpoints import Checkpoints
from lit_wm.callbacks.cycle import TrainingCycle
from lit_wm.callbacks.evaluation import Evaluation
from lit_wm.callbacks.progress import Progress
from lit_wm.callbacks.relabelling import Relabelling
from lit_wm.callbacks.rollouts import Rollouts
from lit_wm.callbacks.run_directory import RunDirectory
from lit_wm.callbacks.testing import Testing

__all__ = [
    "Checkpoints",
    "Evaluation",
    "Progress",
    "Relabelling",
    "Rollouts",
    "RunDirectory",
    "Testing",
    "TrainingCycle",
]
