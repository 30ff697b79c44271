"""User-defined classes that implement the `Dynamics` protocol."""

from functools import partial

import pytest
import torch
from helpers import clone_state_dict, make_batch, make_module, read_checkpoint, run_cli, run_fit
from page_examples import TransformerDynamics
from torch import nn

from lit_wm import Dreamer, LitWMError, load_settings
from lit_wm.networks.dynamics import DynamicsSizes, make_state_space_model
from lit_wm.networks.latent import GaussianLatent
from lit_wm.networks.rssm import RSSM
from lit_wm.runs import load_module

SIZES = DynamicsSizes(action=1, embedding=1, stoch=1, stats=2, deter=1)
CLASS_SPEC = {"class_path": "page_examples.TransformerDynamics", "init_args": {"window": 2}}


class Accumulator(nn.Module):
    """The prior's mean is twice the state, and the posterior's mean is the embedding."""

    state_size = 1

    def __init__(self, sizes):
        super().__init__()

    def advance_state(self, state, stoch, action):
        return state + stoch + action

    def compute_prior(self, state):
        return (2 * state).expand(-1, 2)

    def compute_posterior(self, state, embedding):
        return embedding.expand(-1, 2)


class UnexpandedPrior(Accumulator):
    def compute_prior(self, state):
        return state


def save_checkpoint(module, path):
    module.on_save_checkpoint(checkpoint := {"state_dict": module.state_dict()})
    torch.save(checkpoint, path)


def test_adapter_matches_hand_computed_features():
    model = make_state_space_model(Accumulator, SIZES, GaussianLatent(1))
    embedding, action = torch.tensor([[10.0, 20, 30], [1, 2, 3]])[..., None, None]
    is_first, start = torch.tensor([[False], [False], [True]]), torch.tensor([[4.0, 5]])
    features, _ = model.observe(embedding, action, is_first, start, sample=False)
    assert features[:, 0].tolist() == [[10, 5 + 4 + 1], [20, 10 + 10 + 2], [30, 3]]
    assert model.filter_step(features[0], action[1], embedding[1], None).tolist() == [[20, 22]]
    assert model.predict_features(start, action[:2], sample=False)[:, 0].tolist() == [[20, 10], [64, 32]]
    assert model.compute_prior_feature(features)[:, 0].tolist() == [[20, 10], [44, 22], [6, 3]]


@pytest.mark.parametrize(("name", "bf16"), [("Dreamer", True), ("AD3 v3", False)])
def test_only_model_loss_trains_the_dynamics(name, bf16):
    module = make_module(name, dynamics=TransformerDynamics)
    module.bf16 = bf16
    with module.use_autocast():
        module.losses(make_batch()).objectives["actor_loss"].backward()
    assert all(parameter.grad is None for parameter in module.task.rssm.parameters())
    module.configure_optimizers()
    before = clone_state_dict(module.task.rssm)
    module.update(make_batch())
    assert not any(torch.equal(before[key], value) for key, value in module.task.rssm.state_dict().items())
    assert module.draw(make_batch(length=7))["open loop"].shape == (7, 5, 16, 16, 3)


@pytest.mark.parametrize("dynamics", [partial(TransformerDynamics, window=2), CLASS_SPEC])
def test_checkpoint_rebuilds_dynamics_with_its_settings(tmp_path, dynamics):
    module = make_module("Dreamer", dynamics=dynamics)
    assert module.settings["dynamics"] == CLASS_SPEC and module.task.feature_size == 4 + 32 * 3
    save_checkpoint(module, tmp_path / "a.ckpt")
    torch.testing.assert_close(Dreamer.load_from_checkpoint(tmp_path / "a.ckpt").state_dict(), module.state_dict())


def test_class_that_cannot_be_imported_must_be_passed_on_load(tmp_path):
    class LocalDynamics(TransformerDynamics):
        pass

    save_checkpoint(make_module("Dreamer", dynamics=LocalDynamics), path := tmp_path / "a.ckpt")
    with pytest.raises(LitWMError, match=r"Cannot import model\.dynamics .*LocalDynamics.*PATH, dynamics=\.\.\."):
        Dreamer.load_from_checkpoint(path)
    assert type(Dreamer.load_from_checkpoint(path, dynamics=LocalDynamics).task.rssm.dynamics) is LocalDynamics


@pytest.mark.parametrize(
    ("dynamics", "message"),
    [
        (nn.Identity, "Identity lacks advance_state, compute_posterior, compute_prior, state_size"),
        (Accumulator(SIZES), "must be the class Accumulator, not an instance"),
        (RSSM, "requires only the argument sizes"),
        (repr, r"must build a torch\.nn\.Module, not str"),
        (RSSM(3, 5, 6, GaussianLatent(3)), r"\(action_size, embedding_size\) = .*, not \(3, 5\)"),
        ("no_such_module.Dynamics", "no_such_module"),
        (CLASS_SPEC | {"init_args": {"depth": 2}}, "depth"),
    ],
)
def test_invalid_dynamics_raise(dynamics, message):
    with pytest.raises(LitWMError, match=message):
        make_module("Dreamer", dynamics=dynamics)


def test_prior_of_wrong_shape_raises():
    with pytest.raises(LitWMError, match=r"UnexpandedPrior\.compute_prior must return the shape \[2, 2\]"):
        make_state_space_model(UnexpandedPrior, SIZES, GaussianLatent(1))


def test_commands_accept_dynamics_by_class_path(tmp_path):
    flags = ["--model.dynamics", CLASS_SPEC["class_path"], "--model.dynamics.window", 2, "--data.distractors", "[]"]
    run_fit(run_dir := tmp_path / "run", "--module", "Dreamer", "--env_steps", 200, *flags)
    run_cli("fit", "--run_dir", run_dir, "--env_steps", 300)
    assert read_checkpoint(run_dir)["trained_steps"] == 300
    run_cli("test", "--run_dir", run_dir)
    run_cli("export", "--run_dir", run_dir, "--out", tmp_path / "policy.pt2")
    module = load_module(run_dir)
    inputs = make_batch()["image"][0], torch.ones(5, 4 + 32 * 3), torch.zeros(5, 2)
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    torch.testing.assert_close(exported(*inputs), module.eval().make_policy_network()(*inputs))
    Dreamer(module.env, **load_settings(run_dir / "config.yaml")["model"]).load_state_dict(module.state_dict())
    run_fit(tmp_path / "scma", "--module", "SCMA", "--model.pretrained", run_dir, "--env_steps", 200)
    assert load_module(tmp_path / "scma").agent.task.feature_size == 4 + 32 * 3
