"""Regression test of losses and gradient norms. Run this file to regenerate pinned_losses.json."""

import json

import pytest
import torch
from helpers import ROOT, make_batch, make_module

from lit_wm.envs import EnvSpec
from lit_wm.modules import SCMA, Dreamer
from lit_wm.settings.constructors import find_module

PINNED_PATH = ROOT / "tests" / "pinned_losses.json"
NAMES = ["Dreamer", "Dreamer v3", "AD3", "AD3 v3", "TIA", "IAG", "InverseDynamics", "SCMA"]
NAMES += [f"{name} default" for name in ("Dreamer", "AD3", "TIA", "IAG", "InverseDynamics", "SCMA")]
SCMA_SETTINGS = {"width": 4, "blocks": 1, "self_consistency_weight": 1, "noisy_weight": 5, "reward_weight": 160}
SCMA_SETTINGS |= {"kl_weight": 8, "inverse_dynamics_weight": 160, "anchor_weight": 1}
SCMA_SETTINGS |= {"transplant_weight": 0, "embedding_weight": 0, "memory": False}


def make_default_module(name, batch):
    if name != "SCMA":
        return find_module(name)(EnvSpec(64, 2))
    return SCMA(Dreamer(EnvSpec(64, 2)), [{key: batch[key][:, 0].numpy() for key in ("image", "action")}])


def compute_losses(name):
    torch.manual_seed(0)
    batch = make_batch()
    if name.endswith(" default"):
        batch = make_batch(image_size=64) | {"implicit_action": torch.rand(4, 5, 12)}
        module = make_default_module(name.split()[0], batch)
    elif name == "SCMA":
        module = SCMA.from_run(ROOT / "tests" / "released" / "scma" / "pretrained", **SCMA_SETTINGS)
    else:
        module = make_module(name, terminates=True)
    torch.manual_seed(1)
    objectives, metrics = module.losses(batch)
    sum(objectives.values()).backward()
    gradient_norm = torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]).norm()
    return {key: value.item() for key, value in (objectives | metrics | {"gradient": gradient_norm}).items()}


@pytest.mark.parametrize("name", NAMES)
def test_losses_and_gradient_norm_match_pinned_values(name):
    expected, actual = json.loads(PINNED_PATH.read_text())[name], compute_losses(name)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=2e-4, abs=1e-6)


if __name__ == "__main__":
    PINNED_PATH.write_text(json.dumps({name: compute_losses(name) for name in NAMES}, indent=1) + "\n")
