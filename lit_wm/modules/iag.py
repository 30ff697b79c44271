"""AD3's implicit action generator, which infers the distractors' action between two frames."""

import copy
from os import PathLike
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.fast_module import Losses
from lit_wm.engine.fast_path import FastPath
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.modules.base import Learner
from lit_wm.modules.iag_settings import IAGSettings
from lit_wm.networks import coarse_iag
from lit_wm.networks import iag as networks
from lit_wm.networks.augment import augment_images
from lit_wm.networks.bottlenecks import BOTTLENECKS, Code
from lit_wm.networks.controllability import ControllabilityMap
from lit_wm.networks.conv import get_standard_size, resize_images
from lit_wm.networks.iag_losses import (
    compute_contrastive_loss,
    compute_cross_covariance_loss,
    compute_difference_targets,
    compute_pixel_loss,
)
from lit_wm.networks.latent import sample_gumbel_noise
from lit_wm.runs.pretrained import PretrainedModel

FRAMES_PER_CHUNK = 512


def _to_channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)


def build_on_iag(cls: Any, run_dir: str | PathLike, env: EnvSpec, **settings: Any) -> Any:
    """Return a `cls` for `env` and `settings`, whose `frozen_iag` is loaded from `run_dir`."""
    source = PretrainedModel.from_run(run_dir, IAG)
    module = cls(env, frozen_iag=source.module, **settings)
    module.source.config, module.source.path, module.pretrained_path = source.config, source.path, source.path
    return module


