"""Reads YAML config files. Unlike in PyYAML, `1e6` is an integer and a duplicate key is an error."""

import re
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from lit_wm.common.errors import LitWMError, make_unknown_name_error
from lit_wm.settings.migrations import find_missing_settings

Settings = dict[str, Any]
CONFIG_VERSION = 3
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 100_000, 32
PACKAGE_DIRECTORY = Path(__file__).parents[1]
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "configs" if (PACKAGE_DIRECTORY / "configs").is_dir() else PACKAGE_DIRECTORY.parent / "configs"
)
SCIENTIFIC_NOTATION = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")


class Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        visited_keys = set()
        for key, _ in node.value:
            if str(key.value) in visited_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            visited_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        """Enforce `MAX_VALUES` and `MAX_DEPTH` on `node`, since YAML aliases can expand exponentially or recurse."""
        level, value_count = [node], 0
        for _ in range(MAX_DEPTH):
            value_count += sum(len(parent.value) for parent in level if isinstance(parent, yaml.CollectionNode))
            if value_count > MAX_VALUES:
                raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values")
            level = [child for parent in level for child in _list_children(parent)]
        if level:
            raise RecursionError
        return super().construct_document(node)

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        number = self.construct_yaml_float(node)
        return int(number) if SCIENTIFIC_NOTATION.match(node.value) and number.is_integer() else number


def _list_children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


Loader.add_implicit_resolver("tag:yaml.org,2002:float", SCIENTIFIC_NOTATION, list("-+.0123456789"))
Loader.add_constructor("tag:yaml.org,2002:float", Loader.construct_number)


def expand_scientific_notation(text: str) -> str:
    """Return `text` with scientific notation expanded (`1e6` to `1000000`). Other text is unchanged."""
    return str(yaml.load(text, Loader)) if SCIENTIFIC_NOTATION.match(text) else text


def parse_scalar(value: Any) -> Any:
    """Return the number or boolean that the text `value` spells, or else `value` unchanged."""
    is_scalar_text = isinstance(value, str) and re.fullmatch(r"[-+]?\.?\d[\d_.]*([eE][-+]?\d+)?|true|false", value)
    return yaml.load(value, Loader) if is_scalar_text else value


def read_yaml(path: Path) -> Settings:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LitWMError(f"{path} is larger than {MAX_BYTES:,} bytes, which is the limit for settings.")
        with path.open("rb") as file:
            settings = yaml.load(file, Loader)
    except RecursionError as error:
        raise LitWMError(f"Cannot read {path}: it is nested more than {MAX_DEPTH} levels deep.") from error
    except (OSError, yaml.YAMLError) as error:
        raise LitWMError(f"Cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise LitWMError(f"{path} must contain a YAML mapping (`key: value` lines).")
    return settings


def read_config(path: Path) -> Settings:
    settings = read_yaml(path)
    version = settings.pop("format_version", CONFIG_VERSION)
    if version not in range(1, CONFIG_VERSION + 1):
        raise LitWMError(f"{path} has format {version}. Upgrade lit_wm to read it.")
    migrate_settings(settings, version)
    return settings


def migrate_settings(settings: Settings, version: int) -> None:
    """Add to the nested `settings` those that format `version` lacked."""
    for key, value in find_missing_settings(flatten_settings(settings), version).items():
        *sections, name = key.split(".")
        reduce(lambda mapping, section: mapping.setdefault(section, {}), sections, settings)[name] = value


def read_config_stack(name: str) -> list[Settings]:
    """Return the settings of the preset that config `name` includes, if any, followed by those of `name`."""
    settings = read_config(path := find_config(name))
    if (preset := settings.pop("include", None)) is None:
        return [settings]
    presets = {file.stem: file for file in sorted((CONFIG_DIRECTORY / "presets").glob("*.yaml"))}
    if not isinstance(preset, str) or preset not in presets:
        raise LitWMError(f"{path}: include must name one preset ({', '.join(presets)}), not {preset!r}.")
    return [read_config(presets[preset]), settings]


def find_config(name: str) -> Path:
    """Return the path of config `name`: a file, or a shipped config's name or path in the repository."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    shipped = {path.stem: path for path in sorted(CONFIG_DIRECTORY.rglob("*.yaml"))}
    for stem, path in shipped.items():
        relative = path.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix()
        if Path(name).as_posix().removesuffix(".yaml").removeprefix("configs/") in (stem, relative):
            return path
    raise make_unknown_name_error("config", name, [*shipped, *map(str, Path(name).parent.glob("*.y*ml"))])


def flatten_settings(settings: Settings, prefix: str = "") -> Settings:
    """Return the nested `settings` as a flat dict with dotted keys, each starting with `prefix`."""
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
