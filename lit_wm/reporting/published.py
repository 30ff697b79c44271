"""Method definitions and the papers' tables: the published scores, and the settings that reproduce each cell."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from lit_wm.common.errors import make_unknown_name_error
from lit_wm.envs.config import RECORDINGS
from lit_wm.settings.files import Settings, find_config, flatten_settings, read_config, read_yaml

EXTENDED_SUFFIX = "+"
"""Marks a method whose losses or networks differ from the paper's, as in AD3+."""
SIZE_SETTINGS = ("cnn_depth", "deter_size", "stoch_size", "stoch_classes", "mlp_width", "mlp_depth", "width", "blocks")
BASE_MODULES = {"AD3": ["Dreamer"], "TIA": ["Dreamer"]}
PRETRAINED_PREFIX = "pretrained."
"""Prefixes the settings of the run in `model.pretrained`."""
AD3_VARIANTS: dict[str, Settings] = {
    "without codes": {"model.distractor_input": "none"},
    "with agent actions": {"model.distractor_input": "agent"},
    "with true actions": {"model.distractor_input": "ground_truth"},
    "video first": {f"{PRETRAINED_PREFIX}data.distractors": ["natural_video"]},
    "twin first": {f"{PRETRAINED_PREFIX}data.distractors": ["shifted_agent"]},
}
WORLD_MODEL_LOSSES = ("self_consistency", "kl", "inverse_dynamics", "reward", "embedding")
PUBLISHED_ENV_SETTINGS = {"data.image_size": 64, "data.action_repeat": 2, "data.time_limit": None}
TABLE_GROUPS = {"scma": ["scma_video_hard", "scma_moving_view", "scma_color_hard", "scma_occlusion"]}
"""Names that stand for several tables."""
DEFAULT_OBSERVATION = "image"


def _get_preset_settings(preset: str, module: str, with_base: bool = True, **overrides: object) -> Settings:
    """Return the flattened settings of `module` in `preset`, with `overrides`. Sizes do not define a method."""
    sections = read_config(find_config(preset))["only_for"]
    settings: Settings = {"module": module}
    for name in [*BASE_MODULES.get(module, []) * with_base, module]:
        settings |= flatten_settings(sections.get(name, {}).get("model", {}), "model.")
    settings |= {f"model.{name.replace('__', '.')}": value for name, value in overrides.items()}
    return {key: value for key, value in settings.items() if key.removeprefix("model.") not in SIZE_SETTINGS}


SCMA_AGENT = _get_preset_settings("paper", "Dreamer") | _get_preset_settings("paper_scma", "Dreamer")
PAPER_SCMA = _get_preset_settings("paper", "SCMA") | {PRETRAINED_PREFIX + key: v for key, v in SCMA_AGENT.items()}
METHODS: dict[str, Settings] = {
    **{f"{module}+": {"module": module} for module in ("AD3", "TIA", "Dreamer", "R2Dreamer", "SCMA")},
    "SCMA+ without reward": {"module": "SCMA", "model.reward_weight": 0, "model.choose_by": "actions"},
    "SCMA+ without world model": {"module": "SCMA", **{f"model.{name}_weight": 0 for name in WORLD_MODEL_LOSSES}},
    **{f"AD3+ {name}": {"module": "AD3"} | settings for name, settings in AD3_VARIANTS.items()},
    "AD3 on Dreamer+": _get_preset_settings("paper", "AD3", with_base=False, inverse_dynamics_weight=0),
    **{module: _get_preset_settings("paper", module) for module in ("AD3", "TIA", "Dreamer")},
    "Dreamer of SCMA": SCMA_AGENT,
    "SCMA on Dreamer+": _get_preset_settings("paper", "SCMA"),
    "SCMA": PAPER_SCMA,
    "AD3 with VQ": _get_preset_settings("paper", "AD3", iag__bottleneck="vq"),
    "AD3 without agent action": _get_preset_settings("paper", "AD3", iag__agent_action=False),
    "AD3 without cycle loss": _get_preset_settings("paper", "AD3", iag__cycle_weight=0),
    "AD3 without difference loss": _get_preset_settings("paper", "AD3", iag__difference_weight=0),
    "AD3 without image loss": _get_preset_settings("paper", "AD3", iag__image_weight=0),
    **{f"AD3 {name}": _get_preset_settings("paper", "AD3") | settings for name, settings in AD3_VARIANTS.items()},
    "DreamerV3": _get_preset_settings("v3", "Dreamer"),
    "SCMA without reward": PAPER_SCMA | {"model.reward_weight": 0},
    "SCMA without self-consistency": PAPER_SCMA | {"model.self_consistency_weight": 0},
    "SCMA without noisy loss": PAPER_SCMA | {"model.noisy_weight": 0},
}
"""The defining settings of each method. The last match names a run. Methods not listed here are only quoted."""


