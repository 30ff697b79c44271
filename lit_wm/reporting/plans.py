"""Plans the commands of a sweep, from the cells of a published table or from configs and methods."""

import json
import re
from itertools import permutations
from pathlib import Path

from lit_wm.common.errors import LitWMError, make_unknown_name_error
from lit_wm.envs.config import DISTRACTORS_BY_SETTING, VIDEO_DISTRACTORS
from lit_wm.modules import SCMA
from lit_wm.reporting.grid import name_grid_point
from lit_wm.reporting.published import (
    EXTENDED_SUFFIX,
    METHODS,
    PRETRAINED_PREFIX,
    PublishedResult,
    get_method_settings,
    get_setup,
    read_published_tables,
)
from lit_wm.runs.pretrained import SHARED_ENV_SETTINGS
from lit_wm.settings.constructors import find_module, get_class_path
from lit_wm.settings.files import CONFIG_DIRECTORY, Settings, flatten_settings, read_config_stack
from lit_wm.trainer.config import resolve_config

ENV_KEYS = tuple(f"data.{name}" for name in (*SHARED_ENV_SETTINGS, "fast_render"))
CLEAN_AGENT = {"module": "Dreamer", "data.distractors": []} | {f"data.{name}": None for name in DISTRACTORS_BY_SETTING}
IAG_PRETRAINING_FLAGS = ["--env_steps", "100000", "--data.batch_size", "64", "--data.sequence_length", "6"]
Job = list[list[str]]
"""lit_wm commands to run in order. The last argument of each is its run directory."""


def add_extended_methods(cells: list[PublishedResult]) -> list[PublishedResult]:
    """Return each of `cells` followed by its extended ("+") version, keeping only the methods in `METHODS`."""
    methods = [(cell, m) for cell in cells for m in (cell.setup.method, get_extended_method(cell.setup.method))]
    return [cell._replace(setup=cell.setup._replace(method=method)) for cell, method in methods if method in METHODS]


def get_extended_method(method: str) -> str:
    return re.sub(r"^\w+\+?", lambda name: name[0].rstrip(EXTENDED_SUFFIX) + EXTENDED_SUFFIX, method)


def resolve_methods(names: list[str]) -> list[str]:
    """Return the name that a report gives each of `names`, which are keys of `METHODS` or class paths."""
    methods: dict[str, str] = {}
    for name in names:
        method = get_class_path(find_module(name)) if "." in name else name
        if name not in METHODS and method + EXTENDED_SUFFIX in METHODS:  # A built-in module, with its defaults.
            method += EXTENDED_SUFFIX
        if "." not in name and method not in METHODS:
            error = make_unknown_name_error("method", name, METHODS)
            error.add_note("Give a class of your own by its path, as in my_file.MyMethod.")
            raise error
        if (other := methods.setdefault(_to_slug(method), method)) != method:
            raise LitWMError(f"--methods {other} and {method} would share a run directory. Rename one class.")
    return list(methods.values())


def select_methods(cells: list[PublishedResult], methods: list[str]) -> list[PublishedResult]:
    """Return the `cells` of `methods`. A method that has none gets a cell in each environment of `cells`."""
    runnable = add_extended_methods(cells)
    selected = [cell for cell in runnable if cell.setup.method in methods]
    for method in methods:
        if all(cell.setup.method != method for cell in runnable):
            added = [cell._replace(setup=cell.setup._replace(method=method), score="") for cell in cells]
            selected += {cell.setup: cell for cell in added}.values()
    return selected


def make_cells(configs: list[str], methods: list[str] | None, module: object = None) -> list[PublishedResult]:
    """Return a cell for each pair of `configs` and `methods`. Without `methods`, use `module` or the config's."""
    cells = []
    for config in configs:
        setup = get_setup(
            {"data.task": "cheetah_run"} | _resolve_flat_config(config, {"module": module} if module else {})
        )
        for method in methods or [setup.method]:
            cells.append(PublishedResult(setup._replace(method=method), config, None, "", Path(config).stem))
    return cells


