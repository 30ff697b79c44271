"""Writes a run as a packed model."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import compute_content_id, open_atomic_file
from lit_wm.runs import packed
from lit_wm.runs.loading import load_module, load_pretrained
from lit_wm.runs.run_directory import save_settings
from lit_wm.settings.files import Settings, flatten_settings, read_config

TEST_EPISODE_COUNT = 10
"""The `evaluation.episodes` of a packed model, which keeps its `test` short."""


def pack_run(run_dir: Path, output_directory: Path, checkpoint_name: str = "last") -> None:
    """Write the checkpoint `checkpoint_name` of `run_dir` as a packed model, which has no score yet."""
    module = load_module(run_dir, checkpoint_name)
    state, checkpoint = compress_weights(module), dict[str, Any]()
    module.on_save_checkpoint(checkpoint)
    base = _describe_base(module) if module.source else None
    if base:
        state = {key: tensor for key, tensor in state.items() if not key.startswith(base["prefix"])}
    settings = _make_portable_settings(read_config(run_dir / "config.yaml"), base)
    _check_no_paths(settings | {"checkpoint": checkpoint})
    save_settings(output_directory, settings)
    with open_atomic_file(output_directory / packed.WEIGHTS_NAME) as file:
        file.write(save(state))
    write_metadata(output_directory, {"score": None, "base": base, "checkpoint": checkpoint})


def write_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    entries = {"format_version": packed.FORMAT_VERSION} | metadata
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    with open_atomic_file(directory / packed.METADATA_NAME) as file:
        file.write(f"{{\n{lines}\n}}\n".encode())


def compress_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the state of `module` with float16 weight matrices. Buffers, which may overflow, are kept."""
    names = {name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.ndim > 1}
    return {
        name: (tensor.half() if name in names else tensor).clone(memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }


def _describe_base(module: Any) -> dict[str, str]:
    """Return the reference to the shipped model whose weights `module.source` has."""
    base = module.source.module
    prefix = next(f"{name}." for name, submodule in module.named_modules() if submodule is base)
    state = compress_weights(base)
    for name in packed.list_shipped_names():
        directory = packed.get_shipped_directory(name)
        if packed.read_metadata(directory)["base"]:  # It may be the outdated model that is being replaced.
            continue
        shipped = compress_weights(load_pretrained(name))
        if shipped.keys() == state.keys() and all(torch.equal(shipped[key], state[key]) for key in state):
            return {"name": name, "prefix": prefix, "content_id": compute_content_id([directory / packed.WEIGHTS_NAME])}
    raise LitWMError("No shipped model has the weights of this run's model.pretrained. Pack that run first.")


def _make_portable_settings(settings: Settings, base: dict[str, str] | None) -> Settings:
    """Return `settings` without those that describe a machine, or inputs that only training needs."""
    data = settings["data"]
    if data.get("episodes"):
        raise LitWMError("A run on recordings (data.episodes) cannot be packed, because it has no return to measure.")
    data |= {"workers": None, "prefill_episodes": None}
    if "video_hard" in data["distractors"]:  # Without data.videos, it downloads the benchmark's clips.
        data["videos"] = None
    if base:
        settings["model"]["pretrained"] = base["name"]
    settings.setdefault("evaluation", {})["episodes"] = TEST_EPISODE_COUNT
    return {key: value for key, value in settings.items() if key != "trainer"} | {"init_from": None}


def _check_no_paths(settings: Settings) -> None:
    for key, value in flatten_settings(settings).items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and PureWindowsPath(item).root:  # This class also parses POSIX paths.
                raise LitWMError(f"The run cannot be packed, because {key} is the local path {item}.")
