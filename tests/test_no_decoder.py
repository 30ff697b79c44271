"""Modules that build no decoder, and R2-Dreamer's loss."""

import json

import numpy as np
import page_examples
import pytest
import torch
from helpers import clone_state_dict, make_batch, make_module, read_events, read_final_scalars, run_cli, run_fit

from lit_wm import AD3, LitWMError, R2Dreamer
from lit_wm.envs import EnvSpec
from lit_wm.networks.barlow import BarlowHead, compute_barlow_loss


def test_barlow_loss_matches_hand_computed_value():
    prediction = torch.tensor([[1.0, 7], [2, 1], [3, 4]])  # Centred columns: (-1, 0, 1) and 3 * (1, -1, 0).
    target = torch.tensor([[0.0, 4], [10, 6], [20, 5]])  # Centred columns: 10 * (-1, 0, 1) and (-1, 1, 0).
    # The correlation matrix is [[1, 0.5], [-0.5, -1]].
    expected = (1 - 1) ** 2 + (-1 - 1) ** 2 + 0.1 * (0.5**2 + 0.5**2)
    assert compute_barlow_loss(prediction, target, 0.1).item() == pytest.approx(expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_barlow_loss(prediction.bfloat16(), target, 0.1).item() == pytest.approx(expected)


def test_barlow_head_detaches_embedding_and_accepts_constant_columns():
    torch.manual_seed(0)
    feature, embedding = torch.randn(2, 4, 5, requires_grad=True), torch.ones(2, 4, 3, requires_grad=True)
    (loss := BarlowHead(5, 3).compute_loss(feature, embedding)).backward()
    assert loss.item() == 3  # Each of the three diagonal entries is 0.
    assert embedding.grad is None and feature.grad.isfinite().all()


@pytest.mark.parametrize("name", ["R2Dreamer", "AD3"])
def test_barlow_weight_scales_the_term_and_head_can_be_added_on_resume(name):
    modules, losses = [make_module(name, barlow_weight=weight) for weight in (0, 0.5)], []
    for module in modules:
        torch.manual_seed(1)
        losses.append(module.evaluate_losses(make_batch()))
    assert modules[0].barlow is None and "barlow_loss" not in losses[0]
    assert losses[1]["model_loss"] - losses[0]["model_loss"] == pytest.approx(0.5 * losses[1]["barlow_loss"], rel=1e-3)
    old_optimizer, new_optimizer = (module.configure_optimizers()[0] for module in modules)
    modules[0].update(make_batch())
    modules[1].load_state_dict(modules[0].state_dict())
    new_optimizer.load_state_dict(old_optimizer.state_dict())
    before = clone_state_dict(modules[1].barlow)
    modules[1].update(make_batch())
    assert not torch.equal(before["projection.weight"], modules[1].barlow.projection.weight)


def test_no_decoder_is_built_for_images_or_vectors():
    module = R2Dreamer(EnvSpec(16, 2, vector_size=3))
    assert not [key for key in module.state_dict() if "decoder" in key]
    terms = module.evaluate_losses(make_batch() | {"vector": torch.rand(4, 5, 3)})
    assert "barlow_loss" in terms and not {"image_loss", "vector_loss"} & set(terms)


def test_inference_without_decoder_returns_rewards_or_raises():
    module, images, actions = make_module("R2Dreamer"), np.zeros((3, 16, 16, 3), np.uint8), np.zeros((6, 2))
    assert {name: value.shape for name, value in module.predict(images, actions).items()} == {"reward": (4,)}
    assert module.encode(images, actions[:2]).shape == (3, 16)
    assert list(module.draw(make_batch())) == ["truth"]
    with pytest.raises(LitWMError, match=r"reconstruct requires a decoder, but R2Dreamer\.has_decoder is False"):
        module.reconstruct(images, actions[:2])
    with pytest.raises(LitWMError, match="predict without rewards requires a decoder"):
        R2Dreamer(EnvSpec(16, 2, has_rewards=False)).predict(images, actions)


def test_settings_that_require_a_decoder_raise():
    class AD3WithoutDecoder(AD3):
        has_decoder = False

    with pytest.raises(LitWMError, match="A distractor branch requires a decoder"):
        AD3WithoutDecoder(EnvSpec(16, 2))
    with pytest.raises(LitWMError, match=r"model\.decoder requires a decoder"):
        make_module("R2Dreamer", decoder=torch.nn.Identity())


def test_page_examples_are_shorter_than_40_lines():
    assert [len(source.splitlines()) < 40 for source in page_examples.SOURCES] == [True, True]


@pytest.mark.parametrize(("module", "term"), [("R2Dreamer", "barlow"), ("page_examples.Contrastive", "contrastive")])
def test_commands_accept_module_without_decoder(tmp_path, module, term):
    run_fit(run_dir := tmp_path / "run", "--module", module, "--env_steps", 200)
    scalars = read_final_scalars(run_dir)
    assert scalars[f"train/{term}_loss"] > 0 and "train/image_loss" not in scalars
    assert "separation/task_to_agent_r2" in scalars and "separation/task_draws_agent" not in scalars
    assert read_events(run_dir).Tags()["images"]
    run_cli("test", "--run_dir", run_dir)
    assert len(json.loads((run_dir / "test.json").read_text())["returns"]) == 3 and (run_dir / "test.mp4").exists()
    run_cli("export", "--run_dir", run_dir, "--out", tmp_path / "policy.pt2")
    inputs = torch.zeros(3, 16, 16, 3, dtype=torch.uint8), torch.zeros(3, 16), torch.zeros(3, 2)
    assert torch.export.load(tmp_path / "policy.pt2").module()(*inputs)[1].shape == (3, 2)


def test_scma_adapts_agent_without_decoder(tmp_path):
    run_fit(tmp_path / "clean", "--module", "R2Dreamer", "--data.distractors", "[]", "--env_steps", 100)
    flags = ["--module", "SCMA", "--model.pretrained", tmp_path / "clean", "--env_steps", 200]
    run_fit(tmp_path / "scma", *flags)
    assert "denoising/error" in read_final_scalars(tmp_path / "scma")
    run_cli("test", "--run_dir", tmp_path / "scma")
    log = run_fit(tmp_path / "refused", *flags, "--model.self_consistency_weight", 1, ok=False).stderr
    assert "model.self_consistency_weight requires a decoder" in log
