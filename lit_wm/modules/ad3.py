"""AD3: a task branch conditioned on the agent's actions, and a distractor branch conditioned on implicit ones."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch
from lit_wm.engine.ramp import Ramp
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.modules.dreamer import Dreamer, Terms
from lit_wm.modules.iag import IAG, build_on_iag
from lit_wm.modules.iag_settings import IAGSettings
from lit_wm.modules.two_branches import MaskSource, TwoBranches
from lit_wm.networks.barlow import BarlowHead
from lit_wm.networks.branch import Posterior
from lit_wm.networks.controllability import ControllabilityMap
from lit_wm.networks.mixture import PixelErrors

INPUT_KEYS = {"implicit": "implicit_action", "agent": "action", "ground_truth": "twin_action"}
PIXEL_TERMS = ("image_loss", "still_loss", "range_loss", "mask_loss")


class AD3(TwoBranches):
    """A Dreamer with a second branch for the distractors, driven by implicit actions.

    A mask mixes the two branches' reconstructions of each frame. The policy uses only the task branch.

    Args:
        env: The environment specification.
        iag: Settings of the implicit action generator.
        frozen_iag: For incremental training, an IAG that was trained on one type of distractor.
        distractor_input: The distractor branch's action input. ground_truth is the shifted agent's action.
        inverse_dynamics_weight: Weight of a loss that predicts the agent's action from consecutive task embeddings,
            which assigns the agent to the task branch.
        distractor_inverse_weight: Weight of an inverse-dynamics loss on the distractor branch and its action.
        range_weight: Weight of a penalty on task-decoder outputs outside [-0.5, 0.5]. Without it, a small mask times
            an unbounded output acts as a residual, and the distractor branch still reconstructs the agent.
        mask_weight: Weight of a penalty on the mask's sum, which keeps the background out of the task branch.
        image_warm_up: Updates over which the image loss rises to its full weight, so that the two inverse-dynamics
            losses shape the encoders first.
        mask_from: Which branches predict the mask. With both, the mask can encode every body and the images none.
        still_weight: Weight of the part of the pixel error that is constant along a sequence. A background that
            neither branch can model leaves such an error. Below 1, the task branch gains less by modelling it.
        distractor_scale: The distractor branch's sizes, as a fraction of the task branch's.
        mask_relief: Reduction of the mask penalty at pixels that the agent's actions change. It allows a mask_weight
            high enough to exclude a distractor that resembles the agent. Above 1, the penalty may be negative.
        barlow_weight: Weight of R2Dreamer's loss on the task branch, in addition to the image losses.
    """

    adjustable = (*Dreamer.adjustable, *IAG.adjustable)
    base_argument, not_settings, from_run = "frozen_iag", ("env", "frozen_iag"), classmethod(build_on_iag)
    optional_heads = (*Dreamer.optional_heads, "distractor_inverse", "reach", "barlow")

    def __init__(
        self,
        env: EnvSpec,
        iag: IAGSettings = IAGSettings(),
        frozen_iag: IAG | None = None,
        distractor_input: Literal["implicit", "agent", "none", "ground_truth"] = "implicit",
        inverse_dynamics_weight: float = 3.0,
        distractor_inverse_weight: float = 0.0,
        range_weight: float = 0.01,
        mask_weight: float = 0.012,
        image_warm_up: int = 0,
        mask_from: MaskSource = "task",
        still_weight: float = 0.4,
        distractor_scale: float = 0.5,
        mask_relief: float = 1.4,
        barlow_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, inverse_dynamics_weight=0.0, **kwargs)
        if frozen_iag and distractor_input != "implicit":
            raise LitWMError(f"model.pretrained requires model.distractor_input implicit, not {distractor_input}.")
        # image_loss already includes still_loss with weight 1.
        pixel_weights = {"range_loss": range_weight, "mask_loss": mask_weight, "still_loss": still_weight - 1}
        self.loss_weights |= {name: self.pixel_weight * weight for name, weight in pixel_weights.items()}
        self.input_key = INPUT_KEYS.get(distractor_input)
        self.privileged = ("twin_action",) if distractor_input == "ground_truth" else ()
        self.iag = IAG(env, iag, frozen_iag, self.fast) if distractor_input == "implicit" else None
        if self.iag:
            self.source, self.trained_on = self.iag.source, set(self.iag.trained_on)
        self.add_distractor_branch(self.iag.label_size if self.iag else env.action_size, mask_from, distractor_scale)
        self.image_ramp = Ramp(image_warm_up) if image_warm_up else None
        self.mask_relief = mask_relief
        self.reach = ControllabilityMap(env.frame_shape, env.action_size) if mask_weight and mask_relief else None
        self.inverse_dynamics = self.make_inverse_head("inverse_dynamics_loss", inverse_dynamics_weight, self.task)
        weight = distractor_inverse_weight if distractor_input in ("implicit", "ground_truth") else 0.0
        self.distractor_inverse = self.make_inverse_head("distractor_inverse_loss", weight, self.distractor)
        self.loss_weights["barlow_loss"] = barlow_weight
        self.barlow = BarlowHead(self.task.feature_size, self.task.embedding_size) if barlow_weight else None

    def compute_separation_terms(self, pixels: PixelErrors, posteriors: dict[str, Posterior], batch: Batch) -> Terms:
        """Return the additions to Eq. 6, which is `Dreamer.losses` with z- conditioned on the implicit actions."""
        terms = {"still_loss": pixels.still, "range_loss": pixels.out_of_range}
        terms = {name: term for name, term in terms.items() if self.loss_weights[name]}
        if self.loss_weights["mask_loss"]:
            terms["mask_loss"] = (pixels.mean_mask * self.compute_mask_penalty_weights(batch)).sum()
        if self.distractor_inverse:
            inputs = posteriors["distractor"].embedding, self.get_distractor_action(batch), batch["is_first"]
            terms["distractor_inverse_loss"] = self.distractor_inverse.compute_loss(*inputs)
        if self.barlow:
            terms["barlow_loss"] = self.barlow.compute_loss(posteriors["task"].feature, posteriors["task"].embedding)
        return terms

    def get_loss_factors(self) -> Terms:
        return dict.fromkeys(PIXEL_TERMS, self.image_ramp() ** 3) if self.image_ramp else {}

    def compute_mask_penalty_weights(self, batch: Batch) -> Tensor | float:
        """Return the mask penalty's weight at each pixel [H, W], after updating the controllability map on `batch`."""
        if not self.reach:
            return 1.0
        self.reach.update_covariance(batch["image"], batch["action"], batch["is_first"])
        return 1 - self.mask_relief * self.reach()

    @property
    def labeller(self) -> IAG | None:  # type: ignore[override]
        return self.iag

    def get_distractor_action(self, batch: Batch) -> Tensor:
        return batch[self.input_key].float() if self.input_key else torch.zeros_like(batch["action"])

    def list_extra_networks(self) -> dict[str, list[nn.Module | None]]:
        return {"task": [self.image_ramp, self.reach], "distractor": [self.distractor_inverse]}

    def groups(self) -> dict[str, Group]:
        return super().groups() | self.make_optional_group("barlow", self.barlow)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return super().configure_optimizers() + (self.iag.configure_optimizers() if self.iag else [])

    def evaluate_losses(self, batch: Batch) -> dict[str, float]:
        return super().evaluate_losses(self.add_implicit_actions(batch))

    def add_implicit_actions(self, batch: Batch) -> Batch:
        """Return `batch` with `implicit_action`. It is inferred from all frames, so leaks the distractor's future."""
        return batch | {"implicit_action": self.iag.label_batch(batch)} if self.iag else batch
