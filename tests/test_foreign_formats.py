"""Datasets and environments in the formats of other tools."""

import io
import json

import dataset_writers
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ENVIRONMENT, LIT_WM, ROOT, TINY, read_final_scalars, run_cli, run_fit
from PIL import Image

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import OfflineDataModule
from lit_wm.envs import EnvConfig, EnvSpec, make_env
from lit_wm.envs.distractors.clips import find_clips


def load_recordings(path, **settings):
    data = OfflineDataModule(path, **{"image_size": 16} | settings)
    return data, [data.recordings.open_episode(episode, None) for episode in data.recordings.episodes]


def decode_time_steps(episode):
    """Return the time step t of each frame, whose red channel is 20 * t."""
    return np.round(episode["image"][:, 8, 8, 0] / 20).tolist()


@pytest.mark.parametrize("name", ["av1", "hevc"])
def test_lerobot_reader_loads_files_written_by_lerobot(name):
    """`tests/lerobot/write.py` generated the files."""
    data, episodes = load_recordings(ROOT / "tests" / "lerobot" / name, observation_key="wrist,top,state")
    assert [len(episode["action"]) for episode in episodes] == [7, 9, 5]
    assert data.spec.vector_keys == ["observation.state"]
    for index, episode in enumerate(episodes):
        length = len(episode["action"])
        expected = dataset_writers.make_frames(index, length, (16, 16))
        np.testing.assert_allclose(episode["image"].astype(int), np.concatenate([255 - expected, expected], 2), atol=9)
        assert episode["action"][1:].tolist() == dataset_writers.make_actions(index, length - 1).tolist()
        assert episode["vector"].tolist() == [[-t, 1] for t in range(length)]


def test_lerobot_reader_decodes_episodes_that_start_on_b_frame(tmp_path):
    dataset_writers.write_v3_tables(tmp_path, [25] * 4, [0] * 4)
    texture = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    frames = np.stack([np.roll(texture, t, 1) for t in range(100)])
    options = {"x265-params": "log-level=0:pools=none", "g": "2", "crf": "10"}
    video = tmp_path / dataset_writers.V3_VIDEO.format(video_key=dataset_writers.TOP, chunk_index=0, file_index=0)
    dataset_writers.write_video(video, frames, "libx265", options=options)
    decoded = np.concatenate([episode["image"] for episode in load_recordings(tmp_path, image_size=64)[1]]).astype(int)
    nearest = [np.abs(frames[:64] - frame).mean((1, 2, 3)).argmin() for frame in decoded]
    assert nearest == [t % 64 for t in range(100)]


def test_lerobot_reader_checks_order_by_timestamp_without_frame_index(tmp_path):
    dataset_writers.write_lerobot_v2(tmp_path, [6, 4])
    for path in tmp_path.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(path).drop_columns("frame_index"), path)
    assert [decode_time_steps(episode) for episode in load_recordings(tmp_path)[1]] == [list(range(6)), list(range(4))]
    pq.write_table(pq.read_table(path)[::-1], path)
    with pytest.raises(LitWMError, match="are not frames 0 to"):
        load_recordings(tmp_path)


def test_robomimic_reader_orders_demos_and_ignores_incomplete_next_obs(tmp_path):
    with h5py.File(tmp_path / "image.hdf5", "w") as file:
        for index, length in [(10, 4), (2, 5)]:
            demo = file.create_group(f"data/demo_{index}")
            demo["obs/agentview_image"] = dataset_writers.make_frames(0, length)
            demo["obs/robot0_eef_pos"] = np.ones((length, 3))
            demo["next_obs/agentview_image"] = dataset_writers.make_frames(0, length + 1)[1:]
            demo["actions"], demo["rewards"] = np.arange(length)[:, None] / 8, np.arange(length) == length - 1
        file["mask/train"] = np.array([b"demo_2"])
    data, (first, second) = load_recordings(tmp_path, observation_key="agentview_image,robot0_eef_pos")
    assert decode_time_steps(first) == [0, 1, 2, 3, 4] and (8 * first["action"].ravel()).tolist() == [0, 0, 1, 2, 3]
    assert second["reward"].tolist() == [0, 0, 0, 1]
    assert (data.spec.vector_size, data.spec.action_range) == (3, [[-1], [1]])


