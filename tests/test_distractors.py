from typing import get_args

import numpy as np
import pytest
from helpers import read_episodes, write_clip
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvConfig, make_env, make_env_spec
from lit_wm.envs.config import Split
from lit_wm.envs.distractors import clips
from lit_wm.envs.distractors.colour_and_camera import compute_camera_offset
from lit_wm.envs.distractors.motion import BANKS, Motion, MotionBank
from lit_wm.envs.pool import SimulatorPool
from lit_wm.envs.scene import Layer


def load_grey_frames(root, size, seed):
    return clips.load_grey_frames(tuple(clips.find_clips(root)), size, seed, 1000)


def collect_episode(config, seed=0, actions_seed=0, step_count=6):
    with make_env(config) as env:
        rng = np.random.default_rng(actions_seed)
        image, info = env.reset(seed=seed)
        rows = [info | {"image": image}]
        for _ in range(step_count):
            image, *_, info = env.step(rng.uniform(-1, 1, make_env_spec(env).action_size))
            rows.append(info | {"image": image})
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


@pytest.mark.parametrize("distractor", ["shifted_agent", "procedural_clutter"])
def test_distractor_changes_neither_agent_pixels_nor_trajectory(distractor):
    plain = collect_episode(EnvConfig("cheetah_run"))
    distracted = collect_episode(EnvConfig("cheetah_run", (distractor,), blend_edges=False))
    np.testing.assert_array_equal(plain["qpos"], distracted["qpos"])
    np.testing.assert_allclose(plain["image"], distracted["clean"], atol=1)
    agent_mask, distractor_mask = distracted["agent_mask"], distracted["distractor_mask"]
    assert agent_mask.sum() > 500 and distractor_mask.sum() > 500 and not (agent_mask & distractor_mask).any()
    np.testing.assert_array_equal(distracted["image"][agent_mask], distracted["clean"][agent_mask])
    assert np.abs(distracted["image"][distractor_mask].astype(int) - distracted["clean"][distractor_mask]).mean() > 20


def test_twin_follows_motion_bank_independently_of_agent_actions():
    config = EnvConfig("cheetah_run", ("shifted_agent",), action_repeat=4)
    first = collect_episode(config)
    other_actions, other_seed = collect_episode(config, actions_seed=1), collect_episode(config, seed=1)
    np.testing.assert_array_equal(first["twin_qpos"], other_actions["twin_qpos"])
    assert not np.array_equal(first["twin_qpos"], other_seed["twin_qpos"])
    bank = np.load(BANKS / "cheetah.npz")
    ((index, start),) = np.argwhere((bank["qpos"] == first["twin_qpos"][0]).all(-1))
    rows = (start + np.arange(13)) % 501
    np.testing.assert_array_equal(first["twin_qpos"], bank["qpos"][index, rows[::2]])
    np.testing.assert_array_equal(
        first["twin_action"][1:], bank["action"][index, rows[1:]].astype("f4").reshape(6, 2, -1).mean(1)
    )


def test_twin_starts_at_random_frames_of_disjoint_motion_splits():
    qpos, indices, starts = (
        np.load(BANKS / "walker.npz")["qpos"],
        {"training": set(), "validation": set(), "test": set()},
        [],
    )
    for split, motion_indices in indices.items():
        with make_env(EnvConfig("walker_walk", ("shifted_agent",), image_size=16), split=split) as env:
            for seed in range(120):
                index, start = np.argwhere((qpos == env.reset(seed=seed)[1]["twin_qpos"]).all(-1))[0]
                motion_indices.add(int(index))
                starts.append(start)
    assert indices == {"training": set(range(24)) - {4, 9, 14, 19}, "validation": {9, 19}, "test": {4, 14}}
    assert np.histogram(starts, 5, (0, 501))[0].min() > 25


@given(st.integers(2, 300))
def test_motion_splits_partition_the_bank(size):
    training, validation, test = (
        MotionBank(range(size), None).select_split(split).indices for split in get_args(Split)
    )
    held_out = [*validation, *test] if size >= 10 else test  # A single held-out motion is reserved for the test.
    assert sorted([*training, *held_out]) == list(range(size)) and len(held_out) == max(1, size // 5)
    assert set(validation).isdisjoint(test)


def test_pool_evaluates_on_held_out_motions(finished_run):
    config = EnvConfig("synthetic_reach", ("shifted_agent",), motion=str(finished_run), image_size=16)
    pool, held_out = SimulatorPool(config, 1), list(read_episodes(finished_run).values())[4]
    episodes = pool.run_episodes(range(4), lambda images: np.zeros((4, 2)), split="test")
    pool.close()
    assert all(np.isin(episode["twin_qpos"], held_out["qpos"]).all() for episode in episodes)


def test_twin_replays_episodes_of_run_directory(finished_run):
    config = EnvConfig("synthetic_reach", ("shifted_agent",), motion=str(finished_run), image_size=16, env_version=1)
    episode = collect_episode(config)
    (source,) = [e for e in read_episodes(finished_run).values() if np.array_equal(e["qpos"][:7], episode["twin_qpos"])]
    np.testing.assert_array_equal(source["action"][:7], episode["twin_action"])
    with pytest.raises(LitWMError, match="not a lit_wm recording of a cheetah"):
        make_env(EnvConfig("cheetah_run", ("shifted_agent",), motion=str(finished_run)))


def test_task_without_motion_bank_gets_smooth_seeded_motion():
    config = EnvConfig("finger_spin", ("shifted_agent",), image_size=16, time_limit=200)
    actions = collect_episode(config, step_count=99)["twin_action"][1:, 0]
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] > 0.5
    np.testing.assert_array_equal(actions[:6], collect_episode(config)["twin_action"][1:, 0])


