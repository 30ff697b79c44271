import math

import pytest
import torch
import torch.nn.functional as F
from helpers import make_batch, make_module, set_output
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from lit_wm.networks.actor_critic import compute_lambda_returns
from lit_wm.networks.actors import RAW_INITIAL_STD, SquashedActor
from lit_wm.networks.augment import augment_images
from lit_wm.networks.bottlenecks import Categorical
from lit_wm.networks.conv import Decoder, Encoder
from lit_wm.networks.iag_losses import compute_cross_covariance_loss, compute_difference_targets, compute_pixel_loss
from lit_wm.networks.latent import GaussianLatent, sample_gumbel_noise
from lit_wm.networks.patches import PatchDecoder, PatchEncoder


def to_raw_std(std, floor=0.1):
    return math.log(math.expm1(std - floor))


def test_lambda_returns_match_hand_computed_values():
    reward, value = torch.tensor([1.0, 2.0]), torch.tensor([99.0, 10.0, 20.0])
    # 2 + 0.9 * 20 = 20, then 1 + 0.9 * (0.75 * 10 + 0.25 * 20) = 12.25
    assert compute_lambda_returns(reward, value, torch.tensor([0.9, 0.9]), 0.25).tolist() == pytest.approx([12.25, 20])
    # The second state is terminal: 2, then 1 + 0.9 * (0.75 * 10 + 0.25 * 2) = 8.2
    assert compute_lambda_returns(reward, value, torch.tensor([0.9, 0.0]), 0.25).tolist() == pytest.approx([8.2, 2])


@given(st.integers(1, 14), st.floats(0, 1), st.floats(0, 1))
def test_lambda_return_is_weighted_sum_of_n_step_returns(steps, discount, lambda_):
    reward, value = torch.rand(2, steps + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(steps))
    n_step = [sum(discount**k * reward[k] for k in range(n)) + discount**n * value[n] for n in range(1, steps + 1)]
    expected = sum((1 - lambda_) * lambda_**n * n_step[n] for n in range(steps - 1))
    expected += lambda_ ** (steps - 1) * n_step[-1]
    discounts = torch.full((steps,), discount, dtype=torch.float64)
    assert compute_lambda_returns(reward, value, discounts, lambda_)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terminates", "batch_discount", "actor_loss"), [(False, 1, -1.5), (True, 1, -0.875), (True, 0, 0)]
)
def test_actor_loss_matches_hand_computed_value(terminates, batch_discount, actor_loss):
    """Reward 1, value 2 and horizon 3. At discount 0.5 the returns are 2, 2, weighted 1, 0.5.

    At continuation 0.5 they are 1 + 0.25 * 1.5 = 1.375 and 1.5, weighted 1, 0.25.
    """
    module = make_module("Dreamer", terminates, horizon=3, discount=0.5, return_lambda=1.0)
    set_output(module.reward.mlp, [1.0]), set_output(module.behaviour.critic.mlp, [2.0])
    if terminates:
        set_output(module.continuation.mlp, [0.0])
    batch = make_batch()
    batch["discount"].fill_(batch_discount)
    assert module.losses(batch).objectives["actor_loss"].item() == pytest.approx(actor_loss)


def test_gaussian_kl_matches_hand_computed_value():
    posterior = torch.tensor([1.0, 0.0, to_raw_std(1), to_raw_std(3)])
    prior = torch.tensor([0.0, 0.0, to_raw_std(2), to_raw_std(3)])
    assert GaussianLatent(2).compute_kl(posterior, prior).item() == pytest.approx(math.log(2) + (1 + 1) / 8 - 0.5)


@given(st.lists(st.floats(-5, 5), min_size=8, max_size=8))
def test_gaussian_kl_matches_torch(values):
    stats = torch.tensor(values).view(2, 4)
    expected = kl_divergence(*(Normal(row[:2], F.softplus(row[2:]) + 0.1) for row in stats)).sum()
    assert GaussianLatent(2).compute_kl(*stats).item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(("free_nats", "task", "distractor"), [(0, 2, 8), (3, 3, 8), (10, 10, 10)])
