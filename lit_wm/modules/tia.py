"""TIA: two branches conditioned on the agent's actions, of which only the task branch may predict the reward."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.fast_module import FastModule, Losses
from lit_wm.engine.updater import Group
from lit_wm.engine.weights import precast_weights
from lit_wm.envs import EnvSpec
from lit_wm.modules.dreamer import Terms
from lit_wm.modules.two_branches import TwoBranches
from lit_wm.networks.branch import Posterior
from lit_wm.networks.heads import GaussianHead
from lit_wm.networks.model_losses import compute_image_loss


class Adversary(FastModule):
    """A reward head on the distractor branch's features, with a separate optimiser."""

    def __init__(self, owner: TwoBranches) -> None:
        super().__init__(owner.fast)
        self.head = GaussianHead(owner.distractor.rssm.feature_size, owner.mlp_width, 2, owner.normed_layers)
        self.lr, self.grad_clip = owner.model_lr, owner.grad_clip

    def losses(self, batch: Batch) -> Losses:
        return Losses({"adversary_loss": self.head.compute_loss(batch["feature"], batch["reward"]).mean()}, {})

    def groups(self) -> dict[str, Group]:
        return {"adversary": Group([self.head], self.lr, self.grad_clip)}


class TIA(TwoBranches):
    """Task Informed Abstractions, the baseline on which AD3 was built.

    Args:
        env: The environment specification.
        solo_image_weight: Weight of a third decoder, which reconstructs the whole frame from the distractor branch.
        dissociation_weight: The distractor branch maximises an adversary's reward error, with this weight.
        adversary_updates: Updates of the adversary on each batch, before the branches' update.
    """

    adjustable = (*TwoBranches.adjustable, "adversary_updates")
    optional_heads = (*TwoBranches.optional_heads, "solo_decoder")

    def __init__(
        self,
        env: EnvSpec,
        solo_image_weight: float = 1.5,
        dissociation_weight: float = 5000.0,
        adversary_updates: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, **kwargs)
        if not env.has_rewards:
            raise LitWMError("TIA requires rewards to separate its branches, but these recordings have none.")
        self.loss_weights["solo_image_loss"] = self.pixel_weight * solo_image_weight
        self.loss_weights["dissociation_loss"] = dissociation_weight
        self.adversary_updates = adversary_updates
        self.add_distractor_branch(env.action_size)
        self.solo_decoder = self.distractor.make_decoder(3) if solo_image_weight else None
        self.adversary = Adversary(self)

    def update(self, batch: Batch) -> None:
        batch = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
        inputs: Batch = {key: batch[key] for key in ("image", "action", "is_first", "continues") if key in batch}
        # Shared noise, so that the adversary trains on the latent sample that dissociation_loss uses.
        length, batch_size = batch["is_first"].shape
        batch["distractor_noise"] = self.distractor.rssm.latent.sample_noise(length, batch_size, self.device)
        feature = self.get_graphed(self._compute_distractor_feature)(**inputs, noise=batch["distractor_noise"])
        if self.reward_scale:
            self.reward_scale.track_rewards(batch["reward"])
        reward = batch["reward"] / self.get_reward_scale()
        for _ in range(self.adversary_updates):
            self.adversary.update({"feature": feature, "reward": reward, "action": batch["action"]})
        super().update(batch)

    @torch.no_grad()
    def _compute_distractor_feature(self, **inputs: Any) -> Tensor:
        with self.use_autocast():
            return self.distractor.observe(**inputs).feature

    def extra_terms(self, posteriors: dict[str, Posterior], batch: Batch) -> Terms:
        """Return `solo_image_loss` and `dissociation_loss`, which TIA adds to the terms of `TwoBranches`."""
        feature, terms = posteriors["distractor"].feature, {}
        if self.solo_decoder:
            terms["solo_image_loss"] = self._compute_solo_image_loss(self.solo_decoder, feature, batch["image"])
        reward = batch["reward"] / self.get_reward_scale()
        with precast_weights(self.adversary, frozen=True):
            return terms | {"dissociation_loss": -self.adversary.head.compute_loss(feature, reward).mean()}

    @piece
    def _compute_solo_image_loss(self, decoder: nn.Module, feature: Tensor, image: Tensor) -> Tensor:
        return compute_image_loss(decoder(feature), image)

    def list_extra_networks(self) -> dict[str, list[nn.Module | None]]:
        return {"distractor": [self.solo_decoder]}

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return super().configure_optimizers() + self.adversary.configure_optimizers()

    def pop_metrics(self) -> dict[str, float]:
        return self.adversary.pop_metrics() | super().pop_metrics()
