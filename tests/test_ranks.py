import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import (
    ENVIRONMENT,
    LIT_WM,
    TINY,
    clone_state_dict,
    make_batch,
    make_module,
    mark_slow,
    read_episodes,
    read_events,
    read_scalar_curves,
    run_cli,
    run_fit,
)
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lit_wm.engine import distributed

SAVE_EACH_RANK = "--trainer.callbacks+=spy_callbacks.SaveEachRank"


def assert_ranks_agree(run_dir, rank_count):
    first, *others = (torch.load(run_dir / f"rank{rank}.pt") for rank in range(rank_count))
    for other in others:
        torch.testing.assert_close(first, other, rtol=0, atol=0)
    assert len(first["replay"]) == 6


@pytest.mark.parametrize(
    ("module", "rank_count"), [("AD3", 2), mark_slow("Dreamer", 3), mark_slow("IAG", 2), ("SCMA", 2)]
)
def test_ranks_agree_and_match_single_rank_run(finished_run, tiny_pretrained, tmp_path, module, rank_count):
    """With three ranks and two simulators, one rank collects nothing."""
    pretrained = ["--model.pretrained", tiny_pretrained, "--model.random_prefill", "true"] if module == "SCMA" else []
    log = run_fit(tmp_path, "--module", module, *pretrained, "--trainer.devices", rank_count, SAVE_EACH_RANK).stderr
    assert_ranks_agree(tmp_path, rank_count)
    assert log.count("Run directory") == 1 and log.count("Renderer") == rank_count and "warn" not in log.lower()
    assert len(list(tmp_path.glob("events.*"))) == 1
    assert read_scalar_curves(tmp_path)["train/updates"] == read_scalar_curves(finished_run)["train/updates"]
    stored, single_rank = (list(read_episodes(run_dir).values()) for run_dir in (tmp_path, finished_run))
    np.testing.assert_equal(stored[:2], single_rank[:2])
    assert len({episode["action"].tobytes() for episode in stored}) == 6
    if module != "IAG":
        assert [image.step for image in read_events(tmp_path).Images("reconstruction/still")] == [100, 200, 300]


@pytest.mark.slow
@pytest.mark.parametrize("presets", [[], ["--config", "large"]], ids=["default", "large"])
def test_shipped_model_sizes_train_on_two_ranks(tmp_path, presets):
    data_flags = ["--data.task", "synthetic_reach", "--data.distractors", "shifted_agent", "--evaluation.episodes", 2]
    schedule_flags = ["--env_steps", 300, "--data.prefill_steps", 100, "--data.cycle_steps", 100]
    schedule_flags += ["--data.updates_per_step", 0.01]
    flags = [*presets, *data_flags, *schedule_flags, "--relabelling.updates", 2, "--trainer.devices", 2, SAVE_EACH_RANK]
    run_cli("fit", *flags, "--run_dir", tmp_path)
    assert_ranks_agree(tmp_path, 2)
    assert read_scalar_curves(tmp_path)["train/skipped_updates"] == [(100, 0), (200, 0), (300, 0)]


def update_with_shared_noise(rank_slice):
    """Return the weights and metrics after three updates on `rank_slice`. All sequences get the same noise."""
    module, randn = make_module("Dreamer", terminates=True), torch.randn
    module.configure_optimizers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", lambda steps, batch, size, device: randn(steps, 1, size).expand(-1, batch, -1))
        for seed in range(3):
            module.update({key: value[:, rank_slice] for key, value in make_batch(size=5, seed=seed).items()})
    return {"weights": clone_state_dict(module), "metrics": module.pop_metrics()}


def run_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    torch.save(update_with_shared_noise(distributed.get_rank_slice(5)), directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_update_on_uneven_rank_slices_equals_full_batch_update(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    torch.testing.assert_close(
        torch.load(tmp_path / "1.pt"), update_with_shared_noise(slice(None)), rtol=1e-4, atol=2e-6
    )


def make_torchrun_launch(node, port):
    rendezvous = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, "-m", "lit_wm"], {}


def make_srun_launch(node, port):
    """Return the command, and the environment variables that srun sets for one task on each of two nodes."""
    slurm = {
        "NTASKS": 2,
        "STEP_NUM_TASKS": 2,
        "STEP_NUM_NODES": 2,
        "NNODES": 2,
        "PROCID": node,
        "NODEID": node,
        "LOCALID": 0,
    }
    variables = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    return LIT_WM, variables | {"SLURM_JOB_ID": "7", "SLURM_NODELIST": "localhost", "MASTER_PORT": str(port)}


@pytest.mark.parametrize("make_launch", [make_torchrun_launch, mark_slow(make_srun_launch)])
def test_fit_runs_on_two_loopback_nodes(tmp_path, make_launch):
    port, arguments = find_free_network_port(), ["fit", *TINY, "--run_dir", tmp_path, SAVE_EACH_RANK]
    nodes = [
        subprocess.Popen([*command, *arguments], env=ENVIRONMENT | env)
        for command, env in (make_launch(node, port) for node in range(2))
    ]
    try:
        assert [node.wait(180) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_ranks_agree(tmp_path, 2)
