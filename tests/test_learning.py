"""AD3 and Dreamer learn synthetic_reach, whose twin looks identical to the agent. Dreamer also learns walker_walk."""

import json

import pytest
from helpers import V3 as V3_SETTINGS
from helpers import read_final_scalars, read_scalar_curves, run_cli

V3_KEYS = ("normed_layers", "two_hot", "actor", "prior_kl_weight", "entropy_weight", "target_entropy")
V3_KEYS += ("normalise_returns", "slow_critic_rate", "exploration_noise", "learn_at_start", "subtract_baseline")
V3_FLAGS = ["--model.stoch_classes", 8, "--model.mlp_depth", 2]
V3_FLAGS += [argument for name in V3_KEYS for argument in (f"--model.{name}", json.dumps(V3_SETTINGS[name]).strip('"'))]


def fit_synthetic(run_dir, *flags):
    run_cli("fit", "--config", "ad3_synthetic_as", "--run_dir", run_dir, *flags)
    return run_dir


def assert_learnt(run_dir):
    """The optimal return is about 44. Zero actions give about the same return as random ones."""
    random_return = read_scalar_curves(run_dir)["train/return"][0][1]
    assert random_return < 14 and read_final_scalars(run_dir)["eval/return"] > 35


@pytest.fixture(
    scope="module",
    params=[
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["--seed_everything", 1], marks=pytest.mark.slow),
        pytest.param([*V3_FLAGS, "--model.mask_weight", 0.003], marks=pytest.mark.slow),
    ],
    ids=["v1", "v1 seed 1", "v3"],
)
def trained_run(request, tmp_path_factory):
    return fit_synthetic(tmp_path_factory.mktemp("ad3"), *request.param)


def test_ad3_learns_and_task_branch_reconstructs_agent_but_not_twin(trained_run):
    assert_learnt(trained_run)
    scores = {tag.removeprefix("separation/"): value for tag, value in read_final_scalars(trained_run).items()}
    assert scores["task_draws_agent"] > 0.6 and abs(scores["task_draws_distractor"]) < 0.15
    assert scores["task_to_agent_r2"] > scores["actions_to_agent_r2"] + 0.3 and scores["task_to_twin_r2"] < 0.1
    assert scores["distractor_to_twin_r2"] > 0.5
    assert scores["iag/codes_to_twin_motion_r2"] > scores["iag/twin_action_to_twin_motion_r2"] / 2


def test_ad3_learns_and_separates_with_default_settings(tmp_path):
    env_flags = "--data.task synthetic_reach --data.distractors shifted_agent --data.image_size 16 --data.num_envs 20"
    schedule_flags = "--env_steps 6000 --data.prefill_steps 4000 --data.cycle_steps 1000 --data.updates_per_step 0.15"
    flags = [*env_flags.split(), *schedule_flags.split(), "--data.workers", 1, "--evaluation.episodes", 20]
    run_cli("fit", "--module", "AD3", *flags, "--trainer.precision", "32-true", "--run_dir", tmp_path)
    assert_learnt(tmp_path)
    scores = {tag.removeprefix("separation/"): value for tag, value in read_final_scalars(tmp_path).items()}
    assert scores["task_draws_agent"] > 0.6 and abs(scores["task_draws_distractor"]) < 0.1
    assert scores["task_to_agent_r2"] > 0.5 and scores["task_to_twin_r2"] < 0.1
    assert scores["distractor_to_twin_r2"] > 0.8


@pytest.mark.parametrize("backbone", [[], pytest.param(V3_FLAGS, marks=pytest.mark.slow)], ids=["v1", "v3"])
def test_dreamer_learns_but_reconstructs_twin(tmp_path, backbone):
    assert_learnt(fit_synthetic(tmp_path, *backbone, "--module", "Dreamer"))
    assert read_final_scalars(tmp_path)["separation/task_draws_distractor"] > 0.3


@pytest.mark.slow
def test_dreamer_learns_with_compile_and_bf16(tmp_path):
    flags = ["--module", "Dreamer", "--model.fast.compile", "true", "--trainer.precision", "bf16"]
    assert_learnt(fit_synthetic(tmp_path, *flags))


@pytest.mark.slow
def test_cpu_preset_learns_walker_walk(tmp_path):
    run_cli("fit", "--config", "dreamer_walker_walk", "--config", "cpu", "--env_steps", 90_000, "--run_dir", tmp_path)
    assert read_scalar_curves(tmp_path)["train/return"][0][1] < 60 and read_final_scalars(tmp_path)["eval/return"] > 150


def test_scma_with_default_losses_beats_warm_start(tmp_path):
    flags = ["--data.task", "synthetic_reach", "--data.num_envs", 20, "--data.workers", 1, "--data.cycle_steps", 1000]
    flags += ["--evaluation.episodes", 20, "--trainer.precision", "32-true"]
    agent_flags = "--data.image_size 16 --env_steps 6000 --data.prefill_steps 4000 --data.updates_per_step 0.15"
    run_cli("fit", "--module", "Dreamer", *flags, *agent_flags.split(), "--run_dir", tmp_path / "agent")
    flags += ["--model.pretrained", tmp_path / "agent", "--data.distractors", "procedural_clutter"]
    budget_flags = "--model.warm_start_updates 200 --data.prefill_steps 1000 --env_steps 4000"
    run_cli("fit", "--module", "SCMA", *flags, *budget_flags.split(), "--run_dir", tmp_path / "adapted")
    scores = read_final_scalars(tmp_path / "adapted")
    assert scores["eval/return_unadapted"] < 20 and scores["eval/return"] > 40
    assert scores["eval/return"] > scores["eval/return_warm_start"]
    assert scores["denoising/error"] < 0.6 * scores["denoising/error_warm_start"]
