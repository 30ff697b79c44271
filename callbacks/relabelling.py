"""Trains a module's labeller in rounds, and keeps the replay's labels consistent with its current weights."""

from collections.abc import Sequence
from itertools import batched

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_wm.callbacks._module import get_module
from lit_wm.common.errors import LitWMError
from lit_wm.common.seeding import derive_seed
from lit_wm.datamodules import get_datamodule
from lit_wm.datamodules.replay import Span
from lit_wm.engine import distributed
from lit_wm.engine.logs import begin_phase, log_scalars
from lit_wm.engine.protocols import Labeller
from lit_wm.settings.constructors import HyperparameterMixin

EPISODES_PER_GATHER = 64


class Relabelling(HyperparameterMixin, Callback):
    """Rounds of IAG updates, each followed by relabelling the whole replay.

    A label is a function of the weights, the episode and the run's seed, so checkpoints need not hold any.

    Args:
        every: Simulator steps between rounds. The first cycle always has one.
        updates: IAG updates in a round.
        batch_size: Sequences in an IAG batch.
        sequence_length: Frames in an IAG sequence.
    """

    section = "relabelling"

    def __init__(self, every: int = 10_000, updates: int = 100, batch_size: int = 64, sequence_length: int = 3) -> None:
        self.every, self.updates, self.batch_size, self.sequence_length = every, updates, batch_size, sequence_length

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if (labeller := get_module(trainer).labeller) is None:
            raise LitWMError(f"Relabelling needs a module with an IAG, and this {type(pl_module).__name__} has none.")
        # The contrastive loss and batch norm need a second sequence on each rank.
        get_datamodule(trainer).check_batch("relabelling", self.batch_size, self.sequence_length, per_rank=2)
        self._labeller: Labeller = labeller
        self._first_unlabelled_id = 0

    def relabel_replay(self, trainer: Trainer) -> None:
        """Label the new episodes or, if a round is due, train the labeller and then label all episodes."""
        data = get_datamodule(trainer)
        if round_count := data.state.schedule.count_due(self.every):
            self._train_labeller(trainer, round_count * self.updates)
            self._first_unlabelled_id = 0
        spans = [span for span in data.replay.spans if span.episode_id >= self._first_unlabelled_id]
        self._label_episodes(trainer, spans)
        self._first_unlabelled_id = data.replay.spans[-1].episode_id + 1
        if round_count:
            log_scalars(trainer, "iag", {"relabelled_episodes": len(spans)})

    def _train_labeller(self, trainer: Trainer, update_count: int) -> None:
        data, advance = get_datamodule(trainer), begin_phase(trainer, "training the IAG", update_count)
        data.seed_phase("iag")
        for batch in data.sample_batches("iag", update_count, self.batch_size, self.sequence_length):
            self._labeller.update({key: batch[key] for key in ("image", "action", "is_first")})
            advance()
        log_scalars(trainer, "iag", self._labeller.pop_metrics())

    def _label_episodes(self, trainer: Trainer, spans: Sequence[Span]) -> None:
        data, advance = get_datamodule(trainer), begin_phase(trainer, "relabelling", len(spans))
        for chunk in batched(spans, EPISODES_PER_GATHER, strict=False):
            labels = []
            for span in chunk[distributed.get_rank_slice(len(chunk))]:
                seed = derive_seed(data.seed, "label", span.episode_id)
                labels.append(self._labeller.label_episode(data.replay.read_episode(span), seed).cpu().numpy())
                advance(distributed.get_world_size())
            for span, label in zip(chunk, distributed.gather_items(labels), strict=True):
                data.replay.write_field(span, "implicit_action", torch.from_numpy(label))
