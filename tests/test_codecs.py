"""The observation codec and the action codec, on each kind of space."""

import numpy as np
import pytest
from einops import rearrange
from gymnasium import spaces
from helpers import TINY, read_episodes, read_final_scalars
from space_envs import ScriptedEnv, draw_frame, make_scripted_env

from lit_wm import Dreamer, LitWMError, OfflineDataModule
from lit_wm.envs import EnvConfig, make_env, make_env_spec
from lit_wm.envs.action_codec import ActionCodec
from lit_wm.wrappers import Record

SMALL = {"cnn_depth": 4, "deter_size": 8, "stoch_size": 4, "mlp_width": 8}
CUSTOM = ["--module", "Dreamer", "--data.distractors", "[]", "--data.time_limit", 10, "--env_steps", 100]
FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_frame_at_step_two(space, observe, **settings):
    env = make_scripted_env(space, observe, **settings)
    env.reset()
    return [env.step(np.float32([1, 0]))[0] for _ in range(2)][-1]


@pytest.mark.parametrize("pads_with_zeros", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", ["k h w c", "k c h w", "h w (k c)", "(k c) h w", "1 k h w c"])
def test_frame_stack_gives_newest_frame(layout, channels, depth, pads_with_zeros):
    def observe(time):
        frames = [draw_frame(max(t, 0)) * (t >= 0 or not pads_with_zeros) for t in range(time - depth + 1, time + 1)]
        return rearrange(np.stack(frames)[..., :channels], f"k h w c -> {layout}")

    frame = read_frame_at_step_two(spaces.Box(0, 255, observe(0).shape, np.uint8), observe)
    np.testing.assert_array_equal(frame, np.broadcast_to(draw_frame(2)[..., :channels], frame.shape))


@pytest.mark.parametrize("layout", ["k h w c", "h w (k c)"])
def test_two_cameras_in_one_array_are_not_taken_for_a_stack(layout):
    def observe(time):
        return rearrange([draw_frame(time), draw_frame(time + 9)], f"k h w c -> {layout}")

    with pytest.raises(LitWMError, match="its own key"):
        make_scripted_env(spaces.Box(0, 255, observe(0).shape, np.uint8), observe)


@pytest.mark.parametrize(
    ("declared", "dtype", "actual"),
    [
        ((0, 1, np.uint8), np.uint8, (0, 255)),
        ((0, 255, np.uint8), np.float64, (0, 1)),
        ((0, 1, np.float32), np.float32, (0, 255)),
        ((0, 1, np.float32), np.uint8, (0, 255)),
        ((-np.inf, np.inf, np.float32), np.float32, (-1, 1)),
        ((-FLOAT32_MAX, FLOAT32_MAX, np.float32), np.float32, (0, 1)),
        ((-3, 5, np.float32), np.float32, (-3, 5)),
        ((-(2**31), 2**31 - 1, np.int32), np.int32, (0, 255)),
        ((0, 65_535, np.uint16), np.uint16, (0, 65_535)),
    ],
)
def test_real_values_override_untrue_bounds(declared, dtype, actual):
    def observe(time):
        return (actual[0] + draw_frame(time) * ((actual[1] - actual[0]) / 255)).astype(dtype)

    frame = read_frame_at_step_two(spaces.Box(*declared[:2], (32, 32, 3), declared[2]), observe)
    np.testing.assert_array_equal(frame, draw_frame(2))


@pytest.mark.parametrize(
    ("space", "unit"),
    [
        (spaces.Box(-32_768, 32_767, (32, 32, 1), np.int16), 1000),
        (spaces.Box(0, np.inf, (32, 32)), 1),
        (spaces.Box(0, 1000, (1, 32, 32)), 1),
    ],
)
def test_depth_keeps_distances_apart_in_any_unit(space, unit):
    depth = np.tile(unit * np.linspace(0.3, 1.5, 32), (32, 1)).reshape(space.shape).astype(space.dtype)
    colours = read_frame_at_step_two(space, lambda time: depth)[0].astype(int)
    assert np.abs(np.diff(colours, axis=0)).max(1).min() >= 3 and (np.diff(colours[:, 0]) >= 0).all()


def test_depth_colours_match_hand_computed_values():
    depth = np.resize(np.float32([1, 2, 0, np.nan, np.inf]), (32, 32))
    frame = read_frame_at_step_two(spaces.Box(0, np.inf, (32, 32)), lambda time: depth)
    np.testing.assert_allclose(
        frame[0, :5], [[85, 128, 255], [96, 255, 128], [0] * 3, [0] * 3, [255, 128, 255]], atol=1
    )


@pytest.mark.parametrize(("env_version", "key", "column"), [(2, "observation", 0), (1, "render", 7)])
def test_stacked_camera_is_preferred_to_render_except_in_version_1(env_version, key, column):
    env = make_env(EnvConfig("space_envs.make_stacked_env", image_size=32, time_limit=5, env_version=env_version))
    np.testing.assert_array_equal(env.reset()[0], draw_frame(column))
    assert make_env_spec(env).image_keys == [key] and ("Observing render" in "".join(env.notes)) == (key == "render")


def test_unreadable_camera_is_not_replaced_by_render():
    space = spaces.Box(0, 1, (40, 40, 40))
    with pytest.raises(LitWMError, match="is no image"):
        make_scripted_env(space, lambda time: space.low)


def test_tensors_with_leading_axis_of_one_are_read():
    env = make_env(EnvConfig("space_envs.TensorBatchEnv", image_size=32, time_limit=5))
    env.reset()
    frame, reward, _, _, info = env.step(np.zeros(5))
    assert (frame == draw_frame(2)).all() and reward == 0 and info["success"] is False


def test_environment_is_probed_only_through_its_wrappers():
    assert (
        make_env(EnvConfig("space_envs.GoalWrapper", image_size=32, time_limit=5)).reset()[0] == draw_frame(0)
    ).all()


@pytest.mark.parametrize("argument", ["frame_skip", "frameskip"])
def test_frame_skip_argument_gives_note(argument):
    assert "lasts 8" in make_scripted_env(env_kwargs={argument: 4}, action_repeat=2).notes[0]


def test_action_codec_matches_hand_computed_values():
    space = spaces.Dict(gear=spaces.Discrete(3, start=-1), pad=spaces.MultiBinary(2), wheel=spaces.Box(10, 30, (1,)))
    codec, action = ActionCodec(space), {"gear": 1, "pad": np.int8([1, 0]), "wheel": np.float32([25])}
    assert codec.encode(action).tolist() == [0.5, 0, 0, 1, 0, 1, 1, 0] and codec.classes == [3, 2, 2]
    np.testing.assert_equal(codec.decode(codec.encode(action)), action)
    with pytest.raises(LitWMError, match="is not an action of"):
        codec.encode(action | {"gear": 2})


def test_version_1_keeps_one_hot_over_all_combinations():
    env = make_scripted_env(action_space=spaces.MultiDiscrete([2, 3]), env_version=1)
    env.step(np.eye(6)[5])
    assert env.unwrapped.actions[-1].tolist() == [1, 2]
    assert make_env_spec(env).action_codec.encode([1, 0]).tolist() == np.eye(6)[3].tolist()


@pytest.mark.parametrize("bound", [np.inf, FLOAT32_MAX])
def test_unbounded_actions_are_recorded_as_sent_and_take_action_range(tmp_path, bound):
    space, sent = spaces.Box(-bound, bound, (2,)), [[5, -30], [0.5, 12]]
    with Record(ScriptedEnv(action_space=space), tmp_path) as env:
        env.reset()
        for action in sent:
            env.step(np.float32(action))
    assert np.load(next(tmp_path.glob("*.npz")))["action"][1:].tolist() == sent
    action_range = OfflineDataModule(tmp_path, image_size=32).spec.action_range
    assert action_range == [[-1, -30], [5, 12]]
    (env := make_scripted_env(action_space=space, action_range=action_range)).step(np.float32([1, 0]))
    assert env.unwrapped.actions[-1].tolist() == [5, -9]


def test_act_returns_quadruped_actions_in_simulator_units():
    with make_env(EnvConfig("quadruped_walk", image_size=16)) as env:
        action, (_, unit_action) = Dreamer(make_env_spec(env), **SMALL).act(env.reset(seed=0)[0])
        env.step(unit_action[0].numpy())
        np.testing.assert_allclose(env.unwrapped.physics.data.ctrl, action, atol=1e-6)
    assert not np.allclose(action, unit_action[0])


def test_version_2_recordings_of_several_choices_prefill_one_head_for_each(run_main, tmp_path):
    arrays = {"image": np.stack([draw_frame(time) for time in range(3)]), "action": np.eye(8, dtype="f")[[0, 5, 3]]}
    arrays["action"][0] = 0
    np.savez("old.npz", reward=np.zeros(3), front=arrays.pop("image"), **arrays)
    flags = ["--data.task", "fake_envs.MultiKeyEnv", "--data.observation_key", "front", "--data.action_repeat", 1]
    run_main("fit", *TINY, *CUSTOM, *flags, "--data.prefill_episodes", "old.npz", "--run_dir", "run")
    actions = read_episodes(tmp_path / "run")["00000000-3.npz"]["action"]
    assert actions.tolist() == [[0] * 6, [0, 1, 1, 0, 0, 1], [1, 0, 0, 1, 0, 1]]


def test_fit_stops_on_frames_of_one_colour(run_main):
    assert "the one colour [0, 0, 0]" in run_main(
        "fit", *TINY, *CUSTOM, "--data.task", "space_envs.make_blank_env", ok=False
    )


def test_fit_renders_simulator_that_is_blank_under_dummy_driver(run_main, tmp_path, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    flags = ["--data.task", "space_envs.ScriptedEnv", "--data.observation_key", "render", "--data.image_size", 32]
    assert "Observing render" in run_main("fit", *TINY, *CUSTOM, *flags, "--run_dir", "run")
    assert (next(iter(read_episodes(tmp_path / "run").values()))["image"] == draw_frame(7)).all()


def test_env_kwargs_keep_tuples_and_quoted_numbers_when_resumed(run_main, tmp_path):
    flags = ["--data.task", "space_envs.make_sized_env", "--data.env_kwargs.sides", "(32, 32)"]
    run_main("fit", *TINY, *CUSTOM, *flags, "--data.env_kwargs.label", '"1"', "--run_dir", "run")
    run_main("fit", "--run_dir", "run", "--env_steps", 200)
    assert read_final_scalars(tmp_path / "run")["train/updates"] == 6
