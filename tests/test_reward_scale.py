"""Training is invariant to the reward scale, and predictions keep the environment's units."""

import pytest
import torch
from helpers import make_batch, make_module, set_output

from lit_wm.networks.heads import RewardScale


@pytest.mark.parametrize(("reward", "expected"), [(0, 1), (0.01, 0.01), (1, 1), (-4, 1), (10, 1), (-1000, 100)])
def test_reward_scale_maps_largest_reward_between_1_and_10(reward, expected):
    scale = RewardScale()
    for values in ([reward, 0], [reward / 2]):
        scale.track_rewards(torch.tensor(values, dtype=torch.float32))
    scale.eval().track_rewards(torch.tensor([1e6]))
    assert scale().item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["Dreamer", "AD3", "TIA"])
@pytest.mark.parametrize("factors", [(1e2, 1e6), (1e-1, 1e-5)])
def test_updates_are_invariant_to_reward_scale(name, factors):
    metrics = []
    for factor in factors:
        module = make_module(name, normalise_rewards=True)
        module.configure_optimizers()
        for seed in range(2):
            batch = make_batch(seed=seed)
            module.update(batch | {"reward": factor * batch["reward"]})
        metrics.append(module.pop_metrics())
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-3, abs=1e-4)


def test_predict_returns_rewards_in_environment_units():
    module, batch = make_module("Dreamer", normalise_rewards=True), make_batch()
    module.reward_scale.track_rewards(torch.tensor([1000.0]))
    set_output(module.reward.mlp, [2.5])
    assert module.predict(batch["image"][:2, 0], batch["action"][:, 0])["reward"] == pytest.approx(250)
