"""Supervised training of SCMA's denoiser on generic corruptions of clean frames."""

import math
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_wm.datamodules import ReplayDataModule
from lit_wm.engine import distributed
from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.fast_module import FastModule, Losses
from lit_wm.engine.fast_path import FastPath
from lit_wm.engine.logs import begin_phase, log_scalars
from lit_wm.engine.updater import Group
from lit_wm.modules.dreamer import Dreamer
from lit_wm.networks.clean_frames import CleanEpisodeSampler
from lit_wm.networks.conv import to_pixels
from lit_wm.networks.corruptions import corrupt_frames
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.inverse_dynamics import InverseDynamicsHead
from lit_wm.networks.recurrent_denoiser import compute_predicted_features

GRAD_CLIP = 100.0
FRAMES_PER_SEQUENCE = 4
GATE_BATCH_FRACTION = 1 / 3


def compute_frame_error(image: Tensor, target: Tensor) -> Tensor:
    """Return the summed squared error of `image` against `target`, scaled to 64x64 so weights suit any frame size."""
    return ((image - target) ** 2).mean() * (64 * 64 * 3)


class WarmStart(FastModule):
    """Trains `denoiser` and, with `predicts_actions`, an inverse-dynamics head on the embeddings of clean frames."""

    def __init__(
        self,
        fast: FastPath,
        agent: Dreamer,
        denoiser: Denoiser,
        clean: CleanEpisodeSampler,
        updates: int,
        lr: float,
        predicts_actions: bool,
        embedding_weight: float,
    ):
        super().__init__(fast)
        self._shared_networks = agent.task, denoiser  # A tuple, so that their weights are not saved twice.
        self.clean, self.updates, self.lr = clean, updates, lr
        sizes = agent.task.image_embedding_size, agent.env.action_size, agent.mlp_width
        self.inverse_dynamics = InverseDynamicsHead(*sizes) if predicts_actions else None
        self.embedding_weight = embedding_weight
        if embedding_weight and clean.row_count:  # Normalise by the variance of the clean frames' embeddings.
            with torch.no_grad():
                embedding = agent.task.encoder(clean.sample_frames.to(agent.device))
            self.embedding_weight /= float(embedding.var(0, correction=0).mean()) + 1e-6
        if denoiser.gate and clean.row_count:
            columns = (rows.to(agent.device) for rows in (clean.image, clean.action, clean.is_first))
            clean.add_column("predicted_feature", compute_predicted_features(agent.task, *columns).cpu())

    def train_denoiser(self, trainer: Trainer, data: ReplayDataModule) -> None:
        data.seed_phase("warm start")
        size, advance = FRAMES_PER_SEQUENCE * data.batch_size, begin_phase(trainer, "warm start", self.updates)
        for _ in range(self.updates):
            self.update(self.clean.sample_batch(len(range(size)[distributed.get_rank_slice(size)]), length=2))
            advance()
        log_scalars(trainer, "warm_start", self.pop_metrics())

    def compute_restoration_loss(self, batch: Batch, corrupt: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return the error in restoring the first frames of `batch` after `corrupt`, by default generic corruptions.

        The gate has its own term, which does not train the rest of the denoiser, so that it also works without memory.
        """
        branch, denoiser = self._shared_networks
        clean = to_pixels(batch["image"][0])
        corrupted = (corrupt or self._corrupt_frames)(clean).contiguous()
        denoised, target = denoiser(corrupted), branch.encoder(clean).float()
        loss = self._compute_error(denoised, clean, target)
        if denoiser.gate:
            rows = slice(math.ceil(GATE_BATCH_FRACTION * len(clean)))
            prediction = branch.decode_image(batch["predicted_feature"][0, rows])
            blended = denoiser.blend_prediction(corrupted[rows], denoised[rows].detach(), prediction)
            loss = loss + self._compute_error(blended, clean[rows], target[rows])
        return loss

    def _compute_error(self, denoised: Tensor, clean: Tensor, clean_embedding: Tensor) -> Tensor:
        error = compute_frame_error(denoised, clean)
        if not self.embedding_weight:
            return error
        embedding = self._shared_networks[0].encoder(denoised).float()
        return error + self.embedding_weight * ((embedding - clean_embedding) ** 2).mean()

    @piece
    def _corrupt_frames(self, pixels: Tensor) -> Tensor:
        return self.clean.apply_per_camera(corrupt_frames, pixels)

    def embed_frames(self, image: Tensor) -> Tensor:
        """Return the embeddings of `image` [T, B, H, W, 3], without vector observations, which leak the actions."""
        return self._shared_networks[0].encoder(to_pixels(image).flatten(0, 1)).unflatten(0, image.shape[:2])

    def predict_actions(self, image: Tensor) -> Tensor:
        assert self.inverse_dynamics
        return self.inverse_dynamics(self.embed_frames(image.to(self.device)))

    def losses(self, batch: Batch) -> Losses:
        objectives = {"restoration_loss": self.compute_restoration_loss(batch)}
        if self.inverse_dynamics:
            inputs = self.embed_frames(batch["image"]), batch["action"], batch["is_first"]
            objectives["inverse_dynamics_loss"] = self.inverse_dynamics.compute_loss(*inputs)
        return Losses(objectives, {})

    def groups(self) -> dict[str, Group]:
        networks = {"denoiser": self._shared_networks[1], "inverse_dynamics": self.inverse_dynamics}
        return {name: Group([network], self.lr, GRAD_CLIP) for name, network in networks.items() if network}