def test_robomimic_reader_takes_last_transition_from_next_obs(tmp_path):
    dataset_writers.write_robomimic(tmp_path, [4])
    _, (episode,) = load_recordings(tmp_path, observation_key="agentview_image,time")
    assert decode_time_steps(episode) == episode["vector"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert (64 * episode["action"][:, 0]).tolist() == [0, 0, 1, 2, 3] and episode["reward"].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ([0, 0, 1, 1], [0, 0, 0, 1]),
        ([0, 0, 0, 1], [0, 0, 0, 1]),
        ([0, 0, 1, 0], [0, 0, 0, 1]),
        ([0, 0, 0, -1], [0, 0, 0, -1]),
        ([-1, -1, -1, 0], [0, -1, -1, 0]),
        ([0, 1], [0, 1]),
        ([1, 0], [0, 1]),
    ],
)
def test_last_row_gets_one_recorded_reward_without_next_obs(tmp_path, recorded, expected):
    dataset_writers.write_robomimic(tmp_path, [len(recorded)], has_next_obs=False)
    with h5py.File(tmp_path / "image.hdf5", "r+") as file:
        del file["data/demo_0/rewards"]
        file["data/demo_0/rewards"] = recorded
    assert load_recordings(tmp_path)[1][0]["reward"].tolist() == expected


def test_robomimic_reader_observes_all_vectors_of_low_dim_file(tmp_path):
    with h5py.File(tmp_path / "low_dim.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo["obs/object"], demo["next_obs/object"] = [[1, 2], [3, 4]], [[3, 4], [5, 6]]
        demo["obs/time"], demo["next_obs/time"], demo["actions"] = [0, 1], [1, 2], [[0.5], [0.25]]
    data, (episode,) = load_recordings(tmp_path)
    assert data.spec.cameras == 0 and episode["vector"].tolist() == [[1, 2, 0], [3, 4, 1], [5, 6, 2]]


def test_vd4rl_reader_splits_shard_into_episodes(tmp_path):
    with h5py.File(tmp_path / "shard_1.hdf5", "w") as file:
        file["observation"] = dataset_writers.make_frames(0, 7, (84, 84)).transpose(0, 3, 1, 2)
        file["step_type"], file["discount"] = [1, 1, 2, 0, 1, 1, 2], [1, 1, 1, 1, 1, 1, 0]
        file["action"], file["reward"] = np.array([[1], [2], [3], [0], [5], [6], [7]]) / 8, np.arange(7.0)
    _, (first, second) = load_recordings(tmp_path)
    assert (decode_time_steps(first), (8 * first["action"].ravel()).tolist()) == ([0, 1, 2], [0, 2, 3])
    assert second["reward"].tolist() == [3, 4, 5, 6] and (first["discount"][-1], second["discount"][-1]) == (1, 0)


def test_dreamerv3_reader_shifts_actions_to_next_frame(tmp_path):
    arrays = {
        "image": dataset_writers.make_frames(0, 7),
        "action": np.int32([0, 1, 2, 0, 3, 1, 2]),
        "reward": np.arange(7.0),
    }
    flags = {"is_first": np.arange(7) == 4, "is_terminal": np.arange(7) == 3, "stepid": np.zeros((7, 20), np.uint8)}
    padded = {key: np.concatenate([rows, rows[:3]]) for key, rows in (arrays | flags).items()}
    for name in ("a-0-3", "a-b-7"):  # The same chunk, saved at 3 and at 7 rows.
        np.savez(tmp_path / f"20250101T000000F0-{name}.npz", **padded)
    data, (first, second) = load_recordings(tmp_path)
    assert data.spec.discrete and first["action"][1:].argmax(1).tolist() == [0, 1, 2] and first["discount"][-1] == 0
    assert decode_time_steps(second) == [4, 5, 6] and second["action"].tolist() == [[0] * 4, [0, 0, 0, 1], [0, 1, 0, 0]]


def test_integer_actions_are_discrete_unless_range_or_pretrained_spec_differs(tmp_path):
    np.savez(tmp_path / "game.npz", image=dataset_writers.make_frames(0, 4), action=[0, 2, 0, 1])
    assert load_recordings(tmp_path)[1][0]["action"].tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0]]
    assert load_recordings(tmp_path, action_range=[[0], [2]])[0].spec.action_size == 1
    for pretrained_spec in (EnvSpec(16, 5, discrete=True), EnvSpec(16, 1)):
        (data := OfflineDataModule(tmp_path, image_size=16)).set_action_range_from(pretrained_spec)
        assert (data.spec.action_size, data.spec.discrete) == (pretrained_spec.action_size, pretrained_spec.discrete)


@pytest.mark.parametrize("key", ["action", "actions", "commands"])
def test_npz_reader_rejects_nonzero_first_action_under_any_key(tmp_path, key):
    np.savez(tmp_path / "one.npz", image=dataset_writers.make_frames(0, 4), **{key: np.ones((4, 2))})
    with pytest.raises(LitWMError, match="must be zero"):
        load_recordings(tmp_path, action_key=key)


def encode_image(array, image_format):
    Image.fromarray(array).save(file := io.BytesIO(), image_format)
    return file.getvalue()


