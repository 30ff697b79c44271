"""The inverse-dynamics model of SCMA's robot experiment."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_wm.engine.batches import Batch
from lit_wm.engine.fast_module import Losses
from lit_wm.engine.fast_path import FastPath
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.modules.base import Learner
from lit_wm.networks.conv import Encoder, to_pixels
from lit_wm.networks.inverse_dynamics import InverseDynamicsHead
from lit_wm.networks.vectors import VectorEncoder

GRAD_CLIP = 100.0


class MeanAction(nn.Module):
    """The running mean of the training actions, as a baseline predictor."""

    total: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(size))
        self.register_buffer("count", torch.zeros(1))

    def forward(self, action: Tensor, valid: Tensor) -> Tensor:
        if self.training:
            self.total += (action * valid).mean((0, 1))
            self.count += valid.mean()
        return self.total / self.count.clamp(min=1e-6)


class InverseDynamics(Learner):
    """Predicts the action between two frames.

    Args:
        env: The environment specification.
        cnn_depth: Channels of the first convolution, doubled in each later one.
        mlp_width: Units in each hidden layer.
        lr: Learning rate.
        fast: How an update is executed.
    """

    needs_camera = True
    adjustable = (*Learner.adjustable, "lr")
    run_defaults: ClassVar[dict[str, Any]] = {
        "env_steps": 100_000,
        "data": {"batch_size": 32, "sequence_length": 2, "chained_sequences": 1},
    }

    def __init__(
        self, env: EnvSpec, cnn_depth: int = 16, mlp_width: int = 128, lr: float = 6e-4, fast: FastPath = FastPath()
    ) -> None:
        super().__init__(env, fast)
        self.lr = lr
        self.encoder = Encoder(env.frame_shape, cnn_depth)
        self.vectors = VectorEncoder(env.vector_size, mlp_width, normed=False) if env.vector_size else None
        embedding_size = self.encoder.embedding_size + mlp_width * bool(self.vectors)
        self.reader = InverseDynamicsHead(embedding_size, env.action_size, mlp_width)
        self.mean_action = MeanAction(env.action_size)
        low, high = torch.tensor(env.action_limits)
        self.register_buffer("units", (high - low) / 2, persistent=False)

    def losses(self, batch: Batch) -> Losses:
        """Return the action loss on `batch`. The metrics are mean squared errors in the environment's action units."""
        action, valid = batch["action"][1:], (~batch["is_first"][1:, :, None]).float()
        embedding = self.encoder(to_pixels(batch["image"]))
        error = valid * (self.reader(self.vectors(embedding, batch["vector"]) if self.vectors else embedding) - action)
        errors = {"action_error": error, "action_error_of_mean": valid * (self.mean_action(action, valid) - action)}
        valid_fraction = valid.mean().clamp(min=1e-6)
        metrics = {name: ((value * self.units) ** 2).mean() / valid_fraction for name, value in errors.items()}
        return Losses({"loss": (error**2).sum(-1).mean()}, metrics)

    def groups(self) -> dict[str, Group]:
        return {"model": Group([self.encoder, self.vectors, self.reader, self.mean_action], self.lr, GRAD_CLIP)}
