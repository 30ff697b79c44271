"""Tests that need CUDA. `make test-gpu` runs them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import clone_state_dict, make_batch, make_module, read_final_scalars, read_scalar_curves, run_cli, run_fit

from lit_wm import Dreamer, load_settings
from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import Replay
from lit_wm.engine import distributed
from lit_wm.engine.fast_path import MAX_TOLERANCE, compute_relative_errors
from lit_wm.engine.graphs import WARM_UP_CALLS
from lit_wm.envs import EnvSpec
from lit_wm.modules import FastPath
from lit_wm.settings.constructors import find_module

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
EAGER, GRAPHED = FastPath(graph=False, streams=False, compile=False), FastPath(compile=False)
ON_GPU = {"CUDA_VISIBLE_DEVICES": "0"}
UPDATE_COUNT = WARM_UP_CALLS + 4


def make_gpu_module(name, fast):
    torch.backends.cudnn.allow_tf32 = False
    module = make_module(name, terminates=True, fast=fast).cuda()
    module.configure_optimizers()
    return module


def train_module(name, fast, rank_slice=slice(None)):
    module = make_gpu_module(name, fast)
    for seed in range(UPDATE_COUNT):
        torch.manual_seed(seed)
        module.update({key: value[:, rank_slice] for key, value in make_batch(seed=seed).items()})
    assert not module.disabled_techniques
    return {"weights": clone_state_dict(module), "metrics": module.pop_metrics()}


def assert_results_close(first, second):
    assert first["metrics"] == pytest.approx(second["metrics"], rel=2e-3, abs=1e-4)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=1e-3, atol=5e-4)


@pytest.mark.parametrize("name", ["Dreamer", "AD3", "IAG", "IAG coarse", "TIA", "InverseDynamics", "AD3 v3"])
def test_graphed_equals_eager(name):
    assert_results_close(train_module(name, GRAPHED), train_module(name, EAGER))


@pytest.mark.parametrize("name", ["Dreamer", "AD3", "IAG", "TIA", "InverseDynamics"])
def test_gpu_gradients_match_cpu_at_default_size(name, monkeypatch):
    """At image_size 64, in fp32 and bf16. The noise is patched to zero, because the devices' RNGs differ."""
    monkeypatch.setattr(torch, "randn", lambda *shape, device=None: torch.zeros(shape, device=device))
    monkeypatch.setattr(
        "lit_wm.modules.iag.sample_gumbel_noise", lambda *shape, device, generator: torch.randn(*shape, device=device)
    )
    torch.manual_seed(0)
    module, batch = find_module(name)(EnvSpec(64, 2)), make_batch(length=6, size=8, image_size=64)
    batch["implicit_action"] = torch.linspace(-1, 1, 12).expand(6, 8, 12)
    monkeypatch.setattr(torch, "randint", lambda high, shape, device: torch.zeros(shape, dtype=int, device=device))
    module.configure_optimizers()
    cpu_gradients = module.compute_gradients(batch)
    module.cuda().configure_optimizers()
    for module.bf16, tolerance in [(False, 0.05), (True, MAX_TOLERANCE)]:
        gpu_gradients = module.compute_gradients({key: value.cuda() for key, value in batch.items()}, GRAPHED)
        errors = compute_relative_errors(gpu_gradients, cpu_gradients)
        assert max(errors.values()) < tolerance, errors


