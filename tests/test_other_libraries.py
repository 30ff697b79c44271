"""Our environments in other libraries, and other libraries' environments in ours."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import ENVIRONMENT, read_episodes, read_final_scalars, run_cli

from lit_wm.envs.registration import ACTION_REPEATS
from lit_wm.settings.files import find_config, read_config

SMOKE = ["fit", "--config", "smoke", "--module", "Dreamer", "--data.distractors", "[]", "--data.workers", 1]


def run_script(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_optimizer_starts_after_opengl():
    script = """
from lit_wm.envs import EnvConfig, make_env
make_env(EnvConfig("cheetah_run")).reset(seed=0)
import torch
print(type(torch.optim.Adam(torch.nn.Linear(1, 1).parameters())).__name__)
"""
    assert run_script(script) == "Adam\n"


def test_registered_id_has_its_distractor_and_passes_gymnasium_checks():
    with gym.make("lit_wm/synthetic_reach-shifted_agent-v0", image_size=32, render_mode="rgb_array") as env:
        image, info = env.reset(seed=0)
        assert image.shape == (32, 32, 3) and info["distractor_mask"].any() and (env.render() == image).all()
        assert [env.step(env.action_space.sample())[3] for _ in range(25)] == [False] * 24 + [True]


@pytest.mark.parametrize("task", ["ball_in_cup_catch", "cartpole_swingup", "cheetah_run", "finger_spin", "walker_walk"])
def test_registered_action_repeat_is_that_of_the_config(task):
    assert read_config(find_config(f"dreamer_{task}"))["data"]["action_repeat"] == ACTION_REPEATS[task]


@pytest.mark.slow
def test_stable_baselines_ppo_trains_on_registered_id():
    script = """
import gymnasium as gym
env = gym.make("lit_wm.envs:lit_wm/cheetah_run-shifted_agent-v0")
env.reset()
from stable_baselines3 import PPO
agent = PPO("CnnPolicy", env, n_steps=256, n_epochs=1, device="cpu").learn(256)
print(agent.num_timesteps, agent.ep_info_buffer[0]["l"])
"""
    assert run_script(script) == "256 250\n"


@pytest.mark.slow
def test_highway_env_trains_on_rendered_road(tmp_path):
    run_cli(*SMOKE, "--data.task", "gym:highway_env:highway-fast-v0", "--env_steps", 80, "--run_dir", tmp_path)
    frames = np.concatenate([episode["image"] for episode in read_episodes(tmp_path).values()]).astype(int)
    assert np.median(frames) == 100 and (frames[..., 1] - frames[..., 0]).max() > 50  # Grey asphalt, and a green car.
    assert read_final_scalars(tmp_path)["train/skipped_updates"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["VizdoomBasic-v1", "VizdoomDeathmatch-v2"])
def test_vizdoom_trains_on_its_screen(tmp_path, name):
    flags = ["--data.task", f"gym:vizdoom.gymnasium_wrapper:{name}", "--data.env_kwargs.frame_skip", 4]
    assert "lasts 8" in run_cli(*SMOKE, *flags, "--env_steps", 80, "--run_dir", tmp_path / "run", cwd=tmp_path).stderr
    frames = next(iter(read_episodes(tmp_path / "run").values()))["image"]
    assert len(np.unique(frames[0].reshape(-1, 3), axis=0)) > 200 and (frames[0] != frames[-1]).any()
    assert read_final_scalars(tmp_path / "run")["train/skipped_updates"] == 0
