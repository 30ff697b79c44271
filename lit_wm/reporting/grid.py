"""The grid of a sweep: every combination of the values of some settings."""

import re
from itertools import product
from math import prod

from lit_wm.common.errors import LitWMError, make_unknown_name_error
from lit_wm.common.seeding import derive_seed
from lit_wm.reporting.published import PublishedResult, get_method_settings
from lit_wm.settings.constructors import find_module
from lit_wm.settings.files import Settings, flatten_settings

Grid = dict[str, list[str]]
MAX_POINT_COUNT, MAX_NAME_LENGTH = 10_000, 100


def parse_grid(arguments: list[list[str]]) -> Grid:
    """Return the values of each setting, from the `arguments` of each `--grid`."""
    grid: Grid = {}
    for key, *values in arguments:
        if not values or not re.fullmatch(r"[\w.]+", key):
            raise LitWMError(f"--grid needs a setting and its values, as in --grid model.kl_weight 0.1 1, not {key!r}.")
        if key in grid:
            raise LitWMError(f"--grid names {key} twice.")
        grid[key] = list(dict.fromkeys(values))
    if (point_count := prod(map(len, grid.values()))) > MAX_POINT_COUNT:
        raise LitWMError(f"--grid has {point_count:,} combinations, and the limit is {MAX_POINT_COUNT:,}.")
    return dict(sorted(grid.items()))


def expand_grid(cells: list[PublishedResult], grid: Grid) -> list[PublishedResult]:
    """Return each of `cells` once for each combination of the settings in `grid` that its method can vary."""
    methods = list(dict.fromkeys(cell.setup.method for cell in cells))
    keys = {method: [key for key in grid if _can_vary_setting(method, key)] for method in methods}
    for key in sorted(grid.keys() - set().union(*keys.values())):
        if any(key in get_method_settings(method) for method in methods) or not key.startswith("model."):
            raise LitWMError(f"--grid {key} applies to no method: each of {', '.join(methods)} fixes it or lacks it.")
        valid_keys = [name for method in methods for name in _list_model_settings(method)]
        raise make_unknown_name_error("setting in --grid", key, valid_keys)
    return [
        cell._replace(grid_point=point)
        for cell in cells
        for point in product(*([(key, value) for value in grid[key]] for key in keys[cell.setup.method]))
    ]


def _can_vary_setting(method: str, key: str) -> bool:
    settings = get_method_settings(method)
    if key in settings:
        return False
    if key.startswith("model."):
        return any(f"{key}.".startswith(f"{name}.") for name in _list_model_settings(method))
    return not key.startswith("relabelling.") or find_module(settings["module"]).labeller is not None


def _list_model_settings(method: str) -> list[str]:
    module = find_module(get_method_settings(method)["module"])
    defaults = module.__new__(module).settings  # `__new__` records the defaults, and builds no network.
    return [*flatten_settings(defaults, "model."), *["model.pretrained"] * bool(module.base_argument)]


def name_grid_point(point: Settings) -> str:
    """Return a portable directory name for `point`, which has a hash if a value had to be changed or truncated."""
    text = ",".join(f"{key}={value}" for key, value in point.items())
    name = re.sub(r"[^a-z0-9_.,=+-]|\.$", "_", text.lower())[:MAX_NAME_LENGTH]
    return name if name == text else f"{name}-{derive_seed(text) % 16**6:06x}"
