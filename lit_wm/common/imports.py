"""Import of user-defined classes by class path."""

import pkgutil
from typing import Any

from lit_wm.common.errors import LitWMError


def import_subclass(path: str, base: type) -> Any:
    try:
        imported = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        raise LitWMError(f"Cannot import {path}: {error}") from error
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise LitWMError(f"{path} must be a subclass of {base.__module__}.{base.__name__}.")
    return imported
