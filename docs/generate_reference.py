"""Writes settings.md and api.md from the package's signatures and docstrings. `make docs` runs it."""

import inspect
import json
import pkgutil
import re
from annotationlib import Format
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, is_protocol

import docstring_parser
import jsonargparse

from lit_wm import AD3, IAG, SCMA, TIA, Dreamer, InverseDynamics, OfflineDataModule, OnlineDataModule, R2Dreamer
from lit_wm.callbacks import Checkpoints, Evaluation, Relabelling
from lit_wm.datamodules import ReplayDataModule
from lit_wm.modules import FastPath, IAGSettings

DOCS_DIRECTORY = Path(__file__).parent
NESTED_SECTIONS = {FastPath: "model.fast", IAGSettings: "model.iag"}
SETTINGS_CLASSES = (
    *(ReplayDataModule, OnlineDataModule, OfflineDataModule),
    *(Dreamer, AD3, TIA, R2Dreamer, SCMA, IAG, InverseDynamics, *NESTED_SECTIONS),
    *(Relabelling, Evaluation, Checkpoints),
)
API_NAMES = {
    "lit_wm": """load_pretrained list_pretrained load_settings make_trainer OnlineDataModule OfflineDataModule
        Dreamer Dreamer.act Dreamer.encode Dreamer.reconstruct Dreamer.predict Dreamer.extra_terms AD3 TIA R2Dreamer
        SCMA SCMA.from_run SCMA.act SCMA.denoise IAG InverseDynamics LitWMError""",
    "lit_wm.callbacks": "Evaluation Relabelling Checkpoints",
    "lit_wm.datamodules": "ReplayDataModule ReplayDataModule.spec",
    "lit_wm.engine.updater": "Group",
    "lit_wm.envs": "make_env EnvConfig EnvSpec EnvSpec.from_metadata Distractor Distractor.begin Distractor.paint",
    "lit_wm.envs.scene": "Layer",
    "lit_wm.modules": """Learner Learner.losses Learner.groups Learner.init_from Learner.load_from_checkpoint
        TwoBranches Losses FastPath IAGSettings""",
    "lit_wm.networks.dynamics": """Dynamics Dynamics.advance_state Dynamics.compute_prior Dynamics.compute_posterior
        DynamicsSizes""",
    "lit_wm.networks.rssm": "RSSM",
    "lit_wm.runs": "load_module",
    "lit_wm.viewing": "Run Run.scores Run.reconstructions Run.before_and_after Run.fixed_codes Run.swapped_codes",
    "lit_wm.wrappers": "Record Denoise VectorDenoise VecDenoise FrameDenoiser",
}
GENERATED_NOTICE = "<!-- `make docs` generates this page. To change it, edit the docstrings. -->"
SETTINGS_INTRODUCTION = """# Settings

Each setting is a flag (`--model.horizon 10`), a key of a config file, and a keyword of its class (`horizon=10`). The
defaults are those of the constructors, which [experiments and presets](configuration.md) override.
[Sections](configuration.md#sections) describes the top-level settings and those of `trainer`.
`model.pretrained` is not a keyword: it names the run that [SCMA](scma.md) adapts, or the
[frozen IAG](methods.md#incremental-training) of AD3 or IAG."""
API_INTRODUCTION = """# API reference

These are the classes and functions that the other pages use, by the module from which you import them.
[From Python](python.md) has examples."""

type Row = tuple[str, ...]


def format_table(header: Row, rows: list[Row]) -> str:
    lines = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in [header, *rows]]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def format_link(cls: type, page: str = "") -> str:
    return f"[`{cls.__name__}`]({page}#{cls.__name__.lower()})"


def strip_module_paths(annotation: str) -> str:
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", annotation)


def get_setting_rows(cls: Any) -> dict[str, Row]:
    """Return the type, default and help of each setting of `cls` by name, from the parser behind `--help_all`."""
    parser = jsonargparse.ArgumentParser()
    parser.add_class_arguments(cls, NESTED_SECTIONS.get(cls) or cls.section, skip=set(getattr(cls, "not_settings", ())))
    return {
        action.dest: (
            f"`{strip_module_paths(inspect.formatannotation(action._typehint))}`",
            f"`{json.dumps(action.default)}`" if not action.required else "required",
            action.help or "",
        )
        for action in parser._actions
        if hasattr(action, "_typehint") and not action.dest.endswith(".help")
    }