def test_lerobot_reader_rejects_16_bit_images(tmp_path):
    dataset_writers.write_lerobot_v2(tmp_path, [3], images=True)
    path, depth = next(tmp_path.glob("data/*/*.parquet")), encode_image(np.full((20, 20), 900, np.uint16), "PNG")
    pq.write_table(
        pq.read_table(path)
        .drop_columns(dataset_writers.TOP)
        .append_column(dataset_writers.TOP, pa.array([{"bytes": depth}] * 3)),
        path,
    )
    with pytest.raises(LitWMError, match="more than 8 bits"):
        load_recordings(tmp_path)


def test_aloha_reader_swaps_red_and_blue_unless_disabled(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        jpeg = encode_image(np.full((32, 32, 3), (220, 20, 20), np.uint8), "JPEG")
        file["observations/images/top"] = np.tile(np.frombuffer(jpeg, np.uint8), (3, 1))
        file["action"] = np.ones((3, 2))
    np.testing.assert_allclose(
        load_recordings(tmp_path, swap_red_blue=False)[1][0]["image"][0, 0, 0], [220, 20, 20], atol=3
    )
    assert "swapped back" in " ".join(load_recordings(tmp_path)[0].notes)


@pytest.mark.parametrize("pattern", ["videos/*/*/*1.mp4", "data/*/*1.parquet", "meta/info.json"])
def test_lerobot_reader_reports_git_lfs_pointer(tmp_path, pattern):
    dataset_writers.write_lerobot_v2(tmp_path, [3, 3])
    next(tmp_path.glob(pattern)).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(LitWMError, match="git lfs pull"):
        load_recordings(tmp_path)


def test_lerobot_reader_accepts_metadata_with_bom_and_crlf(tmp_path):
    dataset_writers.write_lerobot_v2(tmp_path, [3, 4])
    for path in (tmp_path / "meta").iterdir():
        text = path.read_text() if path.suffix == ".jsonl" else json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(text, "utf-8-sig", newline="\r\n")
    assert [len(episode["action"]) for episode in load_recordings(tmp_path)[1]] == [3, 4]


def test_find_clips_skips_davis_mask_directories(tmp_path):
    mask = np.eye(20, dtype=np.uint8)
    images_by_directory = {
        "JPEGImages": (Image.new("RGB", (20, 20)), "jpg"),
        "Annotations": (Image.fromarray(mask).convert("P"), "png"),
        "Annotations2016": (Image.fromarray(255 * mask), "png"),
    }
    for name, (image, suffix) in images_by_directory.items():
        (directory := tmp_path / name / "480p" / "bear").mkdir(parents=True)
        image.save(directory / f"0.{suffix}"), image.save(directory / f"1.{suffix}")
    assert [clip[0].parts[-4] for clip in find_clips(tmp_path)] == ["JPEGImages"]


@pytest.mark.parametrize("name", ["Stacked-v0", "ManuallyStacked-v0"])
def test_make_env_takes_newest_stacked_frame(name):
    env = make_env(EnvConfig(f"gym:fake_envs:{name}", image_size=16, action_repeat=1))
    env.reset()
    assert [np.unique(env.step(np.eye(2)[0])[0]).tolist() for _ in range(5)] == [[10], [20], [30], [40], [50]]


def test_make_env_rejects_minigrid_codes_and_accepts_render():
    task = "gym:minigrid:MiniGrid-Empty-5x5-v0"
    with pytest.raises(LitWMError, match=r"grid of codes.*observation_key render"):
        make_env(EnvConfig(task, time_limit=9))
    image, info = make_env(EnvConfig(task, time_limit=9, observation_key="render,direction")).reset(seed=0)
    assert image.max() > 200 and info["vector"].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(("repeat", "expected_note_count"), [(1, 0), (2, 1)])
def test_env_notes_report_atari_frame_skip(repeat, expected_note_count):
    env = make_env(EnvConfig("gym:ale_py:ALE/Pong-v5", time_limit=9, action_repeat=repeat))
    message = "for 4 frames itself, so with an action repeat of 2 it lasts 8"
    assert sum(message in note for note in env.notes) == expected_note_count


def test_gymnasium_mujoco_task_runs_without_display(tmp_path):
    flags = ["--module", "Dreamer", "--data.task", "gym:InvertedPendulum-v5", "--data.distractors", "[]"]
    launcher = [
        "env",
        *(f"-u{name}" for name in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM") if name in ENVIRONMENT),
        *LIT_WM,
    ]
    flags += ["--data.env_kwargs", "{width: 32, height: 32}", "--env_steps", 100]
    run_cli("fit", *TINY, *flags, "--run_dir", tmp_path, launcher=launcher)
    assert read_final_scalars(tmp_path)["eval/return"] > 0


def test_env_can_start_subprocess(tmp_path):
    flags = ["--data.task", "fake_envs.SubprocessEnv", "--data.time_limit", 20, "--data.distractors", "[]"]
    run_fit(tmp_path, *flags, "--env_steps", 100)
    assert read_final_scalars(tmp_path)["train/episode_steps"] == 20
