"""For any nested spaces, training, `act`, `Record`, the reader and exports convert alike."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from space_envs import ScriptedEnv, make_scripted_env

from lit_wm import Dreamer, OfflineDataModule
from lit_wm.cli.export import export_module
from lit_wm.envs import EnvSpec, make_env_spec
from lit_wm.envs.nested import iterate_leaves, map_leaves
from lit_wm.wrappers import Record

SMALL = {"cnn_depth": 4, "deter_size": 8, "stoch_size": 4, "mlp_width": 8}
FLOAT32_MAX = float(np.finfo(np.float32).max)


SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
CHOICE_SPACES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 12, [2, 2]])),
    st.sampled_from([[2], [3, 2, 2], [[2, 3], [4, 2]]]).map(lambda n: spaces.MultiDiscrete(n, start=np.subtract(n, 3))),
)
BOX_SPACES = st.one_of(
    st.builds(spaces.Box, st.sampled_from([-np.inf, -FLOAT32_MAX, -0.3, 2]), st.sampled_from([2.7, np.inf]), SHAPES),
    st.builds(spaces.Box, st.just(-5), st.just(9), SHAPES, st.sampled_from([np.int16, np.float64])),
)
CAMERA_SPACES = st.one_of(
    st.builds(
        spaces.Box,
        st.just(0),
        st.just(255),
        st.sampled_from([(20, 24, 3), (3, 16, 16), (1, 16, 16, 3), (18, 18)]),
        st.just(np.uint8),
    ),
    st.builds(spaces.Box, st.sampled_from([-1, 0]), st.just(1), st.sampled_from([(16, 20, 3), (1, 16, 16)])),
    st.just(spaces.Box(0, np.inf, (32, 32))),
)


def nest_spaces(leaves):
    def wrap_children(children):
        names = st.sampled_from(["a", "b", "reward", "z"])
        pairs = st.dictionaries(names, children, min_size=1, max_size=3).map(lambda d: spaces.Dict(list(d.items())))
        return pairs | st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaves, wrap_children, max_leaves=4)


def sample_observation(space, time):
    def sample_leaf(key, leaf):
        leaf.seed(time)
        is_huge = isinstance(leaf, spaces.Box) and (leaf.low == -FLOAT32_MAX).any()
        return np.full(leaf.shape, time - 3, leaf.dtype) if is_huge else leaf.sample()

    return map_leaves(sample_leaf, space)


def assert_same_action(actual, expected):
    for (key, value), (expected_key, expected_value) in zip(
        iterate_leaves(actual), iterate_leaves(expected), strict=True
    ):
        assert key == expected_key and np.asarray(value).dtype == np.asarray(expected_value).dtype
        np.testing.assert_allclose(value, expected_value, atol=1e-5)


def run_agent(observation_space, action_space, directory):
    """Return a new agent and its training rows for three steps, after checking `act`. `directory` gets a recording."""
    keys = ",".join(key for key, _ in iterate_leaves(observation_space))
    arguments = observation_space, lambda time: sample_observation(observation_space, time), action_space
    env, memory = make_scripted_env(*arguments, observation_key=keys, image_size=16), None
    torch.manual_seed(0)
    module = Dreamer(EnvSpec(**json.loads(json.dumps(asdict(make_env_spec(env)), allow_nan=False))), **SMALL)
    with Record(ScriptedEnv(*arguments), directory, keys) as raw_env:
        observation, (image, info), rows = raw_env.reset()[0], env.reset(), []
        for _ in range(3):
            inputs = {"image": image} | {key: info[key] for key in info.keys() & {"vector"}}
            action, memory = module.act(observation, memory)
            np.testing.assert_equal(module.env.observation_codec.encode(observation), inputs)
            rows.append(inputs | {"action": memory[1][0].numpy(), "observation": observation, "env_action": action})
            (image, *_, info), observation = env.step(rows[-1]["action"]), raw_env.step(action)[0]
            assert action_space.contains(action)
            assert_same_action(action, env.unwrapped.actions[-1])
    return module, rows, keys


@settings(max_examples=60)
@given(nest_spaces(CAMERA_SPACES | BOX_SPACES | CHOICE_SPACES), nest_spaces(BOX_SPACES | CHOICE_SPACES))
def test_act_training_record_and_reader_agree(observation_space, action_space):
    with tempfile.TemporaryDirectory() as directory:
        module, rows, keys = run_agent(observation_space, action_space, directory)
        data = OfflineDataModule(directory, image_size=16, observation_key=keys)
        episode = data.open_episode(data.training[0])
    assert data.spec.action_classes == module.env.action_classes
    np.testing.assert_allclose(data.spec.action_limits, module.env.action_limits, atol=1e-6)
    for time, row in enumerate(rows):
        inputs = {key: row[key] for key in row.keys() & {"image", "vector"}}
        np.testing.assert_equal({key: episode[key][time] for key in inputs}, inputs)
        np.testing.assert_equal(data.spec.observation_codec.encode(row["observation"]), inputs)
        assert_same_action(data.spec.action_codec.decode(episode["action"][time + 1]), row["env_action"])
    states = module.encode([row["observation"] for row in rows], [row["env_action"] for row in rows])
    assert states.shape == (3, 12)


@settings(max_examples=6)
@given(nest_spaces(CAMERA_SPACES | BOX_SPACES | CHOICE_SPACES), nest_spaces(BOX_SPACES | CHOICE_SPACES))
def test_export_agrees_with_act(observation_space, action_space):
    with tempfile.TemporaryDirectory() as directory:
        module, rows, _ = run_agent(observation_space, action_space, directory)
        export_module(module, path := Path(directory, "policy.pt2"), "policy")
        policy = torch.export.load(path, extra_files=(files := {"lit_wm.json": ""})).module()
    spec = EnvSpec.from_metadata(json.loads(files["lit_wm.json"]))
    state = torch.zeros(1, 12), torch.zeros(1, spec.action_size)
    for row in rows:
        image, *vector = (torch.tensor(x)[None] for x in spec.observation_codec.encode(row["observation"]).values())
        state = policy(*[image][: spec.cameras], *state, *vector)
        assert_same_action(spec.action_codec.decode(state[1][0]), row["env_action"])
