"""Readers of recorded episodes: `.npz` and `.hdf5` files, and LeRobot's and Minari's data sets."""

from lit_wm.datamodules.recordings.collection import ActionClasses, Recordings
from lit_wm.datamodules.recordings.source import Selection

__all__ = ["ActionClasses", "Recordings", "Selection"]