def plan_jobs(
    cells: list[PublishedResult], seeds: list[int], output_directory: Path, videos: str | None, flags: list[str]
) -> list[Job]:
    """Return independent jobs for `cells`, ordered by seed. A run is in the same job as the runs that depend on it."""
    jobs: dict[object, dict[object, list[str]]] = {}
    transfer_tasks = {cell.setup.task for cell in cells if cell.is_transfer}
    for seed in seeds:
        transfers: dict[object, list[tuple[str, Path, Path]]] = {}
        for cell in cells:
            method, task = cell.setup.method, cell.setup.task
            commands = _plan_runs(cell, seed, output_directory, videos, flags)
            run_dirs = list(commands)
            job = jobs.setdefault(seed if task in transfer_tasks and _adapts_agent(method) else run_dirs[0], {})
            job.update(commands.items())
            if cell.is_transfer and _adapts_agent(method):
                transfers.setdefault((method, cell.grid_point), []).append((task, run_dirs[0], run_dirs[-1]))
        pairs = (pair for group in transfers.values() for pair in permutations(group, 2))
        for (_, _, adapted_dir), (target_task, agent_dir, _) in pairs:
            target_flags = ["--data.task", target_task, "--model.pretrained", agent_dir.as_posix()]
            jobs[seed][adapted_dir, agent_dir] = ["test", *target_flags, "--run_dir", adapted_dir.as_posix()]
    return [list(job.values()) for job in jobs.values()]


def _adapts_agent(method: str) -> bool:
    return issubclass(find_module(get_method_settings(method)["module"]), SCMA)


def _plan_runs(
    cell: PublishedResult, seed: int, output_directory: Path, videos: str | None, flags: list[str]
) -> dict[Path, list[str]]:
    """Return the fit commands of `cell` by run directory, starting with its pretraining run if it needs one."""
    (method, task, distractors, _), commands = cell.setup, dict[Path, list[str]]()
    grid_point: Settings = dict(cell.grid_point)
    env_point = {key: value for key, value in grid_point.items() if key.startswith(ENV_KEYS)}

    def add_run(directory: Path, default_flags: list[str], overrides: Settings) -> None:
        override_flags = _to_flags(overrides | {"seed_everything": seed})  # They take precedence over `flags`.
        commands[directory] = ["fit", *default_flags, *flags, *override_flags, "--run_dir", directory.as_posix()]

    method_dir = output_directory / (cell.name or "-".join([task, *distractors])) / _to_slug(method)
    run_dir = method_dir / name_grid_point(grid_point) / f"seed{seed}"
    config, method_settings = _resolve_flat_config(cell.config), get_method_settings(method)
    config_flags = ["--config", cell.config, *_list_presets(cell)]
    if _adapts_agent(method) and not (config | grid_point).get("model.pretrained"):
        agent_dir, agent_flags = _plan_clean_agent(cell, config)
        agent = {
            k.removeprefix(PRETRAINED_PREFIX): v for k, v in method_settings.items() if k.startswith(PRETRAINED_PREFIX)
        }
        agent_dir = _get_portable_path(output_directory, agent_dir) / name_grid_point(env_point)
        add_run(agent_dir / f"seed{seed}", agent_flags, env_point | agent | CLEAN_AGENT)
    elif iag_distractors := method_settings.get(f"{PRETRAINED_PREFIX}data.distractors"):
        iag_flags = [*config_flags, *IAG_PRETRAINING_FLAGS, *_make_video_flags(iag_distractors, videos, [])]
        iag = env_point | {key: value for key, value in grid_point.items() if key.startswith("model.iag.")}
        iag |= {"module": "IAG", "data.distractors": iag_distractors}
        add_run(run_dir.with_name(f"iag_seed{seed}"), iag_flags, iag)
    run_flags = config_flags + _to_flags({"env_steps": steps} if (steps := _find_step_budget(cell)) else {})
    run_flags += _make_video_flags(distractors, videos, flags + _to_flags(grid_point))
    run_flags += ["--model.pretrained", next(iter(commands)).as_posix()] if commands else []
    overrides = {k: v for k, v in method_settings.items() if not k.startswith(PRETRAINED_PREFIX)}
    add_run(run_dir, run_flags, grid_point | overrides)
    return commands


