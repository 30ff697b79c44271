"""The `doctor` command: checks the software, the GPUs and the renderer, and reports what to install."""

import os
import platform
import time
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import torch

from lit_wm.cli.options import make_parser
from lit_wm.common.errors import LitWMError
from lit_wm.datamodules.placement import get_available_memory
from lit_wm.engine import gpu
from lit_wm.engine.batches import make_random_batch
from lit_wm.engine.fast_path import EAGER, compute_relative_errors
from lit_wm.envs import EnvConfig, EnvSpec
from lit_wm.envs.pool import SimulatorPool
from lit_wm.modules import Dreamer
from lit_wm.trainer.hardware import get_default_precision

SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast")
TIMED_FRAME_COUNT = 200
FP32_TOLERANCE = 0.05
"""The relative gradient error allowed on a GPU. cuDNN rounds to TF32, which flips the sign of a few ReLU inputs."""


def run_command(argv: list[str]) -> int:
    make_parser("doctor").parse_args(argv)
    names = filter(find_spec, ("torch", "lightning", "dm_control", "mujoco"))  # _time_renderer reports a missing one.
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    print(f"Software:  Python {platform.python_version()}, {packages}")
    print(f"Host:      {os.process_cpu_count()} cores, {get_available_memory() / 1e9:.1f} GB of memory available")
    gpus, problems = [], []
    try:
        for index in range(torch.cuda.device_count() if gpu.is_gpu_available() else 0):
            gpu.check_gpu_usable(torch.device("cuda", index))
            gpus.append(torch.cuda.get_device_properties(index))
    except LitWMError as error:
        problems.append(str(error))
    devices = ", ".join(f"{device.name} ({device.total_memory / 1e9:.0f} GB)" for device in gpus)
    print(f"Device:    {devices or 'CPU only. Add --config cpu to fit.'}")
    print(f"Precision: {get_default_precision(bool(gpus))}", flush=True)
    if gpus:
        errors = _compute_gradient_errors()
        print(f"Gradient:  within {max(errors.values()):.2%} of the CPU's, for Dreamer at 64x64", flush=True)
        problems += [f"GPU gradient error in {name}: {e:.1%}." for name, e in errors.items() if not e < FP32_TOLERANCE]
    renderer, frame_rate = _time_renderer(0 if gpus else None)
    is_software = any(name in renderer for name in SOFTWARE_RENDERERS)
    print(f"Renderer:  {renderer}{' (software)' if is_software else ''}")
    print(f"Speed:     {frame_rate:.0f} frames a second from one cheetah_run simulator at 64x64")
    if gpus and is_software:
        print("To render on the GPU, install its driver's EGL library. In Docker, set NVIDIA_DRIVER_CAPABILITIES=all.")
    if gpus and (compiler_error := gpu.find_compiler_error(torch.device("cuda", 0))):
        print(f"Updates will be slower, because torch.compile fails ({compiler_error}).")
    for problem in problems:
        print(problem)
    return int(bool(problems))


def _compute_gradient_errors() -> dict[str, float]:
    module = Dreamer(EnvSpec(image_size=64, action_size=6), fast=EAGER)
    batch = make_random_batch(module.env, length=6, size=8)
    # Use zero noise, because the CPU and CUDA generators produce different samples.
    with patch.object(torch, "randn", lambda *shape, device: torch.zeros(shape, device=device)):
        module.configure_optimizers()
        cpu_gradients = module.compute_gradients(batch)
        module.cuda().configure_optimizers()
        gpu_gradients = module.compute_gradients({key: value.cuda() for key, value in batch.items()})
        return compute_relative_errors(gpu_gradients, cpu_gradients)


def _time_renderer(cuda_index: int | None) -> tuple[str, float]:
    config, timestamps = EnvConfig(time_limit=2 * TIMED_FRAME_COUNT), list[float]()
    with closing(SimulatorPool(config, workers=1, cuda_index=cuda_index)) as pool:
        spec, renderer, _ = pool.describe_env()
        action_shape = 1, spec.action_size
        pool.run_episodes([0], lambda _: np.zeros(action_shape), on_step=lambda _: timestamps.append(time.monotonic()))
    return renderer, (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])
