"""The settings of the implicit action generator."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from lit_wm.common.errors import LitWMError
from lit_wm.settings.migrations import RESIDUAL_IAG_DEFAULTS

DEFAULT_SIZE_AND_LR = {"coarse": (12, 3e-3), "residual": (4, 6e-4)}


@dataclass(frozen=True)
class IAGSettings:
    """The settings of the implicit action generator.

    Args:
        networks: coarse uses small dense networks on blurred frames, and residual uses the paper's. Settings marked
            (R) apply only to residual.
        size: Variables in an implicit action, and values of each variable. By default 12, or 4 if residual.
        bottleneck: (R) With vq, an implicit action is instead one of 20 codebook vectors of that size.
        agent_action: (R) Condition the inverse dynamics (TAID) on the agent's action.
        antisymmetric: (R) Swapping two frames negates the implicit action's logits, so they encode only the change.
        channels: (R) Channels of the latent state.
        projection_size: (R) Dimensions of the contrastive loss's projection.
        temperature: (R) Temperature of the contrastive loss.
        cycle_weight: (R) Weight of the cycle-consistency loss.
        difference_weight: (R) Weight of the difference reconstruction.
        image_weight: (R) Weight of the image reconstruction.
        independence_weight: Weight of a penalty on the covariance of implicit actions with the agent's.
        augment: (R) Apply a random shift and brightness change to each input frame.
        lr: Learning rate. By default 3e-3, or 6e-4 if residual.
        grad_clip: Maximum gradient norm of each network.
    """

    size: int | None = None
    bottleneck: Literal["categorical", "vq"] = "categorical"
    agent_action: bool = True
    antisymmetric: bool = True
    channels: int = 64
    projection_size: int = 512
    temperature: float = 0.1
    cycle_weight: float = 1.0
    difference_weight: float = 1.0
    image_weight: float = 1.0
    independence_weight: float = 10.0
    augment: bool = False
    lr: float | None = None
    grad_clip: float = 10.0
    networks: Literal["coarse", "residual"] = "coarse"

    def resolve_defaults(self) -> Self:
        """Validate the settings, and return a copy in which `size` and `lr` are not None."""
        if not (self.cycle_weight or self.difference_weight or self.image_weight):
            raise LitWMError("model.iag needs one of cycle_weight, difference_weight and image_weight above 0.")
        for name, default in RESIDUAL_IAG_DEFAULTS.items() if self.networks == "coarse" else ():
            if (value := getattr(self, name)) != default:
                remedy = "Pass --model.iag.networks residual, or remove it."
                raise LitWMError(f"model.iag.{name} is {value}, but only the residual networks have it. {remedy}")
        size, lr = DEFAULT_SIZE_AND_LR[self.networks]
        return replace(self, size=self.size or size, lr=lr if self.lr is None else self.lr)
