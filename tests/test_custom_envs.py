"""Custom Gymnasium environments, Car Racing and Jaco."""

import json
import re

import numpy as np
import pytest
from gymnasium import spaces
from helpers import ROOT, read_episodes, read_final_scalars, run_cli, run_fit

from lit_wm.common.errors import LitWMError, check_extra_installed
from lit_wm.envs import EnvConfig, make_env, make_env_spec
from lit_wm.envs.worker import Worker


def make_painted_env(task="fake_envs.TwoColourEnv", key=None, time_limit=5, **env_kwargs):
    return make_env(EnvConfig(task, image_size=16, time_limit=time_limit, env_kwargs=env_kwargs, observation_key=key))


@pytest.mark.parametrize("form", ["plain", "channels first", "floats", "rgba", "dict", "two cameras", "state"])
def test_each_observation_format_gives_same_frame(form):
    image, _ = make_painted_env(form=form, key="front" if form == "two cameras" else None).reset(seed=0)
    assert image.shape == (16, 16, 3) and (image[:, :6] == [255, 0, 0]).all() and (image[:, 10:] == [0, 0, 255]).all()


@pytest.mark.parametrize(
    "task",
    ["fake_envs.TwoColourEnv", "gym:fake_envs.TwoColourEnv", "gym:fake_envs:TwoColourEnv", "fake_envs:TwoColourEnv"],
)
def test_task_accepts_each_class_path_syntax(task):
    env = make_painted_env(task)
    for _ in range(3):
        env.reset()
        assert [env.step(np.eye(3)[0])[1:4] for _ in range(3)] == [(2, False, False)] * 2 + [(1, False, True)]


@pytest.mark.parametrize(
    ("space", "action", "expected_action"),
    [
        (spaces.Discrete(3, start=5), [0, 0, 1], 7),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 0, 0, 1], [1, 2]),
        (spaces.MultiBinary(2), [0, 1, 1, 0], [1, 0]),
        (spaces.Box(np.float32([[0], [10]]), np.float32([[1], [30]])), [-1, 0.5], [[0], [25]]),
        (spaces.Box(np.float32([-np.inf, 3]), np.float32([np.inf, np.inf])), [0.25, 1], [0.25, 5]),
        (spaces.Box(0, 10, (1,), np.int64), [0.35], [7]),
        (spaces.Box(0, 4, ()), [0.5], 3),
    ],
)
def test_step_converts_action_to_env_action_space(space, action, expected_action):
    env = make_painted_env(actions=space)
    env.step(np.array(action, np.float32))
    np.testing.assert_allclose(env.unwrapped.action, expected_action)
    spec = make_env_spec(env)
    assert (spec.action_size, spec.discrete) == (len(action), not isinstance(space, spaces.Box))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": "two cameras"}, "needs --data.observation_key. Available keys: front, wrist"),
        ({"form": "dict", "key": "top"}, "Available keys: cameras/front"),
        ({"task": "fake_envs.NoRenderEnv", "form": "state", "key": "render"}, "cannot render RGB"),
        ({"task": "fake_envs.OldApi"}, "terminated, truncated"),
        ({"task": "fake_envs.make_constant_policy"}, "must be a subclass"),
        ({"task": "fake_envs.Absent"}, "Cannot import"),
        ({"time_limit": None}, "--data.time_limit"),
        ({"colour": "red"}, "unexpected keyword argument 'colour'"),
        ({"actions": spaces.Text(3)}, "must have Box, Discrete"),
        ({"actions": spaces.Discrete(1025)}, "the limit is 1024"),
    ],
)
def test_make_env_rejects_unsupported_env(settings, message):
    with pytest.raises(LitWMError, match=message):
        make_painted_env(**settings)


def test_worker_accepts_env_with_renderer_attribute():
    assert Worker(EnvConfig("fake_envs.TwoColourEnv", time_limit=5), 0).describe_env()[0].discrete


def test_check_extra_installed_names_install_command():
    with pytest.raises(LitWMError, match=r'pip install "\.\[robosuite\]"'):
        check_extra_installed("robosuite", "json", "no_such_package")


