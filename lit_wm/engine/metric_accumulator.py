"""Metrics and non-finite updates, counted on the device so that an update never waits for the host."""

import torch
from torch import Tensor

from lit_wm.common.errors import LitWMError

MAX_SKIPPED_IN_A_ROW = 20
MAX_SKIPPED_FRACTION, WINDOW_SIZE = 0.2, 500
"""The limit applies to the current window, whose counts are reset once it has `WINDOW_SIZE` updates."""


class MetricAccumulator:
    def __init__(self, names: list[str], device: torch.device) -> None:
        self.names = names
        self._sums = torch.zeros(len(names), device=device)
        self._non_finite = torch.zeros(len(names), dtype=torch.bool, device=device)
        self._applied_count, self._skipped_count, self._streak, self._longest_streak = torch.zeros(4, device=device)
        self._window_applied = self._window_skipped = 0

    def add_values(self, values: Tensor, finite: Tensor) -> None:
        self._sums += torch.where(finite, values, 0)
        self._non_finite.copy_(torch.where(finite, self._non_finite, ~values.isfinite()))
        self._applied_count += finite
        self._skipped_count += ~finite
        self._streak.copy_((self._streak + 1) * ~finite)
        self._longest_streak.copy_(torch.maximum(self._longest_streak, self._streak))

    def check_skip_streak(self) -> None:
        """Raise LitWMError after `MAX_SKIPPED_IN_A_ROW` non-finite updates. This synchronises with the device."""
        if self._longest_streak >= MAX_SKIPPED_IN_A_ROW:
            raise self._make_error(f"{int(self._longest_streak)} non-finite updates in a row, all skipped")

    def _check_skip_fraction(self) -> None:
        self._window_applied += int(self._applied_count)
        self._window_skipped += int(self._skipped_count)
        skipped, total = self._window_skipped, self._window_applied + self._window_skipped
        if skipped > max(1, MAX_SKIPPED_FRACTION * total):
            raise self._make_error(f"{skipped} of the last {total} updates were non-finite and skipped")
        if total >= WINDOW_SIZE:
            self._window_applied = self._window_skipped = 0

    def _make_error(self, reason: str) -> LitWMError:
        names = [name for name, non_finite in zip(self.names, self._non_finite.tolist(), strict=True) if non_finite]
        return LitWMError(f"Stopped after {reason}. Not finite: {', '.join(names)}.")

    def pop_means(self) -> dict[str, float]:
        """Return the means over the updates applied since the last call, and the count skipped_updates."""
        self.check_skip_streak()
        self._check_skip_fraction()
        count = self._applied_count
        means = dict(zip(self.names, (self._sums / count).tolist(), strict=True)) if count else {}
        means["skipped_updates"] = float(self._skipped_count)
        for total in (self._sums, self._applied_count, self._skipped_count):
            total.zero_()
        return means