def get_method_settings(method: str) -> Settings:
    """Return the settings that define `method`, which is a key of `METHODS`, a module's name or a class path."""
    return METHODS.get(method, {"module": method})


def list_implied_settings(method: str) -> set[str]:
    """Return the keys of the settings whose values the name `method` stands for."""
    return set(get_method_settings(method))


class Setup(NamedTuple):
    method: str
    task: str
    distractors: tuple[str, ...]
    observation: str = ""
    """The value of `data.observation_key`. Empty for the task's default."""

    @property
    def environment(self) -> str:
        return " + ".join([f"{self.task} ({self.observation})" if self.observation else self.task, *self.distractors])


class PublishedResult(NamedTuple):
    setup: Setup
    config: str
    env_steps: int | None
    """None to use the value in `config`."""
    score: str
    """The published mean ± standard deviation. Empty if the paper has only a plot."""
    name: str = ""
    """The name of its directory in a sweep. By default the task and the distractors."""
    is_transfer: bool = False
    """Whether its denoiser is also tested on the other tasks of its table."""
    table: str = ""
    """The name of the table that it belongs to, if any."""
    grid_point: tuple[tuple[str, str], ...] = ()
    """The key and the value of each setting of a sweep's `--grid`."""


def get_setup(flat_settings: Settings) -> Setup:
    matches = [name for name, values in METHODS.items() if all(flat_settings.get(k) == v for k, v in values.items())]
    task = RECORDINGS if flat_settings.get("data.episodes") else flat_settings["data.task"]
    names = () if task == RECORDINGS else flat_settings.get("data.distractors", ())
    distractors = tuple(names.replace(",", " ").split() if isinstance(names, str) else names)
    keys = str(flat_settings.get("data.observation_key") or "").replace(" ", "")
    method = matches[-1] if matches else flat_settings["module"]
    return Setup(method, task, distractors, "" if keys == DEFAULT_OBSERVATION else keys)


@cache
def read_published_tables() -> Settings:
    return read_yaml(Path(__file__).with_name("published.yaml"))


@cache
def load_tables() -> dict[str, list[PublishedResult]]:
    cells: dict[str, list[PublishedResult]] = {}
    for name, table in read_published_tables().items():
        for column, config in enumerate(table["configs"]):
            base_setup = get_setup(flatten_settings(read_config(find_config(config))))
            for method, row in table["rows"].items():
                score, setup = " ± ".join(map(str, row[column] if row else [])), base_setup._replace(method=method)
                cell = PublishedResult(setup, config, table.get("env_steps"), score, "", table.get("transfers", False))
                cells.setdefault(name, []).append(cell._replace(table=name))
    return cells


def find_published_result(setup: Setup, settings: Settings | None = None) -> PublishedResult | None:
    """Return the paper's result for `setup`, or None if there is none or `settings` change its environment."""
    if any((settings or {}).get(key, value) != value for key, value in PUBLISHED_ENV_SETTINGS.items()):
        return None
    paper_setup = setup._replace(method=setup.method.replace(EXTENDED_SUFFIX, ""))
    cells = (cell for table in load_tables().values() for cell in table)
    return next((cell for cell in cells if cell.setup == paper_setup and cell.score), None)


def list_table_names() -> list[str]:
    return sorted([*read_published_tables(), *TABLE_GROUPS])


def expand_table_names(names: list[str]) -> list[str]:
    """Return `names` without duplicates, and with each of `TABLE_GROUPS` replaced by its tables."""
    for name in set(names) - set(list_table_names()):
        raise make_unknown_name_error("table", name, list_table_names())
    return list(dict.fromkeys(table for name in names for table in TABLE_GROUPS.get(name, [name])))


def list_published_results(names: list[str]) -> list[PublishedResult]:
    """Return the cells of the tables in `names`, without duplicates."""
    cells = [cell for name in expand_table_names(names) for cell in load_tables()[name]]
    cells.sort(key=lambda cell: cell.is_transfer)
    return list({cell.setup: cell for cell in cells}.values())
