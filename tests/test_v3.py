"""DreamerV3's components, against manual calculations and through the command line."""

import math

import pytest
import torch
from helpers import (
    TINY,
    TINY_V3,
    assert_same_run,
    clone_state_dict,
    make_batch,
    make_module,
    read_final_scalars,
    run_cli,
    set_output,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

from lit_wm.networks.actor_critic import ReturnScale, Temperature
from lit_wm.networks.actors import ClippedActor, DiscreteActor, SquashedActor
from lit_wm.networks.heads import TwoHotHead, symexp, symlog, to_two_hot
from lit_wm.networks.latent import CategoricalLatent, GaussianLatent, sample_gumbel_noise
from lit_wm.networks.model_losses import compute_kl_loss
from lit_wm.networks.rssm import step_normed_gru
from lit_wm.runs import load_module


def test_symlog_matches_manual_calculation():
    x = torch.tensor([1 - math.e**2, 0, math.e - 1])
    assert symlog(x).tolist() == pytest.approx([-2, 0, 1])
    zero = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(symexp(zero), zero)[0] == 1  # Every head initially predicts 0.


def test_to_two_hot_matches_manual_calculation():
    encoded = to_two_hot(torch.tensor([0.5, -2.0, 7.0]), torch.tensor([-2.0, 0.0, 2.0]))
    assert encoded.tolist() == [[0, 0.75, 0.25], [1, 0, 0], [0, 0, 1]]


@given(st.floats(-1e6, 1e6, width=32))
def test_two_hot_head_predicts_fitted_target(target):
    head, feature, target = TwoHotHead(1, 8, 1), torch.zeros(1, 1), torch.tensor([target])
    assert head(feature).item() == pytest.approx(0, abs=1e-5)
    assert head.compute_loss(feature, target).item() == pytest.approx(math.log(255), rel=1e-4)
    set_output(head.mlp, to_two_hot(symlog(target), torch.linspace(-20, 20, 255))[0].clamp(min=1e-30).log())
    assert head(feature).item() == pytest.approx(target.item(), rel=1e-4, abs=1e-4)


def test_categorical_kl_is_bounded_by_uniform_mix():
    first_class, second_class = torch.tensor([99.0, 0]), torch.tensor([0, 99.0])  # Probabilities: 0.995 and 0.005.
    latent = CategoricalLatent(2, 2)
    kl = latent.compute_kl(torch.cat([first_class, first_class]), torch.cat([second_class, first_class]))
    assert kl.item() == pytest.approx(0.99 * math.log(199), rel=1e-4)
    torch.manual_seed(0)
    samples = latent.sample(
        torch.cat([first_class, torch.zeros(2)]).expand(20_000, 4), latent.sample_noise(1, 20_000, "cpu")[0]
    )
    assert samples.mean(0).tolist() == pytest.approx([0.995, 0.005, 0.5, 0.5], rel=0.25)
    assert latent.sample(torch.cat([second_class, first_class]), None).tolist() == [0, 1, 1, 0]


def test_kl_loss_applies_balancing_and_free_nats():
    """With std 1, the two steps have KLs of 2 and 0.125. The first has a gradient of 2 with respect to the mean."""
    raw_unit_std = math.log(math.expm1(0.9))
    posterior = torch.tensor([[2.0, raw_unit_std], [0.5, raw_unit_std]], requires_grad=True)
    prior = torch.tensor([[0.0, raw_unit_std]] * 2, requires_grad=True)
    loss = compute_kl_loss(GaussianLatent(1), posterior, prior, free_nats=1, weight=0.1, prior_weight=0.5)
    loss.backward()
    assert loss.item() == pytest.approx(0.6 * (2 + 1) / 2)
    assert posterior.grad[:, 0].tolist() == pytest.approx([0.1, 0])
    assert prior.grad[:, 0].tolist() == pytest.approx([-0.5, 0])


def test_return_scale_tracks_percentile_range():
    scale, returns = ReturnScale(), torch.randperm(1001).float()  # The 5th to the 95th percentile is 900.
    assert [scale(returns).item() for _ in range(2)] == pytest.approx([9, 17.91])
    assert scale.eval()(1000 * returns).item() == pytest.approx(17.91)
    assert ReturnScale()(returns / 100).item() == 1


def test_normed_gru_matches_manual_calculation():
    # The gates (-1, 0, 1) are normalised to (-1.224, 0, 1.224).
    expected = 0.5 + (math.tanh(1.224 / (1 + math.exp(1.224))) - 0.5) / (1 + math.e)
    gates = torch.tensor([[-1.0, 0.0, 1.0]])
    assert step_normed_gru(gates / 2, gates / 2, torch.tensor([[0.5]])).item() == pytest.approx(expected, abs=1e-3)


def test_actor_loss_includes_entropy_bonus_and_return_scale():
    """Returns of 2 weighted 1 and 0.5, over a scale of 4. Two equally likely actions have an entropy of ln 2."""
    settings = {"horizon": 3, "discount": 0.5, "normalise_returns": True, "entropy_weight": 0.1, "reinforce": False}
    module = make_module("Dreamer", discrete=True, **settings).eval()
    behaviour = module.behaviour
    set_output(module.reward.mlp, [1.0])
    set_output(behaviour.critic.mlp, [2.0])
    set_output(behaviour.actor.mlp, [0.0])
    behaviour.return_scale.spread.fill_(4)
    assert module.evaluate_losses(make_batch())["actor_loss"] == pytest.approx(-0.75 * (0.5 + 0.1 * math.log(2)))


@pytest.mark.parametrize(("baseline", "actor_loss"), [(False, -2.0), (True, 1.0)])
def test_learn_at_start_losses_match_manual_calculation(baseline, actor_loss):
    """Reward 1, value 4, discount 0.5. The returns are 1 + 0.5 * 3 = 2.5 and 1 + 0.5 * 4 = 3, weighted 1 and 0.5."""
    settings = {"horizon": 2, "discount": 0.5, "return_lambda": 1.0, "learn_at_start": True}
    module = make_module("Dreamer", subtract_baseline=baseline, **settings)
    set_output(module.reward.mlp, [1.0]), set_output(module.behaviour.critic.mlp, [4.0])
    losses = module.evaluate_losses(make_batch())
    assert losses["actor_loss"] == pytest.approx(actor_loss)
    assert losses["critic_loss"] == pytest.approx((0.5 * 1.5**2 + 0.5 * 0.5 * 1**2) / 2)


def test_learn_at_start_uses_rewards_of_next_states():
    module, first_inputs = make_module("Dreamer", learn_at_start=True), {}
    for name, network in [("reward", module.reward), ("critic", module.behaviour.critic)]:
        network.register_forward_pre_hook(
            lambda _, inputs, name=name: first_inputs.update({name: inputs[0]} | first_inputs)
        )
    module.losses(make_batch())
    assert len(first_inputs["critic"]) == 4 + 1 and torch.equal(first_inputs["reward"], first_inputs["critic"][1:])


def test_temperature_rises_below_target_entropy_and_falls_above():
    temperature = Temperature(final=-1.0)
    assert temperature(torch.tensor(-5.0)).item() == pytest.approx(math.exp(0.02))
    assert temperature(torch.tensor(0.3)).item() == pytest.approx(math.exp(0.02 - 0.02 * 0.5), abs=1e-4)
    assert temperature.target.item() == pytest.approx(-1 + 0.8 * (1 - 1 / 5000) ** 2)
    assert temperature.eval()(torch.tensor(9.0)) == temperature(torch.tensor(-9.0))


def test_slow_critic_updates_at_its_rate_and_regularises_critic():
    module = make_module("Dreamer", horizon=2, discount=0.0, slow_critic_rate=0.25)
    critic, slow_critic = module.behaviour.critic, module.behaviour.slow_critic
    set_output(module.reward.mlp, [4.0]), set_output(critic.mlp, [4.0]), set_output(slow_critic.mlp, [0.0])
    assert module.losses(make_batch()).objectives["critic_loss"].item() == pytest.approx(0.5 * 3**2)
    assert slow_critic(torch.zeros(16)).item() == 1


@pytest.mark.parametrize("actor_class", [SquashedActor, ClippedActor, DiscreteActor])
def test_reinforce_raises_probability_of_rewarded_action(actor_class):
    torch.manual_seed(0)
    actor, feature = actor_class(1, 2, 8, 1), torch.zeros(256, 1)
    optimizer = torch.optim.Adam(actor.parameters(), 0.05)
    for _ in range(40):
        noise = actor.sample_noise(1, 256, "cpu")[0]
        reward = actor.sample(actor(feature), noise)[:, 1].detach()
        (-(reward - reward.mean()) * actor.compute_log_prob_and_entropy(actor(feature), noise)[0]).mean().backward()
        optimizer.step(), optimizer.zero_grad()
    assert actor.compute_mode(actor(feature))[0, 1] > 0.8


def test_clipped_actor_samples_bounded_normal():
    actor, noise = ClippedActor(1, 1, 8, 1), torch.tensor([[0.4], [9.0]])
    set_output(actor.mlp, [math.atanh(0.5), -2.0])  # The std is halfway from 0.1 to 1.
    assert actor.sample(actor(torch.zeros(2, 1)), noise)[:, 0].tolist() == pytest.approx([0.72, 1])
    assert actor.compute_log_prob_and_entropy(actor(torch.zeros(2, 1)), noise)[1][0].item() == pytest.approx(
        Normal(0, 0.55).entropy().item()
    )


def test_discrete_exploration_is_epsilon_greedy():
    torch.manual_seed(0)
    explored = DiscreteActor(1, 4, 8, 1).perturb_action(
        torch.eye(4)[[2] * 8000], 0.4, sample_gumbel_noise(8000, 4, device="cpu")
    )
    assert explored.mean(0).tolist() == pytest.approx([0.1, 0.1, 0.7, 0.1], abs=0.02)


@pytest.mark.parametrize("name", ["AD3 v3", "TIA v3", "IAG", "InverseDynamics"])
def test_evaluate_losses_preserves_module_state(name):
    module = make_module(name, **{"image_warm_up": 5} if "AD3" in name else {})
    module.configure_optimizers(), module.update(make_batch())
    before = clone_state_dict(module)
    assert all(map(math.isfinite, module.evaluate_losses(make_batch(seed=1)).values())) and module.training
    torch.testing.assert_close(clone_state_dict(module), before, rtol=0, atol=0)


@pytest.mark.slow
def test_v3_resumes_exactly_on_two_ranks(tmp_path):
    flags = [*TINY_V3, "--module", "TIA", "--trainer.devices", 2, "--trainer.callbacks+=spy_callbacks.SaveEachRank"]
    for name, steps in [("uninterrupted", 300), ("resumed", 100), ("resumed", 300)]:
        run_cli("fit", *flags, "--run_dir", tmp_path / name, "--env_steps", steps)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    first, second = (torch.load(tmp_path / "uninterrupted" / f"rank{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["behaviour.return_scale.spread"] > 0
    assert "train/adversary_loss" in read_final_scalars(tmp_path / "uninterrupted")


def test_scma_adapts_v3_agent_and_exports_its_policy(tmp_path):
    clean, adapted = tmp_path / "clean", tmp_path / "adapted"
    run_cli("fit", *TINY_V3, "--module", "Dreamer", "--data.distractors", "[]", "--run_dir", clean)
    run_cli("fit", *TINY, "--config", "v3", "--module", "SCMA", "--model.pretrained", clean, "--run_dir", adapted)
    run_cli("export", "--run_dir", adapted, "--part", "policy", "--out", tmp_path / "policy.pt2")
    inputs = make_batch()["image"][0], torch.zeros(5, 4 * 3 + 12), torch.zeros(5, 2)
    exported = torch.export.load(tmp_path / "policy.pt2").module()(*inputs)
    torch.testing.assert_close(exported, load_module(adapted).policy_runner.network(*inputs), rtol=1e-4, atol=1e-4)
    assert exported[0][:, :12].sum(1).tolist() == [4] * 5
