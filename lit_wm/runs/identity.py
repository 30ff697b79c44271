"""The parts of a run's identity that its settings do not show: its initial weights, and the user's source code."""

import ast
import hashlib
import importlib.util
import inspect
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from lit_wm.settings.files import Settings

LIBRARIES = {*sys.stdlib_module_names, "lit_wm", "torch", "torchmetrics", "lightning", "gymnasium"} - {"__main__"}


def hash_weights(module: nn.Module) -> str:
    tensors = (tensor.detach().cpu().flatten().view(torch.uint8).numpy() for tensor in module.state_dict().values())
    return _hash_bytes(b"".join(tensor.tobytes() for tensor in tensors))


def hash_user_sources(module: nn.Module, settings: Settings) -> dict[str, str]:
    """Return a hash for each Python module of the user's that defines part of `module` or is named in `settings`."""
    classes = {cls for submodule in module.modules() for cls in type(submodule).__mro__}
    data = settings["data"]
    paths = [data.get("task", ""), *data.get("distractors", []), settings["model"].get("policy")]
    names = {cls.__module__ for cls in classes} | {_get_module_name(path) for path in paths if isinstance(path, str)}
    hashes = {}
    for name in sorted(name for name in names - {""} if name.split(".")[0] not in LIBRARIES):
        with suppress(ImportError, OSError, SyntaxError, TypeError, ValueError):  # The source may be unavailable.
            hashes[name] = _hash_bytes(_read_source(name, classes).encode())
    return hashes


def _get_module_name(path: str) -> str:
    """Return the module in `module.Class`, `module:Class` or `gym:module:ID`, or "" if `path` has none."""
    is_gym_id = path.startswith("gym:")
    return path.removeprefix("gym:").rpartition(":" if is_gym_id or ":" in path else ".")[0]


def _read_source(module_name: str, classes: set[type]) -> str:
    """Return the code of `module_name` without comments. Of a script or notebook, only the methods of `classes`."""
    if module_name == "__main__":  # The rest of a script changes with each seed.
        members = [member for cls in classes if cls.__module__ == "__main__" for member in vars(cls).values()]
        return "".join(sorted(inspect.getsource(member) for member in members if inspect.isfunction(member)))
    spec = importlib.util.find_spec(module_name)
    return ast.unparse(ast.parse(Path((spec and spec.origin) or "").read_bytes()))


def _hash_bytes(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:8]
