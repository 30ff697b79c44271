"""The `export` command: writes a denoiser or a policy as a .pt2 or .onnx file that loads without lit_wm."""

import io
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_wm.cli.options import make_parser
from lit_wm.common.errors import LitWMError, check_extra_installed
from lit_wm.common.outputs import check_replaceable, open_output_file
from lit_wm.envs.frames import parse_image_size, to_height_width
from lit_wm.modules import SCMA, Learner
from lit_wm.networks.policy import ImageDenoiser, StatePolicy
from lit_wm.runs import load_module
from lit_wm.wrappers.sources import ENTRY, pack_denoiser, select_denoiser

FORMAT_VERSION = 3
MAX_IMAGE_SIDE = 8192
METADATA_NAME = "lit_wm.json"


def run_command(argv: list[str]) -> int:
    options = make_parser("export").parse_args(argv)
    if options.out.suffix not in (".pt2", ".onnx"):
        raise LitWMError(f"--out must end in .pt2 (for torch.export.load) or .onnx, not {options.out.name}.")
    if options.out.suffix == ".onnx":
        check_extra_installed("onnx", "onnxscript")
    check_replaceable(options.out.expanduser())
    module = load_module(options.run_dir, options.checkpoint)
    part = options.part or ("denoiser" if isinstance(module, SCMA) else "policy")
    metadata = export_module(module, options.out.expanduser(), part, options.denoiser, options.size)
    label = f"{part} ({metadata['denoiser']})" if "denoiser" in metadata else part
    shapes, outputs = metadata["inputs"], metadata["outputs"]
    print(f"Wrote the {label} to {options.out}. Inputs, after a batch axis: {shapes}. Outputs: {outputs}.")
    return 0


def export_module(
    module: Learner, path: Path, part: str, denoiser_name: str | None = None, size: str | None = None
) -> dict[str, Any]:
    """Write `part` of `module` to `path`, and return the file's metadata."""
    network, inputs, outputs = _select_network(module.eval().requires_grad_(False), part, denoiser_name, size)
    shapes = {name: list(tensor.shape[1:]) for name, tensor in inputs.items()}
    metadata = {"format_version": FORMAT_VERSION, "part": part, "inputs": shapes, "outputs": outputs}
    metadata |= asdict(module.env)
    extra_files = {}
    if isinstance(module, SCMA):
        metadata["denoiser"] = denoiser_name or module.denoisers.chosen
        if part != "policy":
            extra_files[ENTRY] = pack_denoiser(select_denoiser(module, denoiser_name))
    # An exported program accepts any memory format only if it was traced in the contiguous format.
    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    batch = torch.export.Dim("batch")
    with torch.no_grad():
        program = torch.export.export(network, tuple(inputs.values()), dynamic_shapes=[{0: batch}] * len(inputs))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # Stack traces contain local paths.
    serialise = _to_onnx if path.suffix == ".onnx" else _to_pt2
    with open_output_file(path) as file:
        file.write(serialise(program, outputs, extra_files | {METADATA_NAME: json.dumps(metadata)}))
    return metadata


def _select_network(
    module: Learner, part: str, denoiser_name: str | None, size: str | None
) -> tuple[nn.Module, dict[str, Tensor], list[str]]:
    """Return the network for `part`, its example inputs and its output names."""
    runner, env = getattr(module, "policy_runner", None), module.env
    if isinstance(module, SCMA):
        runner = module.denoisers.get_policy_runner(denoiser_name)
    elif runner is None or part != "policy" or denoiser_name:
        raise LitWMError(f"A run of {type(module).__name__} has no {'denoiser' if denoiser_name else part}.")
    if size and part == "policy":
        raise LitWMError(f"--size {size} applies only to a denoiser. A policy keeps its training image size.")
    height, width = to_height_width(parse_image_size(size or env.image_size, MAX_IMAGE_SIDE, "--size"))
    inputs = {"image": torch.zeros(2, height, width * env.cameras, 3, dtype=torch.uint8)}
    if part == "denoiser":
        return ImageDenoiser(runner.network.denoiser), inputs, ["denoised"]
    inputs["feature"], inputs["action"] = runner.network.get_initial_state(2, module.device)
    if part == "recurrent_denoiser":
        if not runner.recurrent_denoiser:
            raise LitWMError("--part recurrent_denoiser requires a denoiser with memory. Use --part denoiser.")
        return runner.recurrent_denoiser, inputs, ["denoised", "next_feature"]
    runner.trained_env.check_policy_trained()
    inputs |= {"vector": torch.zeros(2, env.vector_size)} if env.vector_size else {}
    if not env.cameras:
        del inputs["image"]
    return runner.network if env.cameras else StatePolicy(runner.network), inputs, ["next_feature", "next_action"]


def _to_pt2(program: torch.export.ExportedProgram, outputs: list[str], extra_files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=extra_files)
    return buffer.getvalue()


def _to_onnx(program: torch.export.ExportedProgram, outputs: list[str], extra_files: dict[str, str]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        converted = torch.onnx.export(program, output_names=outputs, verbose=False)
    assert converted is not None
    converted.model.metadata_props.update(extra_files)
    return converted.model_proto.SerializeToString()
