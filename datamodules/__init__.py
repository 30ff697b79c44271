"""The replay buffer and the LightningDataModules that stream from it."""

from lit_wm.datamodules.base import ReplayDataModule, get_datamodule, get_datamodule_as
from lit_wm.datamodules.offline import OfflineDataModule
from lit_wm.datamodules.online import OnlineDataModule
from lit_wm.datamodules.replay import Replay

__all__ = ["OfflineDataModule", "OnlineDataModule", "Replay", "ReplayDataModule", "get_datamodule", "get_datamodule_as"]