def test_distractor_order_does_not_change_episode():
    names = ("shifted_agent", "procedural_clutter")
    np.testing.assert_equal(
        collect_episode(EnvConfig("synthetic_reach", names)), collect_episode(EnvConfig("synthetic_reach", names[::-1]))
    )


@pytest.mark.parametrize(("task", "keeps_floor"), [("walker_run", True), ("finger_spin", False)])
def test_natural_video_is_grey_and_advances_one_frame_per_step(tmp_path, task, keeps_floor):
    write_clip(tmp_path / "a.mp4", [40, 120, 200])
    episode = collect_episode(EnvConfig(task, ("natural_video",), str(tmp_path), blend_edges=False))
    background = episode["image"][~episode["agent_mask"]]
    assert (background == background[:, :1]).all()
    assert (~episode["agent_mask"] & ~episode["distractor_mask"]).any() == keeps_floor
    frame_indices = np.round((episode["image"][:, 0, 0, 0] - 40.0) / 80)
    assert (np.diff(frame_indices) % 3 == 1).all()


def test_find_clips_handles_unusual_names_and_skips_other_files(tmp_path):
    root = tmp_path / "mes vidéos [1]"
    (root / "more").mkdir(parents=True)
    write_clip(root / "Été 1.MP4", [50, 50])
    write_clip(root / "more" / "http:b.mp4", [150])
    for filename in ("notes.txt", "Thumbs.db", ".DS_Store", "._Été 1.MP4"):
        (root / filename).write_text("not a video")
    Image.new("L", (8, 8), 255).save(root / "cover.jpg")
    clips.check_clips(clips.find_clips(root))
    np.testing.assert_allclose(sorted(load_grey_frames(root, 16, 0)[:, 0, 0]), [50, 50, 150], atol=2)


def test_frame_files_load_in_numeric_order(tmp_path):
    for number in (1, 2, 10):
        Image.new("RGB", (20, 10), (number,) * 3).save(tmp_path / f"frame{number}.PNG")
    assert load_grey_frames(tmp_path, 16, 0)[:, 0, 0].tolist() == [1, 2, 10]