def test_car_racing_crops_dashboard_and_replaces_grass_with_video():
    with make_env(EnvConfig("car_racing", ("procedural_clutter",), time_limit=4)) as env:
        image, info = env.reset(seed=0)
        assert [env.step(np.zeros(3))[3] for _ in range(2)] == [False, True]
    assert info["clean"][-1].max(-1).min() > 50  # The dashboard is black.
    grass_mask = info["distractor_mask"]
    assert 0.5 < grass_mask.mean() < 0.9 and (info["clean"][grass_mask][:, 1] > 110).all()
    assert (np.ptp(image[grass_mask], axis=-1) == 0).all() and (image[~grass_mask] == info["clean"][~grass_mask]).all()


def test_jaco_has_brick_at_top_left_and_shifted_second_arm():
    with make_env(EnvConfig("jaco_reach_top_left", ("shifted_agent",))) as env:
        resets = [env.reset(seed=seed) for seed in (0, 1, 2, 0)]
        assert env.unwrapped.physics.named.data.xpos["duplo2x4/"][:2] == pytest.approx([-0.09, 0.09], abs=0.005)
        assert (make_env_spec(env).action_size, make_env_spec(env).time_limit) == (9, 250)
    assert np.abs(resets[0][0].astype(int) - resets[3][0]).max() <= 1
    assert (resets[0][1]["qpos"] != resets[1][1]["qpos"]).any()
    assert sum(info["distractor_mask"].sum() for _, info in resets) > 100


@pytest.mark.parametrize(
    "config",
    [
        "ad3_car_racing_nbv",
        "ad3_jaco_as",
        pytest.param("ad3_jaco_nbv", marks=pytest.mark.slow),
        "ad3_walker_walk_nbv_as",
    ],
)
def test_fit_collects_and_updates_on_each_task(tmp_path, config):
    process = run_cli("fit", "--config", config, "--config", "smoke", "--run_dir", tmp_path, "--env_steps", 80)
    scores = read_final_scalars(tmp_path)
    assert scores["train/updates"] == 2 and scores["train/skipped_updates"] == 0
    assert "separation/mask_on_agent" in scores
    assert "warn" not in process.stderr.lower()


def test_fit_trains_dreamer_ad3_and_scma_on_cartpole_pixels(tmp_path):
    command = ["fit", "--config", "dreamer_gym_cartpole", "--config", "smoke", "--data.image_size", 32]
    clean_run_dir = tmp_path / "clean"
    run_cli(*command, "--run_dir", clean_run_dir)
    for module, flags in [("AD3", []), ("SCMA", ["--model.pretrained", clean_run_dir])]:
        run_cli(*command, "--module", module, *flags, "--data.distractors", "occlusion", "--run_dir", tmp_path / module)
    for run_dir in tmp_path.iterdir():
        scores = read_final_scalars(run_dir)
        assert scores["eval/return"] > 7 and scores["train/skipped_updates"] == 0
        actions = np.concatenate([episode["action"][1:] for episode in read_episodes(run_dir).values()])
        assert np.unique(actions, axis=0).tolist() == [[0, 1], [1, 0]]


def test_dreamer_learns_discrete_actions(tmp_path):
    flags = ["--data.task", "fake_envs.Signal", "--data.time_limit", 20, "--data.action_repeat", 1]
    flags += ["--data.distractors", "[]", "--env_steps", 2000, "--data.prefill_steps", 800]
    flags += ["--data.updates_per_step", 0.5, "--model.actor_lr", 1e-3]
    run_cli("fit", "--config", "ad3_synthetic_as", "--module", "Dreamer", "--run_dir", tmp_path, *flags)
    assert read_final_scalars(tmp_path)["eval/return"] > 18  # A random policy returns 2.4.


def test_documented_env_and_distractor_examples_run(tmp_path):
    for page, name in [("own-environment", "my_world.py"), ("own-distractor", "my_distractor.py")]:
        (tmp_path / name).write_text(re.search("```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)[1])
    flags = ["--data.task", "my_world.Catch", "--data.time_limit", 30, "--data.distractors", "my_distractor.Flicker"]
    run_fit(tmp_path / "run", *flags, "--data.env_kwargs", json.dumps({"columns": 5}), cwd=tmp_path)
    assert "separation/task_draws_agent" in read_final_scalars(tmp_path / "run")
    error = run_fit(tmp_path / "run", *flags, "--data.env_kwargs.rows", 9, cwd=tmp_path, ok=False).stderr
    assert "cannot change data.env_kwargs" in error
