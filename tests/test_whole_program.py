"""Compiling the whole update on a CPU."""

import pytest
import torch
from helpers import TINY, assert_same_run, make_module, read_scalar_curves, run_fit
from lightning.pytorch import Trainer

from lit_wm.cli.app import App
from lit_wm.engine.lightning_internals import attach_to_trainer
from lit_wm.engine.tracing import CompiledBackward


def run_updates(compiled):
    torch.manual_seed(0)
    weight, unused, call_count = torch.ones(3, requires_grad=True), torch.ones(2, requires_grad=True), torch.zeros(1)

    def compute_losses(batch):
        call_count.add_(1)
        return {"loss": (call_count * weight * batch["x"] + torch.randn(3)).square().sum()}, {"x": batch["x"].sum()}

    def run_eagerly(batch):
        objectives, metrics = compute_losses(batch)
        weight.grad, unused.grad = *torch.autograd.grad(objectives["loss"], weight), torch.zeros(2)
        return objectives | metrics

    backward = CompiledBackward(compute_losses, [weight, unused], {"x": torch.zeros(3)}) if compiled else run_eagerly
    call_count.zero_()
    torch.manual_seed(1)
    results = []
    for index in range(3):
        results.append((backward({"x": torch.arange(6.0)[index % 2 :: 2]}), weight.grad, unused.grad))
        weight.data -= 0.01 * weight.grad
    return results, call_count


def test_compiled_backward_tracks_weights_state_and_rng_and_is_cached():
    for _ in range(2):
        torch._dynamo.utils.counters.clear()
        torch.testing.assert_close(run_updates(compiled=True), run_updates(compiled=False))
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--env_steps 99_000", False),
        ("--env_steps 100_000", True),
        ("--env_steps 100_000 --model.fast.compile false", False),
        ("--env_steps 100_000 --model.vision conv", False),
    ],
)
def test_cpu_compiles_only_runs_past_break_even(flags, expected):
    app = App("fit", [*TINY, "--data.updates_per_step=0.1", "--model.fast.compile=null", *flags.split()])
    trainer, module = app.build_trainer(), app.build_module()
    attach_to_trainer(trainer, module, app.datamodule)
    module.bind_datamodule(app.datamodule)
    app.datamodule.teardown("fit")
    assert module.fast.resolve_for(module.device).compile == expected


@pytest.mark.parametrize(("vision", "expected_threads"), [("patches", 1), ("conv", 2)])
def test_setup_limits_threads_for_small_networks_and_teardown_restores_them(
    monkeypatch, request, vision, expected_threads
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    module = make_module("Dreamer", vision=vision)
    module.trainer = Trainer(accelerator="cpu", logger=False)
    module.setup("fit")
    assert torch.get_num_threads() == expected_threads
    module.teardown("fit")
    assert torch.get_num_threads() == 2


def test_sequential_collection_equals_concurrent_collection(tmp_path):
    """Collection runs concurrently with single-threaded updates only if the process has several cores."""
    for core_count in (1, 2):
        run_fit(tmp_path / str(core_count), "--data.updates_per_step", 0.08, env={"PYTHON_CPU_COUNT": str(core_count)})
    assert_same_run(tmp_path / "1", tmp_path / "2")


@pytest.mark.slow
def test_compiled_run_matches_eager_and_resumes_bit_for_bit(finished_run, tmp_path):
    for name, budgets in [("uninterrupted", [300]), ("resumed", [200, 300])]:
        for env_steps in budgets:
            log = run_fit(tmp_path / name, "--model.fast.compile", "true", "--env_steps", env_steps).stderr
            assert "Compiling AD3" in log and "disabled model.fast." not in log
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    for tag in ("train/model_loss", "train/actor_loss", "train/critic_loss"):
        compiled, eager = (
            [value for _, value in read_scalar_curves(run)[tag]] for run in (tmp_path / "uninterrupted", finished_run)
        )
        assert compiled == pytest.approx(eager, rel=1e-2, abs=1e-3)