@pytest.mark.parametrize(("video_frames", "expected_clip_count"), [(None, 8), (100, 2)])
def test_natural_video_shows_every_training_clip_unless_frames_are_limited(tmp_path, video_frames, expected_clip_count):
    for index in range(10):
        write_clip(tmp_path / f"{index}.mp4", [24 * index + 12] * 60, size=16)
    config = EnvConfig("synthetic_reach", ("natural_video",), str(tmp_path), image_size=16, video_frames=video_frames)
    with make_env(config) as env:
        clip_indices = {int(np.median(env.reset(seed=seed)[0])) // 24 for seed in range(60)}
    assert len(clip_indices) == expected_clip_count and clip_indices <= set(range(8))


@pytest.mark.parametrize(("task", "geom"), [("ball_in_cup_catch", "ball"), ("reacher_easy", "target")])
def test_fast_render_keeps_the_area_of_spheres(task, geom):
    areas = []
    for fast_render in (True, False):
        with make_env(EnvConfig(task, fast_render=fast_render)) as env:
            geom_id, area = env.physics.model.name2id(geom, "geom"), 0
            for seed in range(12):
                env.reset(seed=seed)
                area += (env._camera.render(segmentation=True) == [geom_id, env._geom_object]).all(-1).sum()
        areas.append(area)
    assert areas[0] == pytest.approx(areas[1], rel=0.1)


def test_load_grey_frames_limits_frame_count_and_samples_by_seed(tmp_path):
    for index in range(4):
        write_clip(tmp_path / f"{index}.mp4", [60 * index] * 600, size=16)
    samples = [load_grey_frames(tmp_path, 16, seed) for seed in range(4)]
    assert {len(frames) for frames in samples} == {1000}
    assert len({frames.tobytes() for frames in samples}) > 1


@pytest.mark.parametrize("distractor", ["color_hard", "moving_view", "occlusion"])
def test_clean_frame_matches_undistracted_env(distractor):
    plain = collect_episode(EnvConfig("reacher_easy"))
    distracted = collect_episode(EnvConfig("reacher_easy", (distractor,)))
    np.testing.assert_allclose(plain["image"], distracted["clean"], atol=1)
    assert np.abs(distracted["image"].astype(int) - plain["image"]).mean() > 2


def test_occlusion_covers_quarter_of_frame_at_new_position_each_step():
    episode = collect_episode(EnvConfig("synthetic_reach", ("occlusion",)))
    distractor_mask = episode["distractor_mask"]
    assert (distractor_mask.sum((1, 2)) == 32 * 32).all() and (episode["image"][distractor_mask] == 128).all()
    assert len({mask.tobytes() for mask in distractor_mask}) == len(distractor_mask)


def test_color_hard_is_constant_per_episode_and_keeps_agent_mask():
    config = EnvConfig("walker_stand", ("color_hard",))
    first, second = collect_episode(config), collect_episode(config, seed=1)
    assert np.ptp(first["image"][:, 0].mean(1), axis=0).max() < 12
    assert np.abs(first["image"][0, 0].mean(0) - second["image"][0, 0].mean(0)).max() > 12
    np.testing.assert_array_equal(
        first["agent_mask"], collect_episode(EnvConfig("walker_stand", ("procedural_clutter",)))["agent_mask"]
    )


def test_moving_view_follows_triangle_wave():
    assert [compute_camera_offset(step) for step in (0, 25, 50, 60, 100)] == pytest.approx([1, 0, -1, -0.6, 1])
    episode = collect_episode(EnvConfig("cartpole_swingup", ("moving_view",), action_repeat=25), step_count=2)
    change = np.abs(episode["image"].astype(int) - episode["clean"]).mean((1, 2, 3))
    assert change[1] < 0.5 and min(change[0], change[2]) > 3


@pytest.mark.parametrize(("name", "keeps_floor"), [("video_easy", True), ("video_hard", False)])
def test_colour_video_starts_at_first_frame_and_holds_out_clips(tmp_path, name, keeps_floor):
    for index in range(3):
        write_clip(tmp_path / f"video{index}.mp4", [(60 * index + 30, 40, 200), (60 * index + 30, 200, 40)])
    config = EnvConfig("walker_stand", (name,), str(tmp_path), image_size=32, held_out_clips=1)
    for split, clip_numbers in [("training", {0, 1}), ("test", {2})]:
        with make_env(config, split=split) as env:
            corners = [env.reset(seed=seed)[0][0, 0] for seed in range(8)]
            assert {int(red) // 60 for red, _, _ in corners} == clip_numbers and all(c[2] > 150 for c in corners)
            image, *_, info = env.step(np.zeros(6))
            assert image[0, 0, 1] > 150 and (info["layers"] == Layer.FLOOR).any() == keeps_floor


def test_compute_mean_action_averages_actions_since_last_frame():
    motion = Motion(np.zeros((6, 1)), np.float32([[0], [1], [3], [5], [9], [4]]), action_repeat=2)
    intervals = [(0, 0), (0, 4), (4, 8), (2, 4), (4, 5)]
    assert [motion.compute_mean_action(*interval).item() for interval in intervals] == [0, 2, 7, 3, 3]


def test_twin_shift_of_zero_puts_twin_behind_agent():
    def find_twin_pixels(shift):
        with make_env(EnvConfig("synthetic_reach", ("shifted_agent",), image_size=32, twin_shift=shift)) as env:
            return np.argwhere(env.reset(seed=0)[1]["distractor_mask"])

    assert find_twin_pixels(None)[:, 0].max() < 16 <= find_twin_pixels([0, 0])[:, 0].min()


@pytest.mark.parametrize("other_distractors", [(), ("moving_view",)])
def test_blend_edges_removes_dark_fringe_on_white_video(tmp_path, other_distractors):
    write_clip(tmp_path / "white.mp4", [255] * 2)

    def compute_mean_darkness(blend):
        config = EnvConfig(
            "walker_walk", (*other_distractors, "video_hard"), str(tmp_path), image_size=32, blend_edges=blend
        )
        with make_env(config) as env:
            frames = [env.reset(seed=seed) for seed in range(8)]
        assert all((image[:3, :3] > 250).all() for image, _ in frames)
        return np.mean([255 - image[info["agent_mask"], 0].mean() for image, info in frames])

    assert compute_mean_darkness(True) < 0.75 * compute_mean_darkness(False)


def test_moving_view_keeps_terrain_of_quadruped_escape():
    with make_env(EnvConfig("quadruped_escape", ("moving_view",))) as env:
        for seed in (0, 1):
            clean = env.reset(seed=seed)[1]["clean"]
            env._scene.copy_state_from(env.unwrapped)  # It also resets the camera.
            np.testing.assert_allclose(env._scene.render(), clean, atol=1)