def test_free_nats_applies_to_each_branch_separately(free_nats, task, distractor):
    module = make_module("AD3", free_nats=free_nats, kl_weight=0.5, reward_weight=2.0)
    for branch, distance in [(module.task, 1.0), (module.distractor, 2.0)]:  # KL = 4 * distance^2 / 2
        set_output(branch.rssm.prior, [0.0] * 4 + [to_raw_std(1)] * 4)
        with torch.no_grad():
            branch.rssm.posterior.weight.zero_()
            branch.rssm.posterior.bias.copy_(torch.tensor([distance] * 4 + [to_raw_std(1)] * 4))
    objectives, terms = module.losses(make_batch())
    assert [terms["kl_task"].item(), terms["kl_distractor"].item()] == pytest.approx([2, 8])
    predictions = terms["image_loss"] + 2 * terms["reward_loss"] + 10 * terms["inverse_dynamics_loss"]
    predictions += 3 * terms["distractor_inverse_loss"] + 0.01 * terms["range_loss"]
    assert (objectives["model_loss"] - predictions).item() == pytest.approx(0.5 * (task + distractor), abs=1e-4)
    objectives["model_loss"].backward()
    assert module.task.rssm.prior.layers[-1].bias.grad.any() == (free_nats < 2)


def test_image_loss_is_summed_over_pixels():
    module, batch = make_module("Dreamer"), make_batch()
    torch.nn.init.zeros_(module.task.decoder.last.weight)
    batch["image"].fill_(255)
    assert module.losses(batch).metrics["image_loss"].item() == pytest.approx(0.5 * 0.25 * 16 * 16 * 3)