class IAG(Learner):
    """The implicit action generator. It trains on random or recorded episodes or, inside AD3, by `Relabelling`.

    Args:
        env: The environment specification.
        iag: Network sizes and loss weights.
        frozen_iag: A trained IAG that stays frozen. This IAG infers the change that its actions do not explain.
        fast: How an update is executed.
    """

    needs_camera = True
    adjustable = (*Learner.adjustable, "iag.*_weight", "iag.temperature", "iag.augment", "iag.lr", "iag.grad_clip")
    base_argument, not_settings, from_run = "frozen_iag", ("env", "frozen_iag"), classmethod(build_on_iag)
    optional_heads = ("projection", "image_decoder", "difference_fiad", "difference_decoder")

    def __init__(
        self,
        env: EnvSpec,
        iag: IAGSettings = IAGSettings(),
        frozen_iag: IAG | None = None,
        fast: FastPath = FastPath(),
    ) -> None:
        super().__init__(env, fast)
        self.config = iag = (IAGSettings(**iag) if isinstance(iag, dict) else iag).resolve_defaults()
        self.side, self.coarse = get_standard_size(env.frame_shape), iag.networks == "coarse"
        self.frozen = None if frozen_iag is None else copy.deepcopy(frozen_iag).requires_grad_(False).eval()
        if self.frozen:
            env.check_matches(self.frozen.env, "The pretrained IAG")
            env.check_action_scale(self.frozen.env)
            self.source, self.trained_on = PretrainedModel(self.frozen), set(self.frozen.trained_on)
        self.bottleneck = BOTTLENECKS["levels" if self.coarse else iag.bottleneck](iag.size)
        self.label_size: int = self.bottleneck.size + (self.frozen.label_size if self.frozen else 0)
        # Without agent_action or frozen_iag, there is no known action to decorrelate the codes from.
        self.loss_weights = {"independence_loss": iag.independence_weight * bool(iag.agent_action or self.frozen)}
        (self._add_coarse_networks if self.coarse else self._add_residual_networks)(env.action_size + self.label_size)

    def _add_coarse_networks(self, joint_size: int) -> None:
        self.loss_weights["change_loss"] = 1.0
        self.encoder: nn.Module = coarse_iag.Blur()
        self.taid: nn.Module = coarse_iag.TAID(self.bottleneck.inputs)
        self.fiad: nn.Module = coarse_iag.FIAD(joint_size)
        self.reach = ControllabilityMap((coarse_iag.STATE_SIDE,) * 2, self.env.action_size)
        self.difference_fiad: nn.Module | None = None
        self.projection: nn.Module | None = None
        self.image_decoder: nn.Module | None = None
        self.difference_decoder: nn.Module | None = None

    def _add_residual_networks(self, joint_size: int) -> None:
        iag, channels, known_size = self.config, self.config.channels, joint_size - self.bottleneck.size
        weights = {f"{name}_loss": getattr(iag, f"{name}_weight") for name in ("cycle", "difference", "image")}
        self.loss_weights |= weights | {"codebook_loss": float(iag.bottleneck == "vq")}
        self.encoder = networks.make_state_encoder(self.side, channels)
        width = iag.projection_size // 2
        self.taid = networks.TAID(channels, known_size, self.bottleneck.inputs, width, iag.antisymmetric)
        self.fiad = networks.FIAD(channels, joint_size)
        self.difference_fiad = networks.FIAD(channels, joint_size) if iag.difference_weight else None
        self.projection = networks.Projection(channels, iag.projection_size) if iag.cycle_weight else None
        self.image_decoder = networks.make_image_decoder(self.side, channels) if iag.image_weight else None
        self.difference_decoder = networks.DifferenceDecoder(self.side, channels) if iag.difference_weight else None
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.frozen.eval()
        return self

    def groups(self) -> dict[str, Group]:
        trained = {name: [net] for name, net in self.named_children() if any(p.requires_grad for p in net.parameters())}
        if trained and "bottleneck" not in trained:  # Ranks synchronise only the buffers that are in a group.
            trained["taid"] += [self.bottleneck, self.reach] if self.coarse else [self.bottleneck]
        assert self.config.lr is not None
        return {name: Group(group, self.config.lr, self.config.grad_clip) for name, group in trained.items()}

    def losses(self, batch: Batch) -> Losses:
        frames = self._to_square_frames(batch["image"].flatten(0, 1))  # Rows are time-major.
        batch_size = batch["image"].shape[1]
        start, states = self._encode_inputs(frames, batch_size)
        # A rollout is invalid after its sequence's first episode boundary.
        valid = F.pad(batch["is_first"][1:].cumsum(0) == 0, (0, 0, 1, 0), value=True).flatten()

        # Eq. 3: TAID infers each implicit action, and FIAD predicts the next state from both actions.
        known = self._get_known_actions(batch)
        code = self._infer_code(states, known, None)
        actions = torch.cat([known, code.value], -1)
        if self.coarse:
            terms = {"change_loss": self._compute_change_loss(batch, states, actions, valid)}
        else:
            terms = self._compute_paper_losses(_to_channels_first(frames), start, states, actions, valid, code)

        if self.loss_weights["independence_loss"]:  # Not in the paper.
            # Include the previous action, which affects the transition through the agent's momentum.
            recent = torch.cat([known, batch["action"][:-1].flatten(0, 1)], -1)
            recent = recent if self.config.agent_action else known[:, self.env.action_size :]
            terms["independence_loss"] = compute_cross_covariance_loss(
                code.expectation * valid[batch_size:, None], recent
            )
        return Losses({"loss": self.sum_weighted_losses(terms)}, terms)

    def _compute_change_loss(self, batch: Batch, states: Tensor, actions: Tensor, valid: Tensor) -> Tensor:
        """Return the error of the predicted `states`, downweighted at the pixels that the agent controls."""
        length, batch_size = batch["is_first"].shape
        sequences = states.movedim(1, -1).unflatten(0, (length, batch_size))
        self.reach.update_covariance(sequences, batch["action"], batch["is_first"])
        previous, target, weight = states[:-batch_size], states[batch_size:], 1 - self.reach()
        predicted = self.fiad(previous, actions)
        return coarse_iag.compute_change_loss(
            weight * predicted, weight * previous, weight * target, valid[batch_size:]
        )

    def _compute_paper_losses(
        self, frames: Tensor, start: Tensor, states: Tensor, actions: Tensor, valid: Tensor, code: Code
    ) -> dict[str, Tensor]:
        """Return the terms of Eq. 5 on a rollout from `start`, with the contrastive cycle loss of Appendix B.4.1."""
        batch_size, terms = len(start), {}
        predicted = self._roll_out_states(start, actions.split(batch_size))
        if self.projection:
            projections = self.projection(predicted[batch_size:], states[batch_size:])
            query, key = (projection.unflatten(0, (-1, batch_size)) for projection in projections)
            errors = compute_contrastive_loss(query, key, self.config.temperature).flatten()
            terms["cycle_loss"] = (errors * valid[batch_size:]).mean()
        if self.difference_decoder:
            errors = self._compute_difference_loss(predicted[:-batch_size], actions, frames)
            terms["difference_loss"] = (errors * valid[batch_size:]).mean()
        if self.image_decoder:
            terms["image_loss"] = (self._compute_image_loss(predicted, frames) * valid).mean()
        if self.loss_weights["codebook_loss"]:  # The VQ ablation of Table 1.
            terms["codebook_loss"] = code.loss
        return terms

    def _to_square_frames(self, images: Tensor) -> Tensor:
        """Return `images` scaled to [0, 1] and resized to the networks' square input size."""
        return resize_images(images / 255, (self.side, self.side)).clamp_(0, 1)

    def _encode_inputs(self, frames: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the rollout's start states, which are augmented separately, and the states of all `frames`."""
        if not self.config.augment:
            states = self._encode_frames(frames)
            return states[:batch_size], states
        states = self._encode_frames(augment_images(torch.cat([frames[:batch_size], frames])))
        return states[:batch_size], states[batch_size:]

    def _get_known_actions(self, batch: Batch, generator: torch.Generator | None = None) -> Tensor:
        """Return each transition's agent action, concatenated with any frozen IAG's label: [(T - 1) * B, K]."""
        action = batch["action"][1:].flatten(0, 1)
        return torch.cat([action, self.frozen._compute_labels(batch, generator)], -1) if self.frozen else action

    def _infer_code(self, states: Tensor, known: Tensor, generator: torch.Generator | None) -> Code:
        if not self.config.agent_action:
            known = F.pad(known[:, self.env.action_size :], (self.env.action_size, 0))
        logits = self.taid(states[: len(known)], known, states[-len(known) :])
        return self.bottleneck(logits, sample_gumbel_noise(*logits.shape, device=logits.device, generator=generator))

    def _roll_out_states(self, start: Tensor, actions: tuple[Tensor, ...]) -> Tensor:
        rollout = [start]
        for step_actions in actions:
            rollout.append(self.fiad(rollout[-1], step_actions))
        return torch.cat(rollout)

    @piece
    def _encode_frames(self, frames: Tensor) -> Tensor:
        return self.encoder(_to_channels_first(frames))

    @piece
    def _compute_difference_loss(self, states: Tensor, actions: Tensor, frames: Tensor) -> Tensor:
        assert self.difference_decoder is not None and self.difference_fiad is not None
        scales = self.difference_decoder(self.difference_fiad(states, actions))
        targets = compute_difference_targets(frames[: len(states)], frames[-len(states) :], len(scales))
        return torch.stack([compute_pixel_loss(*pair) for pair in zip(scales, targets, strict=True)]).sum(0)

    @piece
    def _compute_image_loss(self, states: Tensor, frames: Tensor) -> Tensor:
        assert self.image_decoder is not None
        return compute_pixel_loss(self.image_decoder(states), frames)

    @torch.no_grad()
    def _compute_labels(self, batch: Batch, generator: torch.Generator | None) -> Tensor:
        """Return each transition's implicit action, concatenated after any frozen IAG's."""
        chunks = batch["image"].flatten(0, 1).split(FRAMES_PER_CHUNK)
        known = self._get_known_actions(batch, generator)
        states = torch.cat([self._encode_frames(self._to_square_frames(chunk)) for chunk in chunks])
        code = self._infer_code(states, known, generator)
        return torch.cat([known[:, self.env.action_size :], code.value], -1)

    @property
    def _label_dtype(self) -> torch.dtype:
        return torch.promote_types(self.bottleneck.dtype, self.frozen._label_dtype if self.frozen else torch.uint8)

    def label_episode(self, episode: Batch, seed: int) -> Tensor:
        """Return labels [T, label_size] for `episode`. Row t is the implicit action before frame t; row 0 is zero."""
        batch = {key: episode[key].to(self.device)[:, None] for key in ("image", "action")}
        with self.use_inference_mode():
            # Noise is sampled on the CPU, so that a label depends on neither the device nor the rank.
            labels = self._compute_labels(batch, torch.Generator().manual_seed(seed))
        return F.pad(labels, (0, 0, 1, 0)).to(self._label_dtype)

    def imagine(self, image: Tensor, action: Tensor, label: Tensor) -> Tensor | None:
        """Return T + 1 frames in [0, 1] from `image` [B, H, W, 3] under `action` and `label` [T, B, ...], or None."""
        if not self.can_imagine:
            return None
        actions, first = torch.cat([action, label], -1).to(self.device), self._to_square_frames(image.to(self.device))
        with self.use_inference_mode():
            if self.image_decoder:
                chunks = self._roll_out_states(self._encode_frames(first), actions.unbind()).split(FRAMES_PER_CHUNK)
                frames = torch.cat([self.image_decoder(chunk) for chunk in chunks]).float().sigmoid()
            else:
                frames = self._roll_out_states(_to_channels_first(first), actions.unbind()).clamp(0, 1)
        return resize_images(frames.permute(0, 2, 3, 1), self.env.frame_shape).unflatten(0, (-1, len(image)))

    @property
    def can_imagine(self) -> bool:
        return self.coarse or self.image_decoder is not None

    def label_batch(self, batch: Batch) -> Tensor:
        image = batch["image"].detach()
        image = 255 * (image + 0.5) if image.is_floating_point() else image  # Denoiser output is in [-0.5, 0.5].
        sequences = zip(image.unbind(1), batch["action"].unbind(1), strict=True)
        labels = [self.label_episode({"image": frames, "action": action}, 0) for frames, action in sequences]
        return torch.stack(labels, 1)

    def draw(self, batch: Batch) -> dict[str, Tensor]:
        """Return the frames of `batch`, and rollouts with each sequence's implicit actions and with another's."""
        image, action, label = batch["image"], batch["action"][1:], self.label_batch(batch)[1:]
        matched, swapped = (self.imagine(image[0], action, codes) for codes in (label, label.roll(1, 1)))
        rollouts = {} if matched is None or swapped is None else {"own codes": matched, "swapped": swapped}
        return {"truth": image / 255} | rollouts