def test_out_of_memory_error_suggests_batch_size():
    large_settings = load_settings("large", module=Dreamer)["model"]
    module, batch = Dreamer(EnvSpec(64, 2), fast=GRAPHED, **large_settings).cuda(), make_batch(50, 50, 64)
    module.configure_optimizers()
    torch.cuda.empty_cache()
    total_memory = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5e9) / total_memory)
    try:
        with pytest.raises(LitWMError, match=r"with a batch of 50. A batch_size of [1-3]?\d would fit"):
            module.update(batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_compiled_and_graphed_equals_eager():
    assert_results_close(train_module("AD3", FastPath()), train_module("AD3", EAGER))


@pytest.mark.parametrize("explore", [True, False])
def test_graphed_policy_equals_eager(explore):
    actions = []
    for fast in (GRAPHED, EAGER):
        policy = make_gpu_module("Dreamer", fast).policy(5, explore)
        actions.append([policy(frame.numpy()) for frame in make_batch(length=UPDATE_COUNT)["image"]])
    np.testing.assert_allclose(*actions, atol=1e-4)


def test_detached_policy_on_gpu_matches_cpu():
    module, actions = make_module("Dreamer"), []
    for device in ("cpu", "cuda"):
        policy = module.to(device).policy_runner.make_detached_policy(5, seed=0)
        actions.append([policy(frame.numpy()) for frame in make_batch()["image"]])
    np.testing.assert_allclose(*actions, atol=1e-2)


def test_captured_graph_reads_updated_labels():
    module = make_module("AD3", fast=GRAPHED, model_lr=0.0).cuda()
    module.configure_optimizers()
    replay = Replay(100, lambda shape, dtype: torch.empty(shape, dtype=dtype, device="cuda"))
    replay.add_episode(0, {key: value[:, 0].numpy() for key, value in make_batch(length=20).items()})
    results = []
    for label in [0] * UPDATE_COUNT + [1]:
        replay.write_field(replay.spans[0], "implicit_action", torch.full((20, 9), label, dtype=torch.uint8))
        torch.manual_seed(0)
        module.update(replay.sample_batch(np.random.default_rng(0), 4, 6))
        results.append(module.pop_metrics())
    assert results[-2]["kl_distractor"] == pytest.approx(results[-3]["kl_distractor"], rel=1e-5)
    assert results[-1]["kl_distractor"] != pytest.approx(results[-2]["kl_distractor"], rel=1e-3)
    assert results[-1]["kl_task"] == pytest.approx(results[-2]["kl_task"], rel=1e-5)


def test_captured_graph_uses_scheduled_learning_rate():
    module = make_module("Dreamer", fast=GRAPHED).cuda()
    (optimizer,) = module.configure_optimizers()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: update < UPDATE_COUNT)
    for update in range(UPDATE_COUNT + 1):
        before = clone_state_dict(module.reward)
        module.update(make_batch())
        scheduler.step()
        after = clone_state_dict(module.reward)
        assert all(torch.equal(before[name], after[name]) for name in after) == (update == UPDATE_COUNT)


def test_captured_graph_skips_non_finite_update():
    module, nan_batch = make_gpu_module("AD3", GRAPHED), make_batch()
    nan_batch["reward"][0, 0] = torch.nan
    for _ in range(UPDATE_COUNT):
        module.update(make_batch())
    before = clone_state_dict(module)
    module.update(nan_batch)
    torch.testing.assert_close(clone_state_dict(module), before, rtol=0, atol=0)
    assert module.pop_metrics()["skipped_updates"] == 1


def run_rank(rank, backend, world_size, directory):
    dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=world_size)
    results = [train_module("AD3", fast, distributed.get_rank_slice(5)) for fast in (GRAPHED, EAGER)]
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_graphs_split_at_nccl_all_reduce_match_single_graph(tmp_path):
    torch.multiprocessing.spawn(run_rank, ("nccl", 1, tmp_path), nprocs=1)
    assert_results_close(torch.load(tmp_path / "0.pt")[0], train_module("AD3", GRAPHED))


def test_two_graphed_ranks_on_one_gpu_match_each_other_and_eager(tmp_path):
    torch.multiprocessing.spawn(run_rank, ("gloo", 2, tmp_path), nprocs=2)
    (first, eager), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_results_close(first, eager)


def test_run_resumes_across_cpu_and_gpu(tmp_path):
    for steps, env in [(200, {}), (500, ON_GPU), (600, {})]:
        run_fit(tmp_path, "--env_steps", steps, "--model.fast.compile", "false", env=env)
    assert read_scalar_curves(tmp_path)["train/updates"] == [(100 * cycle, 3 * cycle) for cycle in range(1, 7)]


def test_resumed_run_learns_with_full_fast_path(tmp_path):
    for steps in (4000, 9000):
        flags = ["--run_dir", tmp_path, "--env_steps", steps, "--trainer.precision", "bf16-mixed"]
        run_cli("fit", "--config", "ad3_synthetic_as", *flags, env=ON_GPU)
    assert read_final_scalars(tmp_path)["eval/return"] > 35


def test_scma_graphed_equals_eager(tiny_pretrained, tmp_path):
    flags = ["--module", "SCMA", "--model.pretrained", tiny_pretrained, "--model.warm_start_updates", UPDATE_COUNT]
    for graph in ("true", "false"):
        run_fit(tmp_path / graph, *flags, "--model.fast.graph", graph, env=ON_GPU)
    for tag in ("warm_start/restoration_loss", "train/loss"):
        graphed, eager = (read_final_scalars(tmp_path / graph)[tag] for graph in ("true", "false"))
        assert graphed == pytest.approx(eager, rel=0.02)
