"""Checks that PyTorch can use this machine's GPU and compile kernels."""

import os
import shutil
import subprocess
import warnings
from functools import cache
from typing import NamedTuple

import torch

from lit_wm.common.errors import LitWMError
from lit_wm.engine.fast_path import describe_error

CUDA_13_DRIVER, CUDA_13_CAPABILITY, CUDA_12_DRIVER = 580, 7.5, 525
BLACKWELL_CAPABILITY = 10.0


class GPUInfo(NamedTuple):
    name: str
    driver: int
    capability: float

    @property
    def remedy(self) -> str:
        if self.driver < CUDA_12_DRIVER:
            return f"Upgrade the NVIDIA driver to {CUDA_12_DRIVER} or later"
        supports_cuda_13 = self.driver >= CUDA_13_DRIVER and self.capability >= CUDA_13_CAPABILITY
        build = "cu130" if supports_cuda_13 else "cu128" if self.capability >= BLACKWELL_CAPABILITY else "cu126"
        return f"Install PyTorch's {build} wheel, with the command that pytorch.org/get-started gives for it"


def list_gpus() -> list[GPUInfo]:
    """Return the GPUs that nvidia-smi lists, or an empty list if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, encoding="utf-8", errors="replace").stdout
    rows = [line.split(", ") for line in output.splitlines()]
    return [GPUInfo(row[0], int(row[1].split(".")[0]), float(row[2])) for row in rows if len(row) == 3]


def is_gpu_available() -> bool:
    """Return whether there is a GPU. Raise LitWMError if the driver lists one that PyTorch cannot use."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if list_gpus():
        reason = str(caught_warnings[0].message).split(". ")[0] if caught_warnings else "no GPU detected"
        raise _make_unusable_error(reason)
    return False


def check_gpu_usable(device: torch.device) -> None:
    """Raise LitWMError unless a kernel runs on `device`. A wheel may detect a GPU and have no kernels for it."""
    try:
        (torch.ones(8, device=device) * 2).cpu()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise LitWMError(f"{device} is out of memory. Stop the other processes that use it.") from error
        raise _make_unusable_error(describe_error(error)) from error


def _make_unusable_error(reason: str) -> LitWMError:
    gpu = next(iter(list_gpus()), None)
    subject = f"the {gpu.name} with driver {gpu.driver}" if gpu else "the GPU"
    remedy = gpu.remedy if gpu else "Install a PyTorch wheel that supports the GPU and its driver"
    return LitWMError(
        f"PyTorch {torch.__version__} cannot use {subject} ({reason}).\n{remedy}, or pass --trainer.accelerator cpu."
    )


@cache
def find_compiler_error(device: torch.device) -> str | None:
    """Return the error message from compiling a test kernel on `device`, or None if it compiles."""
    try:
        torch.compile(_run_test_kernel, fullgraph=True)(torch.ones(8, device=device)).cpu()
    except Exception as error:  # Each tool in the toolchain raises different exception types.
        return f"{describe_error(error)}. Compilation requires Triton, a C compiler and Python's headers"
    return None


def _run_test_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1
