"""Groups results that differ only in their seed into experiments."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from lit_wm.reporting.published import Setup, get_setup, list_implied_settings
from lit_wm.reporting.results import Result, strip_directories
from lit_wm.settings.files import Settings

Axis = Literal["steps", "minutes"]
IGNORED_SETTINGS = (
    *("*seed_everything", "*env_steps", "*trainer.*", "*evaluation.*", "*checkpoints.*", "*model.fast.*"),
    *(
        "*model.pretrained",
        "*data.workers",
        "*data.simulator_timeout",
        "*data.replay_storage",
        "*data.skip_damaged_episodes",
    ),
)


@dataclass
class Experiment:
    settings: Settings
    metric: str
    results: list[Result] = field(default_factory=list)
    duplicates: list[Result] = field(default_factory=list)
    """Runs that repeat a seed in `results`. Including them would make the confidence intervals too narrow."""
    variant: str = ""
    """The settings that distinguish it from other experiments with the same `setup`."""
    note: str = ""
    """The settings that distinguish it from other methods in its environment, beyond what their names imply."""
    display_names: dict[str, str] = field(default_factory=dict)
    """The user's replacements for the names of methods, variants and environments."""

    @property
    def setup(self) -> Setup:
        return get_setup(self.settings)

    @property
    def name(self) -> str:
        suffix = f" ({self.variant})" if self.variant else ""
        method = self.display_names.get(self.setup.method, self.setup.method)
        return self.display_names.get(self.setup.method + suffix, method + suffix)

    @property
    def environment(self) -> str:
        return self.display_names.get(self.setup.environment, self.setup.environment)

    def get_curves(self, axis: Axis) -> list[tuple[np.ndarray, np.ndarray]]:
        curves = []
        for result in self.results:
            x, y = np.array(result.curves[self.metric]).T
            if axis == "minutes":
                steps, seconds = np.array(result.curves.get("train/seconds") or [(0, np.nan)]).T
                x = np.interp(x, steps, seconds, left=np.nan) / 60
            curves.append((x, y))
        return curves

    def get_common_span(self, axis: Axis) -> tuple[float, float]:
        """Return the range of `axis` in which every seed has been evaluated."""
        endpoints = np.array([x[[0, -1]] for x, _ in self.get_curves(axis)])
        return endpoints[:, 0].max(), endpoints[:, 1].min()

    def interpolate_scores(self, axis: Axis, position: float | np.ndarray) -> np.ndarray:
        """Return the scores [seeds, ...] at `position` on `axis`. They are NaN outside a seed's evaluated range."""
        return np.array([np.interp(position, x, y, left=np.nan, right=np.nan) for x, y in self.get_curves(axis)])


def group_results(results: list[Result], metric: str) -> list[Experiment]:
    experiments: list[Experiment] = []
    for result in sorted(results, key=lambda result: -result.curves[metric][-1][0]):
        settings = {key: strip_directories(value) for key, value in result.config.items() if not _is_ignored(key)}
        match = next((experiment for experiment in experiments if experiment.settings == settings), None)
        if match is None:
            experiments.append(match := Experiment(settings, metric))
        seeds = [other.config["seed_everything"] for other in match.results]
        (match.duplicates if result.config["seed_everything"] in seeds else match.results).append(result)
    for setup in {experiment.setup for experiment in experiments}:
        _name_variants([experiment for experiment in experiments if experiment.setup == setup])
    for environment in {experiment.setup.environment for experiment in experiments}:
        _note_differences([experiment for experiment in experiments if experiment.setup.environment == environment])
    return sorted(experiments, key=lambda experiment: (experiment.setup.environment, experiment.name))


def _is_ignored(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in IGNORED_SETTINGS)


def _name_variants(variants: list[Experiment]) -> None:
    """Name each of `variants` by every setting that most of the others do not share, or that changed mid-run."""
    all_keys = sorted({key for experiment in variants for key in experiment.settings})
    for experiment in variants:
        keys = [key for key in all_keys if _is_minority(experiment, key, variants)]
        keys += [key for key in experiment.results[0].changed if key in experiment.settings and key not in keys]
        experiment.variant = ", ".join(_format_setting(experiment, key) for key in keys)


def _note_differences(experiments: list[Experiment]) -> None:
    """Note on each of `experiments` the minority settings that neither its name nor its method accounts for."""
    implied_keys = [list_implied_settings(experiment.setup.method) for experiment in experiments]
    for experiment, implied in zip(experiments, implied_keys, strict=True):
        differences = []
        for key in sorted(experiment.settings.keys() - implied):
            unnamed = (other for other, keys in zip(experiments, implied_keys, strict=True) if key not in keys)
            peers = [other for other in unnamed if key in other.settings or key == "initial_weights"]
            if _is_minority(experiment, key, peers):
                differences.append(_format_setting(experiment, key))
        experiment.note = ", ".join(text for text in differences if text not in experiment.variant)


def _is_minority(experiment: Experiment, key: str, peers: list[Experiment]) -> bool:
    return 2 * sum(other.settings.get(key) == experiment.settings.get(key) for other in peers) <= len(peers)


def _format_setting(experiment: Experiment, key: str) -> str:
    return f"{key.removeprefix('model.')} {experiment.settings.get(key)}"
