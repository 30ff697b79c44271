import numpy as np
import pytest
import torch
from helpers import clone_state_dict, make_batch, make_module, read_scalar_curves, run_fit

from lit_wm.modules import IAGSettings

CONTAINERS = ("behaviour", "task", "distractor", "iag")
DREAMER_NETWORKS = {"task.encoder", "task.rssm", "task.decoder", "reward", "continuation"}
TWO_BRANCH_NETWORKS = DREAMER_NETWORKS | {"distractor.encoder", "distractor.rssm", "distractor.decoder", "mixer"}


def find_networks_with_gradients(module):
    """Return the names of the networks in `module` that have a non-zero gradient."""
    paths = [name.split(".") for name, p in module.named_parameters() if p.grad is not None and p.grad.any()]
    return {".".join(segments[: 2 if segments[0] in CONTAINERS else 1]) for segments in paths}


@pytest.mark.parametrize(
    ("name", "loss", "networks"),
    [
        ("Dreamer", "model_loss", DREAMER_NETWORKS),
        ("Dreamer", "actor_loss", {"behaviour.actor"}),
        ("Dreamer", "critic_loss", {"behaviour.critic"}),
        ("AD3", "model_loss", TWO_BRANCH_NETWORKS | {"inverse_dynamics", "distractor_inverse"}),
        ("TIA", "model_loss", TWO_BRANCH_NETWORKS | {"solo_decoder"}),
        ("AD3", "actor_loss", {"behaviour.actor"}),
        ("AD3", "critic_loss", {"behaviour.critic"}),
    ],
)
def test_each_loss_backpropagates_only_to_its_networks(name, loss, networks):
    module = make_module(name, terminates=True)
    module.losses(make_batch()).objectives[loss].backward()
    assert find_networks_with_gradients(module) == networks


@pytest.mark.parametrize(
    ("loss", "networks"),
    [
        ("cycle_loss", {"projection"}),
        ("difference_loss", {"difference_fiad", "difference_decoder"}),
        ("image_loss", {"image_decoder"}),
    ],
)
def test_each_iag_loss_backpropagates_to_shared_networks_and_its_head(loss, networks):
    module = make_module("IAG")
    module.losses(make_batch()).metrics[loss].backward()
    assert find_networks_with_gradients(module) == {"encoder", "taid", "fiad"} | networks


def test_world_model_and_iag_updates_each_change_exactly_their_tensors():
    module = make_module("AD3", terminates=True)
    module.configure_optimizers()
    for learner, in_iag in [(module, False), (module.labeller, True)]:
        before = clone_state_dict(module)
        learner.update(make_batch())
        changed = {name for name, tensor in module.state_dict().items() if not torch.equal(tensor, before[name])}
        assert changed == {name for name in before if name.startswith("iag.") == in_iag}


def test_zero_weight_disables_inverse_dynamics_loss():
    assert "inverse_dynamics_loss" not in make_module("AD3", inverse_dynamics_weight=0).losses(make_batch()).metrics


def test_implicit_actions_affect_only_distractor_branch():
    module, batch, results = make_module("AD3"), make_batch(), []
    for labels in (batch["implicit_action"], 1 - batch["implicit_action"]):
        torch.manual_seed(0)
        objectives, metrics = module.losses(batch | {"implicit_action": labels})
        results.append(objectives | metrics)
    changed = {name for name in results[0] if results[0][name] != results[1][name]}
    assert changed == {"model_loss", "image_loss", "distractor_inverse_loss", "kl_distractor", "kl_distractor_loss"}


@pytest.mark.parametrize(("key", "rows"), [("image", [3, 4]), ("action", [3])])
def test_label_episode_aligns_label_with_transition_target_row(key, rows):
    iag, outputs = make_module("IAG"), []
    iag.taid.register_forward_hook(lambda module, inputs, logits: outputs.append(logits))
    episode, other = ({k: v[:, 0] for k, v in make_batch(length=6, seed=seed).items()} for seed in (0, 1))
    before, labels = clone_state_dict(iag), iag.label_episode(episode, seed=0)
    assert labels.sum(1).tolist() == [0, 3, 3, 3, 3, 3]
    assert torch.equal(labels, iag.label_episode(episode, seed=0))
    episode[key][3] = other[key][3]
    iag.label_episode(episode, seed=0)
    assert [1 + row for row in range(5) if not torch.equal(outputs[0][row], outputs[2][row])] == rows
    assert iag.training
    torch.testing.assert_close(clone_state_dict(iag), before, rtol=0, atol=0)


def test_iag_losses_ignore_frames_after_episode_boundary():
    iag = make_module("IAG", iag=IAGSettings(networks="residual", channels=8, projection_size=16, augment=False)).eval()
    batch, results = make_batch(), []
    batch["is_first"][2] = True
    for fill in (0, 255):
        batch["image"][2:] = fill
        torch.manual_seed(0)
        results.append(iag.losses(batch).metrics)
    torch.testing.assert_close(*results)


def test_open_loop_prediction_ignores_frames_after_context():
    module, batch, images = make_module("Dreamer"), make_batch(length=6), []
    for fill in (0, 255):
        batch["image"][2:] = fill
        for context in (2, None):
            torch.manual_seed(0)
            images.append(module.reconstruct_batch(batch, context).images["joint"])
    assert torch.equal(images[0], images[2]) and not torch.equal(images[1], images[3])


