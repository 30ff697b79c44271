"""Errors that are reported without a traceback, and argument checks that raise them."""

import difflib
import importlib.util
from collections.abc import Iterable


class LitWMError(Exception):
    """An error that the command line reports by its message alone."""


class SimulationDiverged(Exception):
    """The physics became unstable. Only the current episode is discarded."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> LitWMError:
    """Return an error for the unknown `name` that suggests the closest of `valid_names`."""
    by_lower_case = {option.lower(): option for option in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    suggestion = f" Did you mean {by_lower_case[matches[0]]!r}?" if matches else ""
    return LitWMError(f"Unknown {category} {name!r}.{suggestion}")


def check_minimum(minimum: float, section: str, **settings: float | None) -> None:
    """Raise LitWMError if any of `settings` is below `minimum`. None values are skipped."""
    for name, value in settings.items():
        if value is not None and not value >= minimum:
            raise LitWMError(f"{section}.{name} must be at least {minimum}, not {value}.".lstrip("."))


def check_fraction(section: str, **settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 <= value <= 1:
            raise LitWMError(f"{section}.{name} must lie in [0, 1], not {value}.")


def check_extra_installed(extra: str, *modules: str, without_deps: str = "") -> None:
    """Raise LitWMError with the install command for `extra` if any of `modules` is missing."""
    command = f'pip install ".[{extra}]"' + (f" && pip install --no-deps {without_deps}" if without_deps else "")
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise LitWMError(f"{module} is not installed. In a clone of lit_wm, run: {command}")
