"""Constructor signatures are the settings schema. An instance records its arguments, so that it can be rebuilt."""

import inspect
import pkgutil
from dataclasses import asdict, is_dataclass
from functools import cache, partial
from os import PathLike
from typing import Any, ClassVar, Self, get_args, get_type_hints

import jsonargparse
import numpy as np

from lit_wm.common.errors import LitWMError, make_unknown_name_error
from lit_wm.common.imports import import_subclass
from lit_wm.settings.files import Settings, parse_scalar
from lit_wm.settings.limits import check_limits, check_ranges

MODULES = ("AD3", "Dreamer", "IAG", "InverseDynamics", "R2Dreamer", "SCMA", "TIA")
OBJECT_KEY = "object"
"""A setting passed as a Python object is stored as `{OBJECT_KEY: class path}`."""
FACTORY_SETTINGS = ("dynamics",)
"""Settings that take a class, or a `partial` of one. They are stored as `class_path` and `init_args`."""


class HyperparameterMixin:
    section: ClassVar[str]
    """The config section that holds its settings."""
    not_settings: ClassVar[tuple[str, ...]] = ()
    """The constructor arguments that are not stored in a config."""
    settings: Settings
    """The arguments as serialisable values. Defaults are included, because they change between releases."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        given = dict(zip(names, arguments, strict=False)) | keywords
        settings = dict(_get_defaults(cls))  # type: ignore[arg-type]
        for name, value in _to_plain({name: given[name] for name in given if name not in cls.not_settings}).items():
            default = settings.get(name)
            settings[name] = default | value if isinstance(default, dict) and isinstance(value, dict) else value
        check_limits(cls.section, settings)
        builtin_class = next(base for base in cls.__mro__ if base.__module__.startswith("lit_wm."))
        check_ranges(cls.section, {name: settings.get(name) for name in _get_defaults(builtin_class)})  # type: ignore[arg-type]
        vars(self)["settings"] = settings
        return self


def _make_parser(cls: type[HyperparameterMixin], skip: set[str]) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, "settings", skip={*cls.not_settings, *skip}, instantiate=False, fail_untyped=False)
    return parser


@cache
def _get_defaults(cls: type[HyperparameterMixin]) -> Settings:
    return _to_plain(_make_parser(cls, set()).get_defaults().as_dict().get("settings", {}))


def parse_quoted_values(cls: type[HyperparameterMixin], settings: Settings, prefix: str = "") -> Settings:
    """Return `settings` with quoted numbers and booleans parsed, unless that argument of `cls` accepts text."""
    parsed = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            parsed[name] = parse_quoted_values(cls, value, f"{prefix}{name}.")
        elif parse_scalar(value) is not value:
            hints = {action.dest: getattr(action, "_typehint", str) for action in _make_parser(cls, set())._actions}
            hint = hints.get(f"settings.{prefix}{name}", str)
            parsed[name] = value if str in (hint, *get_args(hint)) else parse_scalar(value)
    return parsed


def _to_plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return _to_plain(asdict(value))
    if isinstance(value, dict):
        return {
            key: _to_plain(_to_class_spec(item) if key in FACTORY_SETTINGS else item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, PathLike):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else {OBJECT_KEY: get_class_path(type(value))}


def _to_class_spec(value: Any) -> Any:
    """Return jsonargparse's form of `value` if it is a class or a keyword `partial` of one, and otherwise `value`."""
    cls, keywords = (value.func, value.keywords) if isinstance(value, partial) and not value.args else (value, {})
    if not isinstance(cls, type):
        return value
    return {"class_path": f"{cls.__module__}.{cls.__qualname__}"} | ({"init_args": keywords} if keywords else {})


def check_objects_given(settings: Settings, given: Settings) -> None:
    """Raise LitWMError if a value of the saved `settings` cannot be rebuilt, and `given` does not replace it."""
    for name, value in settings.items():
        if not isinstance(value, dict) or name in given:
            continue
        remedy = f"Load the module in Python with load_from_checkpoint(PATH, {name}=...)."
        if list(value) == [OBJECT_KEY]:
            message = f"model.{name} was passed as an instance of {value[OBJECT_KEY]} and is not serialised."
            raise LitWMError(f"{message} {remedy}")
        if "class_path" in value:
            try:
                pkgutil.resolve_name(value["class_path"])
            except (AttributeError, ImportError, ValueError) as error:
                raise LitWMError(f"Cannot import model.{name} {value['class_path']}: {error}. {remedy}") from error


def instantiate_class_paths[T: tuple](arguments: T) -> T:
    """Return the named tuple `arguments`, with values in a config's form parsed by the annotations of their fields."""
    parser, hints = jsonargparse.ArgumentParser(exit_on_error=False), get_type_hints(type(arguments))
    specs = {name: value for name, value in zip(hints, arguments, strict=True) if isinstance(value, str | dict)}
    for name in specs:
        parser.add_argument(f"--model.{name}", type=hints[name])
    return arguments._replace(**_parse_section(parser, "model", specs))  # type: ignore[attr-defined]


def _parse_section(parser: jsonargparse.ArgumentParser, section: str, settings: Settings) -> Settings:
    """Return the constructor arguments for the serialised `settings`, which `parser` defines under `section`."""
    try:
        return vars(parser.instantiate_classes(parser.parse_object({section: settings}))[section]) if settings else {}
    except jsonargparse.ArgumentError as error:
        raise LitWMError(str(error)) from error


def build_from_settings(cls: Any, settings: Settings, **objects: Any) -> Any:
    """Return an instance of `cls` built from serialised `settings`. `objects` are not parsed, and take precedence."""
    check_objects_given(settings, objects)
    remaining = {name: value for name, value in settings.items() if name not in objects}
    instance = cls(**_parse_section(_make_parser(cls, set(objects)), "settings", remaining), **objects)
    instance.settings.update(remaining)
    return instance


def get_class_path(cls: type) -> str:
    is_builtin = cls.__module__.startswith("lit_wm.modules")
    return cls.__name__ if is_builtin else f"{cls.__module__}.{cls.__qualname__}"


def find_module(name: str) -> Any:
    """Return the `Learner` subclass for `name`, which is one of `MODULES` or a class path."""
    if "." not in name and name not in MODULES:
        raise make_unknown_name_error("module", name, MODULES)
    path = name if "." in name else f"lit_wm.modules.{name}"
    return import_subclass(path, pkgutil.resolve_name("lit_wm.modules.Learner"))
