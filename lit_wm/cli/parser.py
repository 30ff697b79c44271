"""Lightning's argument parser, with short error messages and with `1e6` parsed as an integer."""

import json
from itertools import pairwise
from typing import Any, NoReturn, get_args

from lightning.pytorch.cli import LightningArgumentParser

from lit_wm.common.errors import LitWMError, make_unknown_name_error
from lit_wm.settings.files import expand_scientific_notation, flatten_settings

MAX_ERROR_LINES = 6


class Parser(LightningArgumentParser):
    """Parses the output of `sources.to_argv`, in which each config is a JSON string."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise LitWMError("\n".join(message.splitlines()[:MAX_ERROR_LINES])) from ex

    def parse_command_line(self, argv: list[str]) -> Any:
        type_hints = {flag: getattr(a, "_typehint", None) for a in self._actions for flag in a.option_strings}
        known_keys = {flag.strip("-+") for flag in type_hints}
        sections = {key.rpartition(".")[0] for key in known_keys if not key.endswith(".help")}
        keys = [argument[2:] for argument in argv if argument.startswith("--")]
        normalised_argv = argv[:1]
        for flag, argument in pairwise(argv):
            if flag == "--config":
                settings = _drop_empty_sections(json.loads(argument), sections)
                keys += flatten_settings(settings)
                argument = json.dumps(settings, ensure_ascii=False)
            is_string = str in (type_hints.get(flag), *get_args(type_hints.get(flag)))
            normalised_argv.append(argument if is_string else expand_scientific_notation(argument))
        _check_keys_known(keys, known_keys, sections)
        config = self.parse_args(normalised_argv)
        for flag, argument in dict(pairwise(argv)).items():
            parses_as_null = argument.startswith(("#", "~"))  # In YAML, a name such as #1 is a comment.
            if parses_as_null and str in get_args(type_hints.get(flag)) and config.get(flag[2:]) is None:
                config[flag[2:]] = argument
        for flag, hint in type_hints.items():
            if hint is not None and type(None) not in get_args(hint) and config.get(flag.strip("-+"), "") is None:
                raise LitWMError(f"{flag.strip('-+')} needs a value, not null.")
        return config


def _drop_empty_sections(settings: dict[str, Any], sections: set[str], prefix: str = "") -> dict[str, Any]:
    """Return `settings` without the `sections` that are null, which would reset them to their defaults."""
    return {
        key: _drop_empty_sections(value, sections, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None or f"{prefix}{key}" not in sections
    }


def _check_keys_known(keys: list[str], known_keys: set[str], sections: set[str]) -> None:
    """Raise for an unknown name in `keys`. jsonargparse would print its usage, or accept it as an abbreviation."""
    for key in (key.rstrip("+") for key in keys):
        if key == "ckpt_path":
            raise LitWMError("There is no --ckpt_path. Pass the run's --run_dir to continue it.")
        # jsonargparse validates the keys nested in a setting, such as a logger's arguments.
        if key not in known_keys and not any(key.startswith(f"{setting}.") for setting in known_keys - sections):
            raise make_unknown_name_error("setting", key, known_keys)
