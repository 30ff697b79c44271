"""Operations on an ordered list of settings sources, in which later sources take precedence."""

import json
import logging
from collections.abc import Collection
from functools import partial
from itertools import pairwise
from typing import Any

import yaml

from lit_wm.common.errors import LitWMError
from lit_wm.settings.constructors import find_module
from lit_wm.settings.files import Loader, Settings, flatten_settings, read_config_stack

log = logging.getLogger("lit_wm")
Source = str | Settings
"""One command-line argument, or the settings of one file."""


def to_sources(argv: list[str]) -> list[Source]:
    """Return `argv` with `--flag=value` split in two, and each `--config NAME` replaced by the file's settings."""
    tokens = (token for arg in argv for token in (arg.split("=", 1) if arg.startswith("--") else [arg]))
    groups = (read_config_stack(next(tokens, "")) if token in ("--config", "-c") else [token] for token in tokens)
    return [source for group in groups for source in group]


def to_argv(sources: list[Source]) -> list[str]:
    """Return `sources` as arguments, with each file's settings as `--config JSON`."""
    to_json = partial(json.dumps, default=str, ensure_ascii=False)
    groups = ([source] if isinstance(source, str) else ["--config", to_json(source)] for source in sources)
    return [argument for group in groups for argument in group]


def list_layers(settings: Settings, module_class: type) -> list[Settings]:
    """Return the top level of `settings`, and then its `only_for` sections for `module_class`, base classes first."""
    sections = settings.get("only_for") or {}
    if not (isinstance(sections, dict) and all(isinstance(section, dict) for section in sections.values())):
        raise LitWMError(f"only_for must map module names to settings, not {sections!r}.")
    names = [name for name in sections if issubclass(module_class, find_module(name))]
    names.sort(key=lambda name: len(find_module(name).__mro__))
    return [drop_keys(settings, ["only_for"]), *(sections[name] for name in names)]


def find_last_setting(sources: list[Source], name: str) -> object:
    """Return the value that `sources` give the dotted `name`, or None. A flag's value is text."""
    value = None
    for previous, source in zip([None, *sources], sources, strict=False):
        if isinstance(source, dict):
            value = flatten_settings(source).get(name, value)
        elif previous == f"--{name}":
            value = None if source == "null" else source
    return value


def resolve_env_kwargs(sources: list[Source]) -> Settings | None:
    """Return the `data.env_kwargs` of `sources`. jsonargparse would turn a quoted number in it into a number."""
    arguments: Any = None
    for previous, source in pairwise([None, *sources]):
        if isinstance(source, dict):
            arguments = (source.get("data") or {}).get("env_kwargs", arguments)
        elif isinstance(previous, str) and f"{previous}.".startswith("--data.env_kwargs."):
            value = _parse_value(str(source))
            for name in reversed(names := previous.split(".")[2:]):
                value = {name: value}
            arguments = merge_settings(arguments or {}, value) if names else value
    return arguments


def _parse_value(text: str) -> Any:
    try:
        return yaml.load(text, Loader) if text.strip() and not text.startswith("#") else text
    except yaml.YAMLError:
        return text


def merge_settings(earlier: Settings, later: Settings) -> Settings:
    """Return `earlier` overridden by `later`, key by key. `env_kwargs` is replaced whole."""
    nested = [k for k in later if k != "env_kwargs" and isinstance(earlier.get(k), dict) and isinstance(later[k], dict)]
    return earlier | later | {key: merge_settings(earlier[key], later[key]) for key in nested}


def drop_keys(settings: Settings, keys: Collection[str], prefix: str = "") -> Settings:
    return {
        key: drop_keys(value, keys, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in settings.items()
        if f"{prefix}{key}" not in keys
    }


def drop_inapplicable_settings(
    sources: list[Source], keys: Collection[str], reason: str, drop_flags: bool = False
) -> list[Source]:
    """Return `sources` without `keys`, and log the dropped keys with `reason`.

    A key in a file is dropped, since other runs may share the file. A flag raises LitWMError unless `drop_flags`.
    """

    def is_inapplicable(key: str) -> bool:
        return any(key == prefix or key.startswith(f"{prefix}.") for prefix in keys)

    kept_sources, dropped_keys, remaining = list[Source](), list[str](), iter(sources)
    for source in remaining:
        if isinstance(source, dict):
            dropped_keys += [k for k, v in flatten_settings(source).items() if is_inapplicable(k) and v is not None]
            kept_sources.append(drop_keys(source, keys))
        elif not (source.startswith("--") and is_inapplicable(source.strip("-+"))):
            kept_sources.append(source)
        elif next(remaining, None) != "null":
            if not drop_flags:
                raise LitWMError(f"{source} cannot apply: {reason}.")
            dropped_keys.append(source.strip("-+"))
    if dropped_keys:
        log.info("Ignored, because %s: %s.", reason, ", ".join(dict.fromkeys(dropped_keys)))
    return kept_sources
