"""Callbacks and modules that record a run's state or inject faults. Tests pass them on the command line."""

import atexit
import time
from pathlib import Path

import psutil
import torch
from fake_envs import to_action_code
from lightning.pytorch import Callback

from lit_wm.engine.logs import log_scalars
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.modules import Dreamer, FastPath, Learner, Losses


class SaveEachRank(Callback):
    def on_train_end(self, trainer, pl_module):
        replay = trainer.datamodule.replay
        state = {"weights": pl_module.state_dict(), "replay": [replay.read_episode(span) for span in replay.spans]}
        for rows in state["replay"][-trainer.datamodule.num_envs :]:
            rows.pop("implicit_action", None)  # The last cycle's episodes were added after relabelling.
        torch.save(state, trainer.datamodule.state.directory / f"rank{trainer.global_rank}.pt")


class SaveBatches(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append(batch | {"cycle": trainer.current_epoch})

    def on_train_end(self, trainer, pl_module):
        torch.save(self.batches, trainer.datamodule.state.directory / "batches.pt")


class FailOnLastRank(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.current_epoch == 2 and trainer.global_rank == trainer.world_size - 1:
            raise RuntimeError("injected rank failure")


class FailThenBlockAtExit(FailOnLastRank):
    """Blocks at exit, as NCCL does when destroying the process group waits for the other ranks."""

    def on_exception(self, trainer, pl_module, exception):
        if "injected rank failure" in str(exception):
            atexit.register(time.sleep, 600)


class PoisonRewards(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.current_epoch >= 2:
            batch["reward"][0, 0] = torch.nan


class EchoLabeller:
    """Labels row t with the update count, the time steps in frames t - 1 and t, and the code of action t."""

    label_size = 4

    def __init__(self):
        self.update_count = 0

    def update(self, batch):
        self.update_count += 1

    def pop_metrics(self):
        return {}

    def label_episode(self, episode, seed):
        steps = episode["image"][:, 0, 0, 0]
        code = torch.from_numpy(to_action_code(episode["action"][:, 0]))
        return torch.stack([torch.full_like(steps, self.update_count), steps.roll(1), steps, code], -1)

    def imagine(self, image, action, label):
        return torch.zeros(len(action) + 1, *image.shape)


class Labelled(Dreamer):
    labeller = EchoLabeller()


class Constant(Learner):
    """A minimal custom module."""

    def __init__(self, env: EnvSpec, lr: float = 0.1, fast: FastPath = FastPath()):
        super().__init__(env, fast)
        self.lr, self.head = lr, torch.nn.Linear(env.action_size, 1)

    def losses(self, batch):
        return Losses({"loss": ((self.head(batch["action"])[..., 0] - batch["reward"]) ** 2).mean()}, {})

    def groups(self):
        return {"head": Group([self.head], self.lr, 1.0)}


class LogMemory(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        log_scalars(trainer, "probe", {"rss": psutil.Process().memory_info().rss})


class HangInThirdCycle(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            Path("hang").touch()
