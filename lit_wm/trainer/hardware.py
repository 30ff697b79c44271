"""Resolves the Trainer's arguments for the available hardware and the job launcher."""

import logging
import os
import re
from typing import Any

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch import Trainer

from lit_wm.common.errors import LitWMError
from lit_wm.engine.fast_module import uses_bf16
from lit_wm.engine.gpu import is_gpu_available
from lit_wm.engine.lightning_internals import TRAINER_DEFAULTS
from lit_wm.engine.strategy import FlatDDPStrategy

UNSUPPORTED = {
    "sync_batchnorm": "running statistics are already averaged over ranks",
    "default_root_dir": "use --run_dir",
}
INTERACTIVE_JOBS = ("bash", "interactive")


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or isinstance(value, bool) else [value]


def get_default_precision(on_gpu: bool) -> str:
    """Return bf16-mixed if the GPU (with `on_gpu`) or the CPU supports bfloat16 natively, and 32-true otherwise."""
    if on_gpu:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if native else "32-true"


def resolve_trainer_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Resolve the accelerator, precision, cluster environment and strategy in `settings` in place, and return it."""
    for name, remedy in UNSUPPORTED.items():
        if settings[name] != TRAINER_DEFAULTS[name]:
            raise LitWMError(f"trainer.{name} is not supported: {remedy}.")
    if settings["strategy"] not in ("auto", "ddp") and not isinstance(settings["strategy"], FlatDDPStrategy):
        raise LitWMError(f"trainer.strategy must be auto or ddp, not {settings['strategy']}.")
    if settings["accelerator"] not in ("auto", "cpu", "cuda", "gpu"):
        raise LitWMError(f"trainer.accelerator must be auto, cpu or cuda, not {settings['accelerator']}.")
    on_gpu = settings["accelerator"] != "cpu" and is_gpu_available()
    # On a Mac, Lightning would resolve both "auto" and "gpu" to MPS.
    settings["accelerator"] = "cuda" if on_gpu or settings["accelerator"] in ("cuda", "gpu") else "cpu"
    precision = str(settings["precision"] or get_default_precision(on_gpu))
    settings["precision"] = {"32": "32-true", "bf16": "bf16-mixed"}.get(precision, precision)
    uses_bf16(settings["precision"])
    settings["plugins"] = to_list(settings["plugins"])
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in settings["plugins"]):
        settings["plugins"] = [*settings["plugins"], _detect_cluster(settings)]
    if settings["deterministic"]:
        settings["benchmark"] = False
    if settings["strategy"] == "ddp" or (settings["strategy"] == "auto" and _has_several_ranks(settings)):
        backend = None if torch.distributed.is_nccl_available() else "gloo"  # None selects NCCL for GPUs.
        settings["strategy"] = FlatDDPStrategy(process_group_backend=backend)
    return settings


def _has_several_ranks(settings: dict[str, Any]) -> bool:
    layout = {name: settings[name] for name in ("accelerator", "devices", "num_nodes")}
    logging.disable(logging.INFO)  # Lightning's messages about the probe do not apply to the real trainer.
    try:
        probe = Trainer(**layout, plugins=[LightningEnvironment()], barebones=True)
    finally:
        logging.disable(logging.NOTSET)
    return probe.num_devices * probe.num_nodes > 1


def _is_slurm_shell() -> bool:
    """Return whether this is a shell such as `srun --pty bash`, which sets multi-task variables but runs one task."""
    return "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") in INTERACTIVE_JOBS


def _detect_cluster(settings: dict[str, Any]) -> LightningEnvironment | SLURMEnvironment | TorchElasticEnvironment:
    """Return the cluster environment. Under torchrun or srun, also set `devices` and `num_nodes` in `settings`."""
    if TorchElasticEnvironment.detect():
        world_size, local_world_size = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        cluster: SLURMEnvironment | TorchElasticEnvironment = TorchElasticEnvironment()
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_slurm_shell():
        if len(set(re.findall(r"(?:^|,)(\d+)", layout := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")))) > 1:
            raise LitWMError(f"Unequal SLURM_STEP_TASKS_PER_NODE={layout}. Pass --ntasks-per-node to srun.")
        world_size = int(os.environ["SLURM_STEP_NUM_TASKS"])
        local_world_size = world_size // int(os.environ["SLURM_STEP_NUM_NODES"])
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(local_world_size))  # Lightning requires it.
        cluster = SLURMEnvironment(auto_requeue=False)  # Requeueing would save a checkpoint mid-cycle.
    else:
        return LightningEnvironment()
    for name, launcher_value in [("devices", local_world_size), ("num_nodes", world_size // local_world_size)]:
        if settings[name] in (1, "auto"):
            settings[name] = launcher_value
        elif isinstance(settings[name], int) and settings[name] != launcher_value:
            raise LitWMError(f"trainer.{name} is {settings[name]}, but the job was launched with {launcher_value}.")
    return cluster
