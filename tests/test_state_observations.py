"""Agents that observe vectors and no camera."""

import av
import numpy as np
import pytest
import torch
from helpers import TINY, read_episodes, read_final_scalars

from lit_wm import AD3, IAG, SCMA, TIA, Dreamer, InverseDynamics, LitWMError
from lit_wm.envs import EnvConfig, EnvSpec, make_env, make_env_spec
from lit_wm.envs.dmc import load_suite
from lit_wm.networks.actors import make_actor
from lit_wm.runs import load_module

DREAMER = [*TINY, "--module", "Dreamer", "--data.distractors", "[]"]


@pytest.mark.parametrize(("keys", "width"), [("position,velocity", 0), ("state", 0), ("image,state", 16)])
def test_suite_vectors_are_those_of_dm_control(keys, width):
    with make_env(EnvConfig("cheetah_run", image_size=16, observation_key=keys)) as env:
        env.reset(seed=0)
        image, *_, info = env.step(np.ones(6))
        data, spec = env.unwrapped.physics.data, make_env_spec(env)
        np.testing.assert_allclose(info["vector"], [*data.qpos[1:], *data.qvel], rtol=1e-6)
    assert image.shape == (16, width, 3) and (spec.cameras, spec.vector_size) == (bool(width), 17)


def test_state_run_resumes_films_acts_and_loads_as_recordings(run_main, tmp_path):
    flags = ["--data.task", "walker_walk", "--data.observation_key", "state", "--data.time_limit", 20]
    assert "Observing orientations, height, velocity." in run_main(
        "fit", *DREAMER, *flags, "--env_steps", 100, "--run_dir", "run"
    )
    run_main("fit", "--run_dir", "run", "--env_steps", 200)
    run_main("test", "--run_dir", "run")
    with av.open(tmp_path / "run" / "test.mp4") as video:
        assert next(video.decode(video=0)).to_ndarray(format="rgb24").std((0, 1)).min() > 10
    assert "train/image_loss" not in read_final_scalars(tmp_path / "run")
    assert next(iter(read_episodes(tmp_path / "run").values()))["vector"].shape == (11, 24)
    assert load_module("run").act(load_suite().load("walker", "walk").reset().observation)[0].shape == (6,)
    run_main("fit", *TINY, "--module", "Dreamer", "--data.episodes", "run", "--env_steps", 100, "--run_dir", "offline")
    assert read_final_scalars(tmp_path / "offline")["val/vector_loss"] > 0


@pytest.mark.parametrize("module_class", [AD3, TIA, IAG, InverseDynamics, SCMA])
def test_pixel_methods_refuse_state_observations(module_class):
    spec = EnvSpec(16, 2, vector_keys=["position"], vector_size=2)
    with pytest.raises(LitWMError, match=f"{module_class.__name__} needs a camera"):
        module_class(Dreamer(spec) if module_class is SCMA else spec)


def test_actor_has_one_distribution_for_each_choice():
    actor = make_actor(4, 8, [2, 2, 3], "clipped", 8, 1, False)
    stats = torch.tensor([[0.0, 0, 50, 0, 0, 0, 0, 0, 50]])  # A mean and a raw deviation, and then the logits.
    assert actor.compute_mode(stats).tolist() == [[0, 1, 0, 1, 0, 0, 0, 1]]
    entropy = actor.discrete.compute_log_prob_and_entropy(stats[:, 2:], torch.zeros(1, 7))[1]
    probabilities = np.array([0.995, 0.005, 0.5, 0.5, 0.01 / 3, 0.01 / 3, 0.99 + 0.01 / 3])  # With 1% of uniform.
    assert entropy.item() == pytest.approx(-(probabilities * np.log(probabilities)).sum(), rel=1e-5)


def test_dreamer_learns_continuous_values_and_buttons_from_states(run_main, tmp_path):
    flags = ["--data.task", "space_envs.MixedBandit", "--data.time_limit", 20, "--data.action_repeat", 1]
    flags += [
        "--env_steps",
        2000,
        "--data.prefill_steps",
        500,
        "--data.cycle_steps",
        500,
        "--data.updates_per_step",
        0.3,
    ]
    flags += ["--model.discount", 0.3, "--model.horizon", 2, "--model.actor_lr", 3e-3, "--model.deter_size", 32]
    flags += ["--model.mlp_width", 32, "--model.stoch_size", 8]
    run_main("fit", "--module", "Dreamer", *flags, "--data.workers", 1, "--run_dir", "run")
    assert read_final_scalars(tmp_path / "run")["eval/return"] > 15.2  # Without either part, it is at most 15.
