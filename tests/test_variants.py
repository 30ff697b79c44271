"""The documented effect of each AD3 variant, and of TIA."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import (
    SMALL_IAG,
    clone_state_dict,
    make_batch,
    make_module,
    read_checkpoint,
    read_final_scalars,
    run_cli,
    run_fit,
    set_output,
)

from lit_wm.common.errors import LitWMError
from lit_wm.networks.controllability import ControllabilityMap
from lit_wm.runs import load_module


def make_iag(**settings):
    return make_module("IAG", iag=replace(SMALL_IAG, **settings))


def make_episode(seed=0, length=6):
    return {key: value[:, 0] for key, value in make_batch(length, seed=seed).items()}


@pytest.mark.parametrize(
    ("distractor_input", "key"),
    [("implicit", "implicit_action"), ("agent", "action"), ("ground_truth", "twin_action"), ("none", None)],
)
def test_distractor_branch_depends_only_on_selected_input(distractor_input, key):
    module, batch, other_batch = make_module("AD3", distractor_input=distractor_input), make_batch(), make_batch(seed=5)

    def compute_distractor_kl(overrides):
        torch.manual_seed(0)
        return module.losses(batch | overrides).metrics["kl_distractor"]

    influential_keys = [
        name
        for name in ("implicit_action", "action", "twin_action")
        if compute_distractor_kl({name: other_batch[name]}) != compute_distractor_kl({})
    ]
    assert influential_keys == ([key] if key else [])
    assert (module.labeller is not None) == (distractor_input == "implicit")


def test_ground_truth_is_in_batches_only_on_request_and_after_resume(tmp_path):
    save_batches_flag = "--trainer.callbacks+=spy_callbacks.SaveBatches"
    for steps in (100, 200):
        run_fit(
            tmp_path / "oracle", "--model.distractor_input", "ground_truth", "--env_steps", steps, save_batches_flag
        )
    run_fit(tmp_path / "default", "--env_steps", 100, save_batches_flag)
    oracle, default = (torch.load(tmp_path / name / "batches.pt")[0] for name in ("oracle", "default"))
    assert set(oracle) - set(default) == {"twin_action"} and set(default) - set(oracle) == {"implicit_action"}
    assert oracle["twin_action"].std() > 0.1 and "iag/loss" not in read_final_scalars(tmp_path / "oracle")


@pytest.mark.parametrize(("mask_from", "depends_on_distractor"), [("task", False), ("both", True)])
def test_mask_from_selects_branches_that_predict_mask(mask_from, depends_on_distractor):
    module, task = make_module("AD3", mask_from=mask_from), torch.randn(3, 16)
    masks = [module.decode_images({"task": task, "distractor": torch.randn(3, 16)})["mask"] for _ in range(2)]
    assert (not torch.equal(*masks)) == depends_on_distractor


def test_branch_images_sum_to_joint_image():
    images = make_module("AD3").reconstruct_batch(make_batch()).images
    torch.testing.assert_close(images["task"] + images["distractor"], images["joint"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("pixel_value", "penalty"), [(0.4, 0), (-2.5, 0.5 * 2**2 * 16 * 16 * 3)])
def test_range_loss_penalises_only_out_of_range_task_pixels(pixel_value, penalty):
    module = make_module("AD3")
    torch.nn.init.zeros_(module.task.decoder.last.weight)
    torch.nn.init.constant_(module.task.decoder.last.bias, pixel_value)
    assert module.losses(make_batch()).metrics["range_loss"].item() == pytest.approx(penalty)


def test_mask_loss_matches_manual_calculation():
    module = make_module("AD3", mask_weight=1, mask_relief=0)
    torch.nn.init.zeros_(module.mixer.weight), torch.nn.init.zeros_(module.mixer.bias)
    assert module.losses(make_batch()).metrics["mask_loss"] == 0.5 * 16 * 16


@pytest.mark.parametrize("relief", [0.5, 1])
def test_uniform_controllability_applies_half_of_mask_relief(relief):
    module, batch = make_module("AD3", mask_weight=1, mask_relief=relief), make_batch()
    torch.nn.init.zeros_(module.mixer.weight), torch.nn.init.zeros_(module.mixer.bias)
    batch["image"] = batch["image"][:, :, :1, :1].expand_as(batch["image"])
    assert module.losses(batch).metrics["mask_loss"].item() == pytest.approx(0.5 * 16 * 16 * (1 - relief / 2))


def make_two_patch_sequences(steps=400):
    """Return (image, action, is_first). The action changes the left patch's brightness, and equal noise the right's."""
    generator = torch.Generator().manual_seed(0)
    action, noise = torch.randint(0, 2, (2, steps, 4, 1), generator=generator) * 2 - 1
    image = torch.full((steps, 4, 16, 16, 3), 128)
    image[:, :, 4:12, 1:5] += action.cumsum(0)[..., None, None]
    image[:, :, 4:12, 11:15] += noise.cumsum(0)[..., None, None]
    return image.to(torch.uint8), action.float(), torch.zeros(steps, 4, dtype=torch.bool)


def test_controllability_map_covers_only_action_dependent_pixels():
    controllability = ControllabilityMap((16, 16), 1)
    controllability.update_covariance(*make_two_patch_sequences())
    assert controllability()[5:11, 2:4].min() > 0.85 and controllability()[:, 8:].max() < 0.05


def test_controllability_map_ignores_episode_boundaries():
    controllability, (image, action, is_first) = ControllabilityMap((16, 16), 1), make_two_patch_sequences()
    controllability.update_covariance(image, action, ~is_first)
    assert not controllability.covariance.any() and (controllability() == 0.5).all()


def test_image_loss_weight_warms_up():
    module = make_module("AD3", image_warm_up=2)
    module.loss_weights = dict.fromkeys(module.loss_weights, 0) | {"image_loss": 1}
    results = [module.losses(make_batch()) for _ in range(4)]
    loss_factors = [(objectives["model_loss"] / terms["image_loss"]).item() for objectives, terms in results]
    assert loss_factors == pytest.approx([0, 0.125, 1, 1])
    module = make_module("AD3", image_warm_up=2)
    module.losses(make_batch()).objectives["model_loss"].backward()
    assert not module.task.decoder.last.weight.grad.any() and module.task.encoder.first.weight.grad.any()


def test_vector_quantisation_returns_codebook_rows_and_trains_codebook():
    iag = make_iag(bottleneck="vq")
    labels = iag.label_episode(make_episode(length=30), seed=0)[1:]
    assert labels.shape == (29, 3) and (labels[:, None] == iag.bottleneck.codebook).all(-1).any(-1).all()
    iag.losses(make_batch()).objectives["loss"].backward()
    assert iag.bottleneck.codebook.grad.any() and iag.taid.from_next.weight.grad.any()
    module = make_module("AD3", iag=replace(SMALL_IAG, bottleneck="vq"))
    assert module.evaluate_losses(make_batch())["kl_distractor"] > 0


@pytest.mark.parametrize("agent_action", [True, False])
def test_taid_depends_on_agent_action_only_if_enabled(agent_action):
    iag, outputs = make_iag(agent_action=agent_action), []
    iag.taid.register_forward_hook(lambda module, inputs, logits: outputs.append(logits))
    for action in (make_episode(0)["action"], make_episode(1)["action"]):
        iag.label_episode(make_episode() | {"action": action}, seed=0)
    assert torch.equal(*outputs) != agent_action


@pytest.mark.parametrize("antisymmetric", [True, False])
def test_reversing_time_negates_antisymmetric_logits(antisymmetric):
    taid = make_iag(antisymmetric=antisymmetric).taid.eval()
    (first, second), action = torch.randn(2, 5, 8, 4, 4), torch.rand(5, 2)
    assert torch.allclose(taid(first, action, second), -taid(second, action, first), atol=1e-6) == antisymmetric


@pytest.mark.parametrize(
    ("loss", "removed_heads"),
    [
        ("cycle", {"projection"}),
        ("difference", {"difference_fiad", "difference_decoder"}),
        ("image", {"image_decoder"}),
        ("independence", set()),
    ],
)
def test_each_iag_loss_can_be_disabled(loss, removed_heads):
    iag = make_iag(**{f"{loss}_weight": 0})
    objectives, terms = iag.losses(make_batch())
    objectives["loss"].backward()
    assert all(parameter.grad is not None for parameter in iag.parameters())
    assert {name for name in iag.optional_heads if getattr(iag, name) is None} == removed_heads
    assert set(terms) == {f"{name}_loss" for name in {"cycle", "difference", "image", "independence"} - {loss}}


def test_iag_requires_at_least_one_loss():
    with pytest.raises(LitWMError, match="needs one of"):
        make_iag(cycle_weight=0, difference_weight=0, image_weight=0)


def test_tia_loss_matches_manual_calculation():
    module, batch = make_module("TIA", kl_weight=0, dissociation_weight=100), make_batch()
    set_output(module.adversary.head.mlp, [3.0])
    batch["reward"].fill_(1)
    objectives, terms = module.losses(batch)
    expected = terms["image_loss"] + terms["reward_loss"] + 1.5 * terms["solo_image_loss"] - 100 * 0.5 * 2**2
    assert objectives["model_loss"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_tia_adversary_updates_first_and_distractor_branch_raises_its_error():
    def compute_error_after_update(**settings):
        module, batch = make_module("TIA", solo_image_weight=0, model_lr=3e-3, **settings), make_batch()
        _, adversary = module.configure_optimizers()
        module.update(batch)
        assert adversary.state_dict()["state"][0]["step"] == 20
        torch.manual_seed(0)
        return -module.evaluate_losses(batch)["dissociation_loss"]

    assert compute_error_after_update() > compute_error_after_update(dissociation_weight=0)


@pytest.mark.parametrize(
    "first_distractor", ["shifted_agent", pytest.param("procedural_clutter", marks=pytest.mark.slow)]
)
def test_incremental_training_keeps_pretrained_iag_frozen(tmp_path, finished_run, first_distractor):
    recorded, pretrained, run_dir = finished_run, tmp_path / "iag", tmp_path / "both"
    if first_distractor != "shifted_agent":
        run_fit(recorded := tmp_path / "recorded", "--data.distractors", first_distractor)
    run_fit(pretrained, "--module", "IAG", "--data.episodes", recorded, "--model.iag.size", 2)
    flags = ["--data.distractors", "procedural_clutter,shifted_agent", "--model.pretrained", pretrained]
    run_fit(run_dir, *flags, "--env_steps", 200)
    pretrained_iag = load_module(pretrained)
    shutil.rmtree(pretrained)
    run_cli("fit", "--run_dir", run_dir, "--env_steps", 300)
    iag = load_module(run_dir).iag
    torch.testing.assert_close(clone_state_dict(iag.frozen), clone_state_dict(pretrained_iag), rtol=0, atol=0)
    labels = iag.label_episode(make_episode(), seed=0)
    assert labels.shape == (6, 2 + 3)
    assert torch.equal(labels[:, :2], pretrained_iag.label_episode(make_episode(), seed=0))
    assert read_checkpoint(run_dir)["state_dict"]["distractor.rssm.from_action.weight"].shape[1] == 2 + 3
    iag.losses(make_batch()).objectives["loss"].backward()
    assert iag.fiad.from_actions.weight.grad[:, 2:4].any()  # The new IAG is conditioned on the frozen IAG's labels.


def test_tia_adversary_trains_on_same_sample_as_dissociation_loss(monkeypatch):
    module, features = make_module("TIA", adversary_updates=2), []
    module.configure_optimizers()
    compute_loss = module.adversary.head.compute_loss
    monkeypatch.setattr(
        module.adversary.head,
        "compute_loss",
        lambda feature, reward: features.append(feature) or compute_loss(feature, reward),
    )
    module.update(make_batch())
    assert len(features) == 3 and features[2].requires_grad
    torch.testing.assert_close(features[0], features[2])
