"""Selects the replay's storage (GPU memory, host memory or a file) before it is allocated."""

import math
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules.replay import Allocator

Storage = Literal["auto", "device", "memory", "disk"]

GPU_RESERVED_BYTES = 12 * 10**9
"""GPU memory reserved for the networks and their activations."""
MAX_HOST_FRACTION = 0.7
WRITE_BLOCK_BYTES = 2**22


class StorageBackend(NamedTuple):
    name: str
    allocate: Allocator


def select_storage_backend(
    byte_count: int, storage: Storage, device: torch.device, directory: Path, local_rank_count: int
) -> StorageBackend:
    """Return the fastest backend that `storage` allows and that has `byte_count` bytes free for each local rank."""
    free_bytes = {
        "device": torch.cuda.mem_get_info(device)[0] - GPU_RESERVED_BYTES if device.type == "cuda" else 0,
        "memory": MAX_HOST_FRACTION * get_available_memory() / local_rank_count,
        "disk": MAX_HOST_FRACTION * shutil.disk_usage(directory).free / local_rank_count,
    }
    allocators: dict[str, Allocator] = {
        "device": lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device),
        "memory": lambda shape, dtype: torch.empty(shape, dtype=dtype),
        "disk": partial(_map_file, directory),
    }
    allowed = [name for name in free_bytes if storage in ("auto", name)]
    for name in allowed:
        if byte_count <= free_bytes[name]:
            return StorageBackend(name, allocators[name])
    available = ", ".join(f"{name} {max(free_bytes[name], 0) / 1e9:.1f} GB" for name in allowed)
    required = f"{byte_count / 1e9:.1f} GB per rank"
    raise LitWMError(f"The replay needs {required}; available: {available}. Lower data.replay_capacity.")


def get_available_memory(cgroup_file: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the available memory in bytes, or this job's cgroup limit (SLURM, containers) if that is less."""
    limits = [psutil.virtual_memory().available]
    for line in cgroup_file.read_text(encoding="utf-8").splitlines() if cgroup_file.exists() else []:
        _, controller, group = line.split(":", 2)
        for level in [Path(group), *Path(group).parents]:
            for name in ("memory.max", "memory.limit_in_bytes"):
                file = root / controller / level.relative_to("/") / name
                if file.exists() and (limit := file.read_bytes().strip()).isdigit():
                    limits.append(int(limit))
    return min(limits)


def _map_file(directory: Path, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    byte_count = math.prod(shape) * dtype.itemsize
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:  # The OS deletes it, even after SIGKILL.
        try:
            _preallocate_file(file, byte_count)
        except OSError as error:
            raise LitWMError(f"Could not allocate the replay file in {directory}: {error.strerror}.") from error
        return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=byte_count)).view(dtype).view(shape)


def _preallocate_file(file: IO[bytes], byte_count: int) -> None:
    """Reserve `byte_count` bytes for the empty `file`, because a sparse file would cause SIGBUS on a full disk."""
    if fallocate := getattr(os, "posix_fallocate", None):  # Writing zeros takes seconds for each gigabyte.
        fallocate(file.fileno(), 0, byte_count)
    else:
        zeros = bytes(WRITE_BLOCK_BYTES)
        while remaining_bytes := byte_count - file.tell():
            file.write(zeros[:remaining_bytes])