def format_settings(cls: type, rows_by_class: dict[type, dict[str, Row]]) -> list[str]:
    """Return the blocks of the section of `cls`. It links to a base or nested class instead of repeating its rows."""
    rows = rows_by_class[cls]
    bases = [base for base in cls.__mro__[1:] if base in rows_by_class][:1]
    added_names = set(rows).difference(*(rows_by_class[base] for base in bases))
    nested = [other for other in NESTED_SECTIONS if other is not cls and added_names & rows_by_class[other].keys()]
    shared = {name: row for other in bases + nested for name, row in rows_by_class[other].items()}
    notes = [docstring_parser.parse(cls.__doc__ or "").description.strip()]
    if shared:
        notes.append(f"It also has the settings of {' and '.join(map(format_link, bases + nested))}.")
    if removed_names := [f"`{name}`" for name in shared if name not in rows]:
        notes.append(f"It does not accept {', '.join(removed_names)}.")
    own_rows = [(f"`{name}`", *row) for name, row in rows.items() if shared.get(name) != row]
    return [f"## {cls.__name__}", *notes, format_table(("setting", "type", "default", "help"), own_rows)]


def format_signature(name: str, target: Any) -> str:
    if isinstance(target, type) and issubclass(target, Enum):
        return "\n".join(f"{name}.{member.name} = {member.value}" for member in target)
    if not callable(target):
        return name
    if isinstance(target, type) and (is_protocol(target) or not {"__init__", "__new__"} & vars(target).keys()):
        return f"class {name}({target.__base__.__name__})"
    function = vars(target).get("__init__", target)  # Record's `__new__` hides the parameters of its `__init__`.
    signature = inspect.signature(function, annotation_format=Format.STRING)
    signature = signature.replace(parameters=[value for key, value in signature.parameters.items() if key != "self"])
    if isinstance(target, type):
        signature = signature.replace(return_annotation=signature.empty)
    text = name + signature.format(max_width=120 - len(name), quote_annotation_strings=False)
    for cls in NESTED_SECTIONS:
        text = text.replace(repr(cls()), f"{cls.__name__}()")
    return text


def format_api_entry(module: str, name: str) -> list[str]:
    """Return the blocks that describe `name` of `module`. Its settings are a link to settings.md."""
    target = pkgutil.resolve_name(f"{module}:{name}")
    is_class = isinstance(target, type)
    docstring = (
        docstring_parser.parse_from_object(target) if is_class else docstring_parser.parse(inspect.getdoc(target))
    )
    description, parameters, link = (docstring.description or "").strip(), docstring.params, ""
    if target in SETTINGS_CLASSES:
        setting_names = {key.split(".")[2 if is_dataclass(target) else 1] for key in get_setting_rows(target)}
        parameters = [parameter for parameter in parameters if parameter.arg_name not in setting_names]
        link = f"Its settings are listed under {format_link(target, 'settings.md')}."
    rows = [(f"`{parameter.arg_name}`", parameter.description or "") for parameter in parameters]
    return [
        f"{'####' if '.' in name else '###'} {name}",
        f"```python\n{format_signature(name, target)}\n```",
        "" if description.startswith(f"{name}(") else description,  # A NamedTuple's default docstring.
        format_table(("parameter or attribute", "description"), rows),
        link,
    ]


def generate_pages() -> dict[str, str]:
    """Return the Markdown of each page by file name."""
    rows_by_class = {cls: get_setting_rows(cls) for cls in SETTINGS_CLASSES}
    settings = [
        SETTINGS_INTRODUCTION,
        *(block for cls in rows_by_class for block in format_settings(cls, rows_by_class)),
    ]
    api = [API_INTRODUCTION]
    for module, names in API_NAMES.items():
        api += [f"## {module}", *(block for name in names.split() for block in format_api_entry(module, name))]
    pages = {"settings.md": settings, "api.md": api}
    return {name: "\n\n".join(filter(None, [GENERATED_NOTICE, *blocks])) + "\n" for name, blocks in pages.items()}


if __name__ == "__main__":
    for file_name, markdown in generate_pages().items():
        (DOCS_DIRECTORY / file_name).write_text(markdown, encoding="utf-8")
