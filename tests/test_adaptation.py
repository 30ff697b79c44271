"""SCMA adaptation to a distractor that the warm start does not cover, and the wrappers and exports of the result."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import read_checkpoint, read_final_scalars, run_cli

from lit_wm.envs import EnvConfig, make_env
from lit_wm.runs import load_module
from lit_wm.wrappers import Denoise

pytestmark = [pytest.mark.xdist_group("adaptation"), pytest.mark.slow]
CLEAN, DECOY = (
    EnvConfig("synthetic_reach", image_size=16),
    EnvConfig("synthetic_reach", ("decoy.Decoy",), image_size=16),
)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("clean")
    run_cli(
        "fit", "--config", "ad3_synthetic_as", "--module", "Dreamer", "--data.distractors", "[]", "--run_dir", run_dir
    )
    return run_dir


def run_adaptation(pretrained, run_dir, *flags):
    flags = ["--model.pretrained", pretrained, "--data.distractors", *DECOY.distractors, "--run_dir", run_dir, *flags]
    run_cli("fit", "--config", "scma_synthetic", *flags)
    return run_dir


@pytest.fixture(scope="module")
def adapted(pretrained, tmp_path_factory):
    return run_adaptation(pretrained, tmp_path_factory.mktemp("adapted"))


@pytest.mark.parametrize("with_reward", [True, False])
def test_adaptation_recovers_return_that_warm_start_does_not(pretrained, adapted, tmp_path, with_reward):
    run_dir = adapted if with_reward else run_adaptation(pretrained, tmp_path, "--model.reward_weight", 0)
    clean_return, scores = read_final_scalars(pretrained)["eval/return"], read_final_scalars(run_dir)
    assert clean_return > 35
    assert max(scores["eval/return_unadapted"], scores["eval/return_warm_start"]) < 0.3 * clean_return
    assert scores["eval/return"] > 0.8 * clean_return
    assert scores["denoising/error"] < 0.4 * scores["denoising/error_warm_start"]
    agent_state = {
        key.removeprefix("agent."): value
        for key, value in read_checkpoint(run_dir)["state_dict"].items()
        if key.startswith("agent.")
    }
    torch.testing.assert_close(agent_state, dict(read_checkpoint(pretrained)["state_dict"]), rtol=0, atol=0)


def compute_mean_return(env, policy, episode_count=10):
    total_reward = 0
    for seed in range(episode_count):
        (image, _), truncated = env.reset(seed=seed), False
        while not truncated:
            image, reward, _, truncated, _ = env.step(policy(image))
            total_reward += reward
    return total_reward / episode_count


def assert_wrapper_restores_return(adapted, policy, wrap_env):
    clean_return = compute_mean_return(wrap_env(make_env(CLEAN)), policy)
    assert clean_return > 30 and compute_mean_return(wrap_env(make_env(DECOY)), policy) < 0.5 * clean_return
    assert compute_mean_return(Denoise(wrap_env(make_env(DECOY)), adapted), policy) > 0.8 * clean_return


def test_denoise_wrapper_restores_return_of_scripted_policy_on_stacked_frames(adapted):
    def select_action(stack):
        weight = np.maximum(stack[-1, ..., 0] - 80.0, 0) + 1e-9
        row, column = (np.indices(weight.shape) * weight).sum((1, 2)) / weight.sum()
        return np.clip([7.5 - column, 11.5 - row], -1, 1)

    assert_wrapper_restores_return(adapted, select_action, lambda env: gym.wrappers.FrameStackObservation(env, 3))


def test_denoise_wrapper_restores_return_of_stable_baselines_policy(adapted):
    from stable_baselines3 import PPO

    agent = PPO(
        "MlpPolicy", make_env(CLEAN), n_steps=1000, batch_size=100, gamma=0.8, learning_rate=1e-3, seed=0
    ).learn(40_000)
    assert_wrapper_restores_return(adapted, lambda image: agent.predict(image, deterministic=True)[0], lambda env: env)


WITHOUT_LIT_WM = """
import sys, torch
sys.modules.update(lit_wm=None, lightning=None, einops=None)
program = torch.export.load(sys.argv[1]).module()
torch.save(program(*torch.load(sys.argv[2])), sys.argv[2])
"""


@pytest.mark.parametrize(
    ("run_fixture", "part"), [("adapted", "denoiser"), ("adapted", "policy"), ("finished_run", "policy")]
)
def test_export_outputs_match_original_network(request, tmp_path, run_fixture, part):
    run_dir = request.getfixturevalue(run_fixture)
    runner, env = load_module(run_dir).policy_runner, make_env(DECOY)
    inputs = [torch.from_numpy(np.stack([env.reset(seed=seed)[0] for seed in range(3)]))]
    inputs += [torch.rand(3, runner.network.rssm.feature_size), torch.rand(3, 2)] if part == "policy" else []
    with torch.no_grad():
        expected = runner.network(*inputs) if part == "policy" else (runner.denoise(*inputs),)
    tolerance = {"rtol": 0, "atol": 1e-4 if part == "policy" else 1}
    for name in ("out.pt2", "out.onnx"):
        run_cli("export", "--run_dir", run_dir, "--out", tmp_path / name, "--part", part)

    torch.save([tensor[:1] for tensor in inputs], tmp_path / "io.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_LIT_WM, "out.pt2", "io.pt"], cwd=tmp_path, check=True)
    outputs = torch.load(tmp_path / "io.pt")
    torch.testing.assert_close(outputs if part == "policy" else (outputs,), [e[:1] for e in expected], **tolerance)

    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    outputs = session.run(
        None, {name: x.numpy() for name, x in zip(("image", "feature", "action"), inputs, strict=False)}
    )
    torch.testing.assert_close([torch.from_numpy(output) for output in outputs], expected, **tolerance)
    assert json.loads(session.get_modelmeta().custom_metadata_map["lit_wm.json"])["format_version"] == 3


def test_exported_policy_reaches_return_of_original(adapted, tmp_path):
    run_cli("export", "--run_dir", adapted, "--out", tmp_path / "policy.pt2", "--part", "policy")
    policy, rewards, env = torch.export.load(tmp_path / "policy.pt2").module(), [], make_env(DECOY)
    for seed in range(10):
        (image, _), feature, action, truncated = env.reset(seed=seed), torch.zeros(1, 56), torch.zeros(1, 2), False
        while not truncated:
            feature, action = policy(torch.from_numpy(image)[None], feature, action)
            image, reward, _, truncated, _ = env.step(action[0].detach().numpy())
            rewards.append(reward)
    assert sum(rewards) / 10 > 0.9 * read_final_scalars(adapted)["eval/return"]
