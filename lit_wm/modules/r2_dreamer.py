"""R2-Dreamer: a Dreamer with a redundancy-reduction loss in place of its decoder."""

from typing import Any

from lit_wm.engine.batches import Batch
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.modules.dreamer import Dreamer, Terms
from lit_wm.networks.barlow import REDUNDANCY_WEIGHT, BarlowHead
from lit_wm.networks.branch import Posterior


class R2Dreamer(Dreamer):
    """A baseline that builds no decoder. Its state is trained to correlate with the encoder's embedding.

    Args:
        env: The environment specification.
        barlow_weight: Weight of the Barlow Twins loss between the projected state and the embedding.
        redundancy_weight: Within that loss, the weight of the correlations between different units.
    """

    has_decoder = False
    optional_heads = (*Dreamer.optional_heads, "barlow")

    def __init__(
        self, env: EnvSpec, barlow_weight: float = 0.05, redundancy_weight: float = REDUNDANCY_WEIGHT, **kwargs: Any
    ) -> None:
        super().__init__(env, **kwargs)
        self.loss_weights["barlow_loss"] = barlow_weight
        sizes = self.task.feature_size, self.task.embedding_size
        self.barlow = BarlowHead(*sizes, redundancy_weight) if barlow_weight else None

    def extra_terms(self, posteriors: dict[str, Posterior], batch: Batch) -> Terms:
        task = posteriors["task"]
        return {"barlow_loss": self.barlow.compute_loss(task.feature, task.embedding)} if self.barlow else {}

    def groups(self) -> dict[str, Group]:
        return super().groups() | self.make_optional_group("barlow", self.barlow)
