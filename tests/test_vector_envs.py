"""Vector environments: collection in the training process, and `Record`."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_run, read_episodes, run_cli, run_fit
from space_envs import CountdownEnv, TensorBatchEnv, draw_frame, make_countdown_envs

from lit_wm import LitWMError
from lit_wm.envs import EnvConfig, make_env
from lit_wm.envs.vector import VectorSimulator
from lit_wm.wrappers import Record

MODES = ["NextStep", "SameStep", "Disabled"]
CARTPOLE = ["--module", "Dreamer", "--data.distractors", "[]", "--data.task", "vector:CartPole-v1"]
CARTPOLE += ["--data.observation_key", "state", "--data.num_envs", 4, "--data.action_repeat", 1]


def read_recordings(directory):
    return [dict(np.load(path)) for path in sorted(directory.glob("*.npz"))]


@pytest.mark.parametrize("mode", MODES)
def test_vector_simulator_collects_one_whole_episode_from_each_environment(mode):
    config = EnvConfig("vector:space_envs.make_countdown_envs", time_limit=5, env_kwargs={"mode": mode})
    with closing(VectorSimulator(config, 5)) as simulator:
        for _ in range(2):
            episodes = simulator.run_episodes(range(4), lambda images, vectors: np.eye(3)[[0, 1, 2, 2]])
    assert [episode["vector"].tolist() for episode in episodes] == [
        [[0, 0], [2, -1], [3, -1]],
        [[0, 0], [2, 0], [4, 0]],
        *[[[0, 0], [2, 1], [4, 1], [5, 1]]] * 2,
    ]
    assert [episode["reward"].tolist() for episode in episodes] == [[0, 3, 3], [0, 3, 7], *[[0, 3, 7, 5]] * 2]
    assert [episode["sim_steps"].sum() for episode in episodes] == [3, 4, 5, 5]
    assert [(episode["discount"][-1], episode["success"][-1]) for episode in episodes] == [(0, True)] * 3 + [(1, False)]


def test_vector_simulator_exchanges_tensors_with_self_batched_environment():
    with closing(
        VectorSimulator(EnvConfig("vector:space_envs.TensorBatchEnv", image_size=32, time_limit=4), 3)
    ) as pool:
        episodes = pool.run_episodes(range(3), lambda images: np.zeros((3, 5)))
    for index, episode in enumerate(episodes):
        np.testing.assert_array_equal(episode["image"], [draw_frame(index + time) for time in (0, 2, 4)])
        assert episode["reward"].tolist() == [0, 2 * index, 2 * index]


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("space_envs.TensorBatchEnv", {"num_envs": 4}, "--data.task vector:space_envs.TensorBatchEnv"),
        ("space_envs.make_countdown_envs", {"num_envs": 1}, "is a batch of environments"),
        ("vector:CartPole-v1", {"num_envs": 4}, "with data.num_envs"),
    ],
)
def test_batched_environment_needs_vector_prefix_and_data_num_envs(task, arguments, message):
    with pytest.raises(LitWMError, match=message):
        make_env(EnvConfig(task, time_limit=5, env_kwargs=arguments))


def test_vector_run_resumes_exactly_and_tests(tmp_path):
    run_fit(tmp_path / "whole", *CARTPOLE, "--evaluation.episodes", 6)
    for steps in (100, 300):
        run_fit(tmp_path / "resumed", *CARTPOLE, "--evaluation.episodes", 6, "--env_steps", steps)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    assert "over 6 episodes" in run_cli("test", "--run_dir", tmp_path / "whole").stdout
    for episode in read_episodes(tmp_path / "whole").values():
        assert (
            episode["discount"][-1] == 0 and episode["reward"][1:].all() and np.abs(episode["vector"][0]).max() < 0.05
        )


def test_two_ranks_collect_different_vector_episodes_and_agree(tmp_path):
    run_fit(tmp_path, *CARTPOLE, "--trainer.devices", 2, "--trainer.callbacks+=spy_callbacks.SaveEachRank")
    torch.testing.assert_close(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)), rtol=0, atol=0)
    first_states = [episode["vector"][0].tobytes() for episode in read_episodes(tmp_path).values()]
    assert len(set(first_states)) == len(first_states) >= 4


@pytest.mark.parametrize("mode", MODES)
def test_record_follows_each_autoreset_mode(tmp_path, mode):
    with Record(make_countdown_envs(2, mode), tmp_path) as envs:
        envs.reset()
        for _ in range(9):
            done = envs.step(np.array([-1, 1]))[2]
            if mode == "Disabled" and done.any():
                envs.reset(options={"reset_mask": done})
    episodes = read_recordings(tmp_path)
    complete = sorted(episode["observation"].tolist() for episode in episodes if episode["is_terminal"][-1])
    short, long = ([[0, 0], *([time, action] for time in range(1, length + 1))] for action, length in [(-1, 3), (1, 4)])
    assert complete == [short] * (2 if mode == "NextStep" else 3) + [long] * 2
    for episode in episodes:
        assert (
            episode["reward"].tolist() == episode["observation"][:, 0].tolist() == list(range(len(episode["reward"])))
        )
        assert (episode["action"][1:].argmax(1) - 1 == episode["observation"][1:, 1]).all()


def test_record_follows_autoreset_of_single_environment(tmp_path):
    with Record(gym.wrappers.Autoreset(CountdownEnv(2)), tmp_path) as env:
        env.reset()
        for _ in range(5):
            env.step(0)
    assert [episode["reward"].tolist() for episode in read_recordings(tmp_path)] == [[0, 1, 2]] * 2


def test_record_splits_self_batched_environment(tmp_path):
    with Record(TensorBatchEnv(2), tmp_path) as envs:
        envs.reset()
        envs.step(torch.tensor([[1.5] * 5, [-2] * 5]))
    for index, episode in enumerate(read_recordings(tmp_path)):
        np.testing.assert_array_equal(episode["rgb"], [draw_frame(index), draw_frame(index + 1)])
        assert episode["action"][1, 0] == [1.5, -2][index] and envs.num_envs == 2