def _find_step_budget(cell: PublishedResult) -> int | None:
    """Return the `env_steps` of `cell`, or None for its config's. The paper's SCMA has a budget for each table."""
    if cell.table and _adapts_agent(cell.setup.method) and "paper" in _list_presets(cell):
        return read_published_tables()[cell.table].get("protocol", {}).get("steps")
    return cell.env_steps


def _plan_clean_agent(cell: PublishedResult, config: Settings) -> tuple[Path, list[str]]:
    """Return the relative directory and the flags of the agent that `cell` adapts, given its flattened `config`.

    Cells share an agent if they have the same presets and do not change their task's shipped environment settings.
    """
    task, presets = cell.setup.task, _list_presets(cell)
    presets += ["--config", "paper_scma"] if "paper" in presets else []
    has_shipped = (shipped_path := CONFIG_DIRECTORY / f"dreamer_{task}.yaml").exists()
    shipped = _resolve_flat_config(str(shipped_path)) if has_shipped else {}
    changes = {k: v for k, v in config.items() if k.startswith(ENV_KEYS) and k != "data.task" and v != shipped.get(k)}
    directory = Path(cell.name if cell.name and changes else task, "_".join(["pretrained_dreamer", *presets[-1:]]))
    flags = _to_flags(changes | {"data.task": task})
    return directory, [*["--config", shipped_path.stem] * has_shipped, *flags, *presets]


def _resolve_flat_config(name: str, *overrides: Settings) -> Settings:
    """Return the flattened settings of config `name` with `overrides`. `data.env_kwargs` stays one value."""
    merged = resolve_config(*read_config_stack(name), *overrides).merge_files()
    env_kwargs = merged["data"].pop("env_kwargs", None)
    return flatten_settings(merged) | ({"data.env_kwargs": env_kwargs} if env_kwargs else {})


def _get_portable_path(parent: Path, relative_path: Path) -> Path:
    """Return `parent / relative_path`. Unless it exists, replace the characters that Windows forbids, as in `gym:`."""
    path = parent / relative_path
    return path if path.exists() else parent / re.sub(r'[<>:"|?*]', "_", relative_path.as_posix())


def _to_slug(method: str) -> str:
    return re.sub(r"\W", "_", method.replace(EXTENDED_SUFFIX, " plus").lower())


def _make_video_flags(distractors: tuple[str, ...], videos: str | None, flags: list[str]) -> list[str]:
    """Return the flag for `videos` if a video distractor is active. `flags` may override `distractors`."""
    flag_values = re.findall(r"--data\.distractors[ =](.*?)(?= --|$)", " ".join(flags))
    effective_distractors = set(re.findall(r"\w+", flag_values[-1]) if flag_values else distractors)
    return ["--data.videos", videos] if videos and effective_distractors & set(VIDEO_DISTRACTORS) else []


def _list_presets(cell: PublishedResult) -> list[str]:
    method = cell.setup.method
    is_paper_method = method in METHODS and EXTENDED_SUFFIX not in method
    presets = ["v3"] if method == "DreamerV3" else ["paper"] if is_paper_method else []
    presets += ["paper_scma"] if method == "Dreamer of SCMA" else []
    presets += ["enlarged"] if method == "Dreamer" and cell.setup.distractors else []
    return [argument for preset in presets for argument in ("--config", preset)]


def _to_flags(settings: Settings) -> list[str]:
    texts = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in settings.items()}
    return [argument for key, text in texts.items() for argument in (f"--{key}", text)]
