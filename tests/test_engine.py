from functools import partial

import pytest
import torch
from helpers import clone_state_dict, make_batch, make_module
from torch._subclasses import FakeTensorMode

from lit_wm.common.errors import LitWMError
from lit_wm.engine.compilation import use_compile_backend
from lit_wm.engine.metric_accumulator import MAX_SKIPPED_IN_A_ROW
from lit_wm.modules import FastPath

MODULES = ["Dreamer", "AD3", "IAG", "IAG coarse", "InverseDynamics"]
FAST_PATH_MODULES = [*MODULES, "TIA", "AD3 v3"]


@pytest.mark.parametrize("name", MODULES)
def test_update_matches_adam_with_per_group_clipping(name):
    module, reference = make_module(name), make_module(name)
    module.configure_optimizers()
    groups = [([p for n in g.networks if n for p in n.parameters()], g) for g in reference.groups().values()]
    optimizers = [torch.optim.Adam(parameters, group.lr, eps=1e-7) for parameters, group in groups]
    for seed in range(3):
        batch = make_batch(size=4, seed=seed)
        batch["reward"] *= 1000 * seed  # So that clipping changes from update to update.
        torch.manual_seed(seed)
        module.update(batch)
        torch.manual_seed(seed)
        sum(reference.losses(batch).objectives.values()).backward()
        for optimizer, (parameters, group) in zip(optimizers, groups, strict=True):
            torch.nn.utils.clip_grad_norm_(parameters, group.clip)
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(clone_state_dict(module), clone_state_dict(reference), rtol=0, atol=3e-5)


@pytest.mark.parametrize(("name", "discrete"), [*((name, False) for name in FAST_PATH_MODULES), ("Dreamer v3", True)])
def test_update_never_synchronises_with_host(name, discrete):
    """Fake tensors have no values, so this fails on anything that a CUDA graph could not capture."""
    module = make_module(name, terminates=True, discrete=discrete, **{"image_warm_up": 5} if "AD3" in name else {})
    module.bf16 = True
    module.configure_optimizers()
    module.update(make_batch())
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module.update({key: mode.from_tensor(value) for key, value in make_batch().items()})
        if hasattr(module, "policy_runner"):
            image, feature = torch.empty(5, 16, 16, 3, dtype=torch.uint8), torch.empty(5, module.task.rssm.feature_size)
            for step in (
                partial(module.policy_runner.network.explore_step, noise_std=0.3),
                module.policy_runner.network.exploit_step,
            ):
                assert step(image, feature, torch.empty(5, 2))[1].shape == (5, 2)
        with pytest.raises(RuntimeError):
            module.pop_metrics()  # It reads values, which shows that fake tensors detect a read.


@pytest.mark.parametrize("name", ["AD3", "IAG", "IAG coarse", "TIA v3"])
def test_compiled_pieces_match_eager_gradients(name):
    results = []
    for backend in (None, "aot_eager"):
        module = make_module(
            name,
            terminates=True,
            **{"image_warm_up": 2, "vision": "patches", "sampled_pixels": 64} if name == "AD3" else {},
        )
        if name == "AD3":
            module.image_ramp()  # Advances the warm-up to 50%.
        with use_compile_backend(backend):
            sum(module.losses(make_batch()).objectives.values()).backward()
        results.append({key: p.grad for key, p in module.named_parameters() if p.grad is not None})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODULES)
def test_bf16_gradients_align_with_fp32_gradients(name):
    gradients = []
    for bf16 in (False, True):
        module = make_module(name)
        module.bf16 = bf16
        with module.use_autocast():
            objectives = module.losses(make_batch(size=16)).objectives
        sum(objectives.values()).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99 and not torch.equal(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AD3", "IAG", "AD3 v3"])
def test_inductor_compiles_once_and_matches_in_bf16(name):
    metrics = []
    for compile in (False, True):
        module = make_module(
            name, terminates=True, fast=FastPath(compile=compile), **{"image_warm_up": 2} if name == "AD3" else {}
        )
        module.bf16 = True
        module.configure_optimizers()
        module.update(make_batch())
        with torch.compiler.set_stance("fail_on_recompile"):
            module.update(make_batch(seed=1))
        metrics.append(module.pop_metrics())
    assert metrics[0] == pytest.approx(metrics[1], rel=0.1, abs=0.02)


@pytest.mark.parametrize("name", MODULES)
def test_non_finite_update_is_skipped_and_counted(name):
    module, non_finite_batch = make_module(name), make_batch()
    non_finite_batch["action"][1, 0] = torch.nan
    optimizer = module.configure_optimizers()[0]
    module.update(make_batch())
    moments = [{key: value.clone() for key, value in state.items()} for state in optimizer.state.values()]
    float_state = {key: value for key, value in clone_state_dict(module).items() if value.is_floating_point()}
    module.update(non_finite_batch)
    torch.testing.assert_close({key: module.state_dict()[key] for key in float_state}, float_state, rtol=0, atol=0)
    torch.testing.assert_close(list(optimizer.state.values()), moments, rtol=0, atol=0)
    metrics = module.pop_metrics()
    assert metrics["skipped_updates"] == 1 and torch.tensor(list(metrics.values())).isfinite().all()


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("o" * 100 + "x" * MAX_SKIPPED_IN_A_ROW, "in a row"),
        ("xoo" * 3, "3 of the last 9"),
        ("xo" + "oooox" * 3 + "ooo", None),
    ],
    ids=["streak", "one_third", "one_fifth"],
)
def test_pop_metrics_raises_on_streak_or_high_fraction_of_skipped_updates(pattern, reason):
    module, non_finite_batch = make_module("Dreamer"), make_batch()
    non_finite_batch["reward"][0, 0] = torch.inf
    module.configure_optimizers()
    for outcome in pattern:
        module.update(non_finite_batch if outcome == "x" else make_batch())
    if reason is None:
        assert module.pop_metrics()["skipped_updates"] == 4
    else:
        with pytest.raises(LitWMError, match=rf"{reason}.* Not finite: model_loss, reward_loss, grad_norm_model\.$"):
            module.pop_metrics()


def test_optimizer_load_state_dict_restores_moments_but_not_hyperparameters():
    saved_module, new_module = make_module("Dreamer"), make_module("Dreamer", model_lr=0.125)
    (optimizer,) = saved_module.configure_optimizers()
    saved_module.update(make_batch())
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        group["capturable"] = True  # As in a checkpoint from a GPU.
    (loaded,) = new_module.configure_optimizers()
    loaded.load_state_dict(saved)
    assert (loaded.param_groups[0]["lr"], loaded.param_groups[0]["capturable"]) == (0.125, False)
    torch.testing.assert_close(loaded.state_dict()["state"], saved["state"])
    new_module.update(make_batch())
    assert loaded.state_dict()["state"][0]["step"] == 2
