"""The step targets and update counts of cycles. All steps are simulator steps, summed over ranks."""

from dataclasses import dataclass


@dataclass
class Schedule:
    """Each cycle collects up to `target`, then runs `updates_per_step` updates for each step that `target` advanced.

    Episodes are collected whole, so `steps` can exceed `target`. The next cycle then collects that much less.
    """

    budget: int
    cycle_steps: int
    prefill_steps: int
    updates_per_step: float
    steps: int = 0
    """Steps collected."""
    target: int = 0
    """The step count at which the current cycle's collection ends."""
    previous_target: int = 0
    episodes: int = 0
    """Episodes started, which is also the next episode id."""

    def get_next_target(self) -> int:
        """Return the next `target`. After the prefill it is a multiple of `cycle_steps`, to align with intervals."""
        if self.prefill_steps and not self.target:
            return min(self.budget, self.prefill_steps)
        return min(self.budget, (self.target // self.cycle_steps + 1) * self.cycle_steps)

    def count_next_updates(self) -> int:
        total = round(self.updates_per_step * self.get_next_target())
        return max(1, total - round(self.updates_per_step * self.target))

    def begin_cycle(self) -> None:
        self.previous_target, self.target = self.target, self.get_next_target()

    @property
    def first_cycle(self) -> bool:
        return self.previous_target == 0

    @property
    def last_cycle(self) -> bool:
        return self.target >= self.budget

    def count_due(self, interval: int) -> int:
        """Return how many multiples of `interval` this cycle reached: at least 1 in the first cycle."""
        return max(self.target // interval - self.previous_target // interval, int(self.first_cycle))
