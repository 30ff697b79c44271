"""Loads a trained denoiser from a run directory or an exported file, without unpickling or executing either."""

import base64
import io
import json
import zipfile
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lit_wm.common.errors import LitWMError, check_extra_installed
from lit_wm.envs import EnvSpec
from lit_wm.networks.branch import Branch
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.recurrent_denoiser import RecurrentDenoiser

if TYPE_CHECKING:
    from lit_wm.modules import SCMA

ENTRY, FORMAT_VERSION = "lit_wm_denoiser.json", 2
"""The name and the format version of the metadata entry in which an export stores the denoiser for the wrappers."""


class LoadedDenoiser(NamedTuple):
    denoiser: Denoiser | None
    """None if the run scored best without a denoiser."""
    keys: list[str]
    """The observation keys of its cameras."""
    memory: tuple[RecurrentDenoiser, EnvSpec] | None = None
    """The denoiser with its world model, and the environment that it was trained in."""


def load_scma(run_dir: str | PathLike) -> SCMA:
    from lit_wm.modules import SCMA  # Imported lazily, so that an export loads without Lightning.
    from lit_wm.runs import load_module

    module = load_module(run_dir)
    if not isinstance(module, SCMA):
        raise LitWMError(f"{run_dir} is a run of {type(module).__name__}, which has no denoiser. SCMA trains one.")
    return module


def select_denoiser(module: SCMA, name: str | None) -> LoadedDenoiser:
    recurrent = module.denoisers.get_policy_runner(name).recurrent_denoiser
    memory = (recurrent, module.env) if recurrent else None
    return LoadedDenoiser(module.denoisers.get_denoiser(name), module.env.image_keys, memory)


def load_denoiser(source: str | PathLike, name: str | None = None) -> LoadedDenoiser:
    path = Path(source).expanduser()
    if path.suffix not in (".pt2", ".onnx") or path.is_dir():
        return select_denoiser(load_scma(path), name)
    if name is not None:
        raise LitWMError(f"{path} holds one denoiser. For denoiser={name!r}, pass the run directory or export it.")
    if path.suffix == ".onnx":
        check_extra_installed("onnx", "onnx")
    try:
        return _unpack_denoiser(json.loads(_read_packed_entry(path)))
    except LitWMError:
        raise
    except Exception as error:  # Each format's library raises its own exception types.
        raise LitWMError(f"{path} is missing, damaged or not an exported denoiser ({error}).") from error


def pack_denoiser(loaded: LoadedDenoiser) -> str:
    """Return `loaded` as JSON. It omits a world model that has user-defined networks, which only a run can rebuild."""
    fields: dict[str, Any] = {"format_version": FORMAT_VERSION, "keys": loaded.keys, "arguments": None}
    if loaded.denoiser:
        fields |= _pack_network(loaded.denoiser)
    if loaded.memory and (branch := loaded.memory[0].branch).arguments:
        fields |= {"world_model": _pack_network(branch), "env": asdict(loaded.memory[1])}
    return json.dumps(fields)


def _pack_network(network: Denoiser | Branch) -> dict[str, Any]:
    weights = io.BytesIO()
    np.savez(weights, **{name: tensor.numpy() for name, tensor in network.state_dict().items()})
    return {"arguments": network.arguments, "weights": base64.b64encode(weights.getvalue()).decode()}


def _load_weights[N: nn.Module](network: N, fields: dict[str, Any]) -> N:
    weights = np.load(io.BytesIO(base64.b64decode(fields["weights"])))
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return network.eval()


def _unpack_denoiser(fields: dict[str, Any]) -> LoadedDenoiser:
    if fields["format_version"] > FORMAT_VERSION:
        raise LitWMError(f"The export has format_version {fields['format_version']}. Upgrade lit_wm to read it.")
    if fields["arguments"] is None:
        return LoadedDenoiser(None, fields["keys"])
    denoiser, memory = _load_weights(Denoiser(**fields["arguments"]), fields), None
    if world_model := fields.get("world_model"):
        branch = _load_weights(Branch.from_arguments(world_model["arguments"]), world_model)
        memory = RecurrentDenoiser(denoiser, branch), EnvSpec.from_metadata(fields["env"])
    return LoadedDenoiser(denoiser, fields["keys"], memory)


def _read_packed_entry(path: Path) -> str | bytes:
    entries: list[str | bytes]
    if path.suffix == ".onnx":
        import onnx

        properties = onnx.load(path, load_external_data=False).metadata_props
        entries = [entry.value for entry in properties if entry.key == ENTRY]
    else:
        with zipfile.ZipFile(path) as archive:
            entries = [archive.read(name) for name in archive.namelist() if name.endswith(f"/{ENTRY}")]
    if not entries:
        raise LitWMError(f"{path} is a policy or a version 0.1.0 export. Pass an exported denoiser or a run directory.")
    return entries[0]
