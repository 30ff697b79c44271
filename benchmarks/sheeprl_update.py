"""Times sheeprl's DreamerV1 or DreamerV3 update with its fastest settings, in sheeprl's interpreter. Prints JSON.

The batch is already on the device, so the time excludes sampling and the training loop.
"""

import importlib
import json
import os
import sys
import time

import gymnasium as gym
import hydra
import numpy as np
import torch
from lightning.fabric import Fabric
from omegaconf import OmegaConf
from sheeprl.algos.dreamer_v3.utils import Moments
from sheeprl.utils.utils import dotdict

ACTION_SIZE = 6
SIZE_OVERRIDES: dict[str, dict[str, object]] = {
    "dreamer_v1": {"algo.world_model.stochastic_size": 32, "algo.world_model.recurrent_model.dense_units": 200},
    "dreamer_v3": {"algo": "dreamer_v3_S"},
}


def measure_update(
    algorithm: str, batch_size: int, length: int, depth: int, precision: str, warm_up: int, updates: int
) -> dict[str, float]:
    on_gpu = torch.cuda.is_available()
    os.environ["TORCHINDUCTOR_GRAPH_PARTITION"] = "0"  # With partitions, its compiled mode fails on torch 2.11.
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    overrides = {
        "exp": algorithm,
        "env": "dummy",
        "run_name": "benchmark",
        "fabric.precision": precision,
        "algo.compile.enabled": on_gpu,
        **SIZE_OVERRIDES[algorithm],
        "algo.world_model.encoder.cnn_channels_multiplier": depth,
    }
    with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
        composed = hydra.compose("config", [f"{key}={value}" for key, value in overrides.items()])
    config = dotdict(OmegaConf.to_container(composed, resolve=True))
    fabric = Fabric(accelerator="auto", devices=1, precision=precision)  # type: ignore[arg-type]
    observation_space = gym.spaces.Dict(rgb=gym.spaces.Box(0, 255, (3, 64, 64), np.uint8))
    agent_module = importlib.import_module(f"sheeprl.algos.{algorithm}.agent")
    training_module = importlib.import_module(f"sheeprl.algos.{algorithm}.{algorithm}")
    *models, _ = agent_module.build_agent(fabric, (ACTION_SIZE,), True, config, observation_space, None, None, None)
    networks = models[:3]
    extras = (True, (ACTION_SIZE,), Moments().to(fabric.device)) if algorithm == "dreamer_v3" else ()
    actor = networks[1].module
    if algorithm == "dreamer_v1":  # With init_std on the host, the imagination rollout is not graph-captured.
        actor.init_std = actor.init_std.to(fabric.device)
    optimizers = []
    for name, network in zip(("world_model", "actor", "critic"), networks, strict=True):
        optimizer = hydra.utils.instantiate(config.algo[name].optimizer, network.parameters(), _convert_="all")
        optimizers.append(fabric.setup_optimizers(optimizer))
    with fabric.device:
        scalar_keys = "rewards", "is_first", "terminated", "truncated"
        batch = {key: torch.zeros(length, batch_size, 1) for key in scalar_keys}
        batch["actions"] = torch.rand(length, batch_size, ACTION_SIZE)
        batch["rgb"] = (255 * torch.rand(length, batch_size, 3, 64, 64)).round()

    def run_updates(count: int) -> float:
        for _ in range(count):
            training_module.train(fabric, *models, *optimizers, batch, None, config, *extras)
        if on_gpu:
            torch.cuda.synchronize()
        return time.time()

    run_updates(warm_up)
    # The caller can compile several updates in parallel, and then time them one at a time.
    print("ready", flush=True)
    sys.stdin.readline()
    start_time = run_updates(1)
    parameters = sum(parameter.numel() for network in networks for parameter in network.parameters())
    return {"ms": 1000 * (run_updates(updates) - start_time) / updates, "parameters": parameters}


if __name__ == "__main__":
    print(json.dumps(measure_update(**json.loads(sys.argv[1]))))