def test_rssm_scan_matches_reference_loop_in_values_and_gradients():
    rssm = make_module("Dreamer").task.rssm
    embedding, action = (torch.randn(5, 3, rssm.from_embedding.in_features, requires_grad=True), torch.randn(5, 3, 2))
    is_first = torch.zeros(5, 3, dtype=torch.bool)
    is_first[2, 1] = True

    def run_reference_loop():
        stoch, deter, features = torch.zeros(3, 4), torch.zeros(3, 12), []
        for t, noise in enumerate(torch.randn(5, 3, 4)):
            stoch, deter = stoch * ~is_first[t, :, None], deter * ~is_first[t, :, None]
            gates = (rssm.input_gates.weight, rssm.state_gates.weight, rssm.input_gates.bias, rssm.state_gates.bias)
            deter = torch.gru_cell(F.elu(rssm.from_stoch(stoch) + rssm.from_action(action[t])), deter, *gates)
            mean, std = rssm.posterior(F.elu(rssm.from_deter(deter) + rssm.from_embedding(embedding[t]))).chunk(2, -1)
            stoch = mean + (F.softplus(std) + 0.1) * noise
            features.append(torch.cat([stoch, deter], -1))
        return torch.stack(features)

    results = []
    for compute_features in (run_reference_loop, lambda: rssm.observe(embedding, action, is_first)[0]):
        torch.manual_seed(1)
        features = compute_features()
        inputs = [embedding, *(p for name, p in rssm.named_parameters() if not name.startswith("prior"))]
        results.append([features, *torch.autograd.grad((features**2).sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_rssm_prior_and_posterior_share_deterministic_transition():
    rssm = make_module("Dreamer").task.rssm
    start, action = torch.randn(3, 16), torch.randn(1, 3, 2)
    embedding = torch.randn(1, 3, rssm.from_embedding.in_features)
    observed = rssm.filter_step(start, action[0], embedding[0], None)
    torch.testing.assert_close(observed[..., 4:], rssm.predict_features(start, action)[0, :, 4:])


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_networks_support_each_standard_frame_size(size):
    for encoder in (Encoder((size, size), 4), PatchEncoder((size, size), 4)):
        assert encoder(torch.zeros(2, 1, size, size, 3)).shape == (2, 1, encoder.embedding_size)
    for decoder in (Decoder, PatchDecoder):
        assert decoder(7, (size, size), 4, 6)(torch.zeros(2, 1, 7)).shape == (2, 1, size, size, 6)
    assert make_module("IAG", image_size=size).losses(make_batch(2, 2, size)).objectives["loss"].isfinite()


def test_encoder_first_layer_equals_strided_convolution():
    encoder, pixels = Encoder((16, 16), 4), torch.randn(2, 16, 16, 3)
    kernel = encoder.first.weight.view(4, 2, 2, 3, 2, 2).permute(0, 3, 4, 1, 5, 2).reshape(4, 3, 4, 4)
    first = F.relu(F.conv2d(pixels.permute(0, 3, 1, 2), kernel, encoder.first.bias, stride=2))
    torch.testing.assert_close(encoder(pixels), F.relu(encoder.rest[0](first)).permute(0, 2, 3, 1).flatten(1))


def test_evaluation_action_is_mode_not_squashed_mean():
    torch.manual_seed(0)
    actor = SquashedActor(3, 1, 8, 1)
    set_output(actor.mlp, [5 * math.atanh(0.5 / 5), to_raw_std(0.5, 1e-4) - RAW_INITIAL_STD])
    # For mean 0.5 and std 0.5 the density peaks where u = 0.5 + 0.5 tanh(u), at u = 0.844.
    for action in (actor.select_evaluation_action, actor.compute_mode):
        assert action(actor(torch.zeros(50, 3))).mean().item() == pytest.approx(math.tanh(0.844), abs=0.01)


def test_difference_targets_are_split_by_sign_before_pooling():
    before, after = torch.zeros(1, 1, 2, 2), torch.zeros(1, 1, 2, 2)
    after[0, 0, 0, 0], before[0, 0, 1, 1] = 0.25, 0.75
    coarse, fine = compute_difference_targets(before, after, 2)
    assert coarse.flatten().tolist() == [0.25, 0.75]
    assert fine.flatten().tolist() == [0.25, 0, 0, 0, 0, 0, 0, 0.75]


def test_iag_pixel_loss_is_zero_for_exact_prediction():
    target = torch.tensor([0.25, 0.5]).view(1, 2, 1, 1)
    assert compute_pixel_loss(target.logit(), target).item() == pytest.approx(0, abs=1e-6)
    assert compute_pixel_loss(torch.zeros(1, 2, 1, 1), torch.ones(1, 2, 1, 1)).item() == pytest.approx(2 * math.log(2))


def test_implicit_actions_are_one_hot_samples_with_straight_through_gradients():
    torch.manual_seed(0)
    logits = torch.tensor([[0.2, 0.8], [0.5, 0.5]]).log().requires_grad_()
    samples = Categorical(2)(logits.flatten().expand(4000, 4), sample_gumbel_noise(4000, 4, device="cpu")).value
    assert set(samples.unique().tolist()) == {0, 1} and (samples.sum(1) == 2).all()
    assert samples.mean(0).tolist() == pytest.approx([0.2, 0.8, 0.5, 0.5], abs=0.03)
    samples[0, 0].backward()
    assert logits.grad.flatten().tolist() == pytest.approx([0.16, -0.16, 0, 0])


def test_cross_covariance_loss_matches_hand_computed_value_and_is_unbiased():
    # The standardised action is +-0.866, so each product of two different rows is (0.5 * 0.866)^2.
    action = torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
    assert compute_cross_covariance_loss((action > 0).float(), action).item() == pytest.approx(0.1875, rel=0.01)
    torch.manual_seed(0)
    independent_losses = [compute_cross_covariance_loss(torch.rand(8, 4), torch.rand(8, 2)) for _ in range(2000)]
    assert torch.stack(independent_losses).mean().abs() < 0.015  # The biased estimate would be 0.08.


def test_augmentation_shifts_each_frame_by_up_to_four_pixels():
    torch.manual_seed(0)
    images = torch.zeros(300, 64, 64, 1)
    images[:, 30, 30] = 1
    augmented = augment_images(images)
    _, rows, columns, _ = augmented.nonzero().T
    assert set(rows.tolist()) == set(columns.tolist()) == set(range(26, 35))
    assert augmented[augmented > 0].aminmax() == pytest.approx((0.9, 1.1))