def test_policy_matches_training_filter_and_starts_from_zero_state(monkeypatch):
    module, frames = make_module("Dreamer"), make_batch()["image"]
    monkeypatch.setattr(torch, "randn", lambda *shape, device: torch.zeros(shape))
    for _ in range(2):
        policy = module.policy(5, explore=True)
        actions = torch.from_numpy(np.stack([policy(frame.numpy()) for frame in frames]))
        previous = torch.cat([torch.zeros(1, 5, 2), actions[:-1]])
        features = module.task.observe(frames, previous, torch.zeros(4, 5, dtype=torch.bool)).feature
        expected = module.behaviour.actor.sample(module.behaviour.actor(features), torch.zeros(()))
        torch.testing.assert_close(actions, expected)


def test_observe_carries_state_only_for_chained_sequences(monkeypatch):
    branch, batch = make_module("Dreamer").task, make_batch(length=6)
    monkeypatch.setattr(torch, "randn", lambda *shape, device: torch.zeros(shape))

    def compute_features(rows, continues=None):
        return branch.observe(*(batch[key][rows] for key in ("image", "action", "is_first")), continues).feature

    continues = torch.tensor([[True, True, False, True, False]])
    compute_features(slice(3), torch.zeros_like(continues))
    with torch.no_grad():
        compute_features(slice(3, 6), continues)  # A no-grad call must not advance the stored state.
    expected = torch.where(continues[..., None], compute_features(slice(6))[3:], compute_features(slice(3, 6)))
    torch.testing.assert_close(compute_features(slice(3, 6), continues), expected)


def test_patch_encoder_mean_frame_tracks_only_training_frames():
    module = make_module("Dreamer", vision="patches")
    module.configure_optimizers()
    for grey in (51, 153):
        module.update(make_batch() | {"image": torch.full((4, 5, 16, 16, 3), grey, dtype=torch.uint8)})
    module.evaluate_losses(make_batch()), module.policy(5, explore=True)(make_batch()["image"][0].numpy())
    torch.testing.assert_close(module.task.encoder.mean_frame, torch.full((16, 16, 3), 0.4 - 0.5))


def test_imagine_last_selects_start_states():
    module, actor_inputs = make_module("Dreamer", imagine_last=2), []
    module.behaviour.actor.register_forward_pre_hook(lambda actor, inputs: actor_inputs.append(inputs[0]))
    torch.manual_seed(0)
    module.losses(batch := make_batch())
    torch.manual_seed(0)
    features = module.task.observe(batch["image"], batch["action"], batch["is_first"]).feature
    torch.testing.assert_close(actor_inputs[0], features[2:].flatten(0, 1))


def test_iag_codes_ignore_action_when_agent_action_is_false():
    settings = IAGSettings(networks="residual", channels=8, projection_size=16, agent_action=False)
    iag, codes = make_module("IAG", iag=settings), []
    iag.taid.register_forward_hook(lambda module, inputs, logits: codes.append(logits))
    for action in (make_batch()["action"], make_batch(seed=1)["action"]):
        assert "independence_loss" not in iag.losses(make_batch() | {"action": action}).metrics
    assert torch.equal(*codes)


def test_scale_learning_rates_scales_step_and_preserves_optimizer_lr():
    step_sizes = []
    for factor in (1, 0.25):
        module = make_module("Dreamer")
        (optimizer,), before = module.configure_optimizers(), module.reward.mlp.layers[0].weight.clone()
        module.scale_learning_rates(factor)
        module.update(make_batch())
        step_sizes.append((module.reward.mlp.layers[0].weight - before).abs().max().item())
        assert optimizer.param_groups[0]["lr"] == module.model_lr
    assert step_sizes == pytest.approx([module.model_lr, module.model_lr / 4], rel=1e-3)


def test_learning_rates_decrease_only_after_cool_after(finished_run, tmp_path):
    run_fit(tmp_path, "--model.cool_after", 200)
    reduced_lr, constant_lr = (read_scalar_curves(run_dir)["train/model_loss"] for run_dir in (tmp_path, finished_run))
    assert reduced_lr[:2] == constant_lr[:2] and reduced_lr[2] != constant_lr[2]


def compute_pixel_objective(name, size, levels, **settings):
    """Return the weighted `image_loss` plus `still_loss`, for zero decoder outputs and frames of the grey `levels`."""
    module, batch = make_module(name, image_size=size, **settings), make_batch(len(levels), 2, size)
    batch["image"] = torch.tensor(levels).view(-1, 1, 1, 1, 1).expand(batch["image"].shape)
    for branch in [module.task, *([module.distractor] if name == "AD3" else [])]:
        branch.decoder.register_forward_hook(lambda module, inputs, image: 0 * image)
    terms = module.losses(batch).metrics
    return sum(module.loss_weights[name] * terms[name].item() for name in ("image_loss", "still_loss") if name in terms)


@pytest.mark.parametrize("size", [16, 32])
def test_reference_size_makes_pixel_loss_independent_of_frame_size(size):
    for reference_size, expected in [(64, 0.005 * 64 * 64 * 3), (None, 0.015 * size**2)]:
        objective = compute_pixel_objective("Dreamer", size, [0.1, 0.1], reference_size=reference_size)
        assert objective == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("levels", "factor"), [([0.1, 0.1], 0.25), ([0.1, -0.1], 1)])
def test_still_weight_applies_only_to_time_constant_error(levels, factor):
    objective = compute_pixel_objective("AD3", 16, levels, still_weight=0.25, distractor_input="none")
    assert objective == pytest.approx(factor * 0.005 * 16 * 16 * 3, rel=1e-4)


def test_distractor_scale_reduces_branch_sizes():
    module = make_module("AD3", distractor_scale=0.5)
    assert (module.task.rssm.sizes, module.distractor.rssm.sizes) == ((4, 12), (2, 6))
    assert module.losses(make_batch()).objectives["model_loss"].isfinite()
