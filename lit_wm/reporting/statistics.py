"""Summary statistics over seeds, and over tasks."""

from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

RESAMPLE_COUNT, CONFIDENCE = 2000, 0.95
QUANTILES = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2


class Summary(NamedTuple):
    """`std` and the intervals are NaN for a single seed. An interval has shape [2, ...]."""

    mean: np.ndarray
    std: np.ndarray
    mean_interval: np.ndarray
    iqm: np.ndarray
    iqm_interval: np.ndarray


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    return trim_mean(scores, 0.25, axis=0)


def summarise_scores(scores: np.ndarray) -> Summary:
    """Return the statistics of `scores` [seeds, ...], with percentile bootstrap intervals."""
    mean, seed_count = scores.mean(0), len(scores)
    if seed_count == 1:
        undefined = np.full((2, *mean.shape), np.nan)
        return Summary(mean, undefined[0], undefined, mean, undefined)
    resampled = _resample_seeds(scores, np.random.default_rng(0))
    mean_interval = np.quantile(resampled.mean(0), QUANTILES, axis=0)
    iqm_interval = np.quantile(compute_interquartile_mean(resampled), QUANTILES, axis=0)
    return Summary(mean, scores.std(0, ddof=1), mean_interval, compute_interquartile_mean(scores), iqm_interval)


def summarise_tasks(task_scores: list[np.ndarray]) -> Summary:
    """Return the statistics over `task_scores`, each [seeds], with intervals from a bootstrap stratified by task.

    Every task has the same weight, so the IQM, which pools the runs, is NaN unless the seed counts are equal.
    The intervals are NaN if a task has one seed, since its variance is unknown. `std` is always NaN.
    """
    seed_counts, generator = {len(scores) for scores in task_scores}, np.random.default_rng(0)
    resampled = [_resample_seeds(scores, generator) for scores in task_scores]
    mean_interval = np.quantile(np.mean([scores.mean(0) for scores in resampled], axis=0), QUANTILES)
    iqm = compute_interquartile_mean(np.concatenate(task_scores))
    iqm_interval = np.quantile(compute_interquartile_mean(np.concatenate(resampled)), QUANTILES)
    undefined = np.full(2, np.nan)
    if len(seed_counts) > 1:
        iqm, iqm_interval = undefined[0], undefined
    if 1 in seed_counts:
        mean_interval = iqm_interval = undefined
    mean = np.mean([scores.mean() for scores in task_scores], axis=0)
    return Summary(mean, undefined[0], mean_interval, iqm, iqm_interval)


def _resample_seeds(scores: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return bootstrap samples [seeds, RESAMPLE_COUNT, ...] of `scores`, which do not depend on the seeds' order."""
    return np.sort(scores, axis=0)[generator.integers(len(scores), size=(len(scores), RESAMPLE_COUNT))]
