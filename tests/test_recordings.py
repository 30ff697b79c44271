"""The recording readers, on files with known pixels and actions."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import dataset_writers
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import ENVIRONMENT
from hypothesis import given
from hypothesis import strategies as st

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import OfflineDataModule
from lit_wm.datamodules.recordings import Recordings, Selection, hdf5
from lit_wm.envs import EnvSpec

LENGTHS = [7, 10, 5]
WRITERS = {
    "dreamer": dataset_writers.write_dreamer,
    "aloha": dataset_writers.write_aloha,
    "aloha compressed": partial(dataset_writers.write_aloha, compress=True),
    "lerobot v2": dataset_writers.write_lerobot_v2,
    "lerobot v2 images": partial(dataset_writers.write_lerobot_v2, images=True),
    "lerobot v3": dataset_writers.write_lerobot_v3,
}


def read_recordings(path, camera=None, action_key="action", skip_damaged=False):
    return Recordings(path, Selection(camera, action_key, 16), skip_damaged)


@pytest.mark.parametrize("format_name", WRITERS)
def test_readers_return_known_frames_actions_and_rewards(tmp_path, format_name):
    WRITERS[format_name](tmp_path / "mes données", LENGTHS)
    (tmp_path / "mes données" / "._episode_9.hdf5").write_bytes(b"left by macOS")
    recordings = read_recordings(tmp_path / "mes données")
    assert recordings.has_rewards == ("aloha" not in format_name)
    for index, (stored, length) in enumerate(zip(recordings.episodes, LENGTHS, strict=True)):
        episode = recordings.open_episode(stored, None)
        np.testing.assert_allclose(
            episode["image"].astype(int), dataset_writers.make_frames(index, length, (16, 16)), atol=5
        )
        assert episode["action"].tolist() == [[0, 0], *dataset_writers.make_actions(index, length - 1).tolist()]
        assert episode["reward"].tolist() == (
            [*range(length - 1), length if "lerobot" in format_name else length - 1]
            if recordings.has_rewards
            else [0] * length
        )
        assert episode["discount"].all()


def test_keys_are_selectable_and_errors_list_available_keys(tmp_path):
    dataset_writers.write_aloha(tmp_path, LENGTHS, cameras=("top", "wrist"))
    for settings, message in [
        ({}, "needs --data.observation_key. Available keys: top, wrist"),
        ({"camera": "left"}, "Available keys: top, wrist"),
        ({"camera": "top", "action_key": "act"}, "Available keys: action, base_action, observations/qpos"),
    ]:
        with pytest.raises(LitWMError, match=message):
            read_recordings(tmp_path, **settings)
    recordings = read_recordings(tmp_path, "wrist", "action, base_action")
    episode = recordings.open_episode(recordings.episodes[0], None)
    assert not episode["image"].any() and episode["action"][3].tolist() == [2, 5, 7]
    assert read_recordings(tmp_path, "top", "qpos").action_size == 14


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit_hdf5(path, key, rewrite):
    with h5py.File(path, "r+") as file:
        values = file.pop(key)[()]
        rewrite(file, key, values)


def write_partial_dataset(file, key, values):
    file.create_dataset(key, values.shape, values.dtype, chunks=(1, *values.shape[1:]))[:4] = values[:4]


def edit_npz(path, **changes):
    arrays = dict(np.load(path))
    np.savez(path, **{key: value for key, value in (arrays | changes).items() if value is not None})


def drop_row(path):
    pq.write_table(pq.read_table(path).take([0, 1, 2, 4, 5, 6, 7, 8, 9]), path)


CORRUPTIONS = [
    ("dreamer", "*1-abc*", truncate_file, "1-abc"),
    ("dreamer", "*1-abc*", partial(edit_npz, action=np.ones((10, 2))), r"action\[0\] must be zero"),
    ("dreamer", "*1-abc*", partial(edit_npz, action=np.zeros((9, 2))), "10 frames but 9 actions"),
    ("dreamer", "*1-abc*", partial(edit_npz, action=np.zeros((10, 3))), "action size is 3, expected 2"),
    ("dreamer", "*1-abc*", partial(edit_npz, reward=np.full(10, np.nan)), "not a finite number"),
    ("dreamer", "*1-abc*", partial(edit_npz, reward=None), "no rewards, but other episodes do"),
    ("dreamer", "*1-abc*", partial(edit_npz, action=None), "1-abc"),
    ("aloha", "*10.hdf5", truncate_file, "episode_10"),
    (
        "aloha",
        "*10.hdf5",
        partial(edit_hdf5, key="observations/images/top", rewrite=write_partial_dataset),
        "only partially written",
    ),
    ("aloha", "*10.hdf5", partial(edit_hdf5, key="action", rewrite=lambda *_: None), "episode_10"),
    (
        "aloha compressed",
        "*10.hdf5",
        partial(
            edit_hdf5,
            key="observations/images/top",
            rewrite=lambda file, key, values: file.create_dataset(key, data=values * (np.arange(10) != 4)[:, None]),
        ),
        "episode_10",
    ),
    ("lerobot v2", "videos/*/*/*1.mp4", Path.unlink, "episode 1: .*No such file"),
    ("lerobot v2", "videos/*/*/*1.mp4", truncate_file, "episode 1"),
    (
        "lerobot v2",
        "videos/*/*/*1.mp4",
        lambda path: dataset_writers.write_video(path, dataset_writers.make_frames(1, 8, (64, 64))),
        "no frame at 0.800 s",
    ),
    (
        "lerobot v2",
        "videos/*/*/*1.mp4",
        lambda path: dataset_writers.write_video(path, dataset_writers.make_frames(1, 10, (64, 64)), fps=5),
        "no frame at 0.100 s",
    ),
    ("lerobot v2", "data/*/*1.parquet", drop_row, "9 rows are not frames 0 to 9"),
]


@pytest.mark.parametrize(("format_name", "pattern", "corrupt_file", "message"), CORRUPTIONS)
def test_corrupt_episode_is_reported_and_skipped_only_on_request(
    tmp_path, caplog, format_name, pattern, corrupt_file, message
):
    WRITERS[format_name](tmp_path, LENGTHS)
    corrupt_file(next(tmp_path.glob(pattern)))
    with pytest.raises(LitWMError, match=f"(?s)1 of the episodes.*skip_damaged_episodes.*{message}"):
        read_recordings(tmp_path)
    assert [len(episode) for episode in read_recordings(tmp_path, skip_damaged=True).episodes] == [7, 5]


def test_npz_object_arrays_are_never_unpickled(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    dataset_writers.write_dreamer(tmp_path, [5])
    edit_npz(next(tmp_path.glob("*.npz")), notes=np.array([TouchOnUnpickle()], object))
    assert read_recordings(tmp_path).rows == 5 and not (tmp_path / "unpickled").exists()


def test_episode_is_cached_until_its_file_changes(tmp_path, monkeypatch):
    dataset_writers.write_aloha(tmp_path, LENGTHS)
    decoded_names, read_aloha = [], hdf5.read_aloha
    monkeypatch.setattr(
        hdf5, "read_aloha", lambda path, selection: decoded_names.append(path.name) or read_aloha(path, selection)
    )
    read_recordings(tmp_path), read_recordings(tmp_path)
    assert len(decoded_names) == 3
    dataset_writers.write_aloha(tmp_path, [4])
    assert read_recordings(tmp_path).rows == 4 + 10 + 5 and decoded_names[3:] == ["episode_9.hdf5"]


def test_reader_follows_symlinks_and_skips_pretrained_and_superseded_episodes(tmp_path):
    for directory in ("linked", "all/run/episodes/superseded", "all/run/pretrained/episodes", "all/run/checkpoints"):
        (tmp_path / directory).mkdir(parents=True)
        dataset_writers.write_dreamer(tmp_path / directory, [3])
    dataset_writers.write_dreamer(tmp_path / "all/run/episodes", [4])
    (tmp_path / "all/run/config.yaml").touch()
    (tmp_path / "all/day2").symlink_to(tmp_path / "linked"), (tmp_path / "all/loop").symlink_to(tmp_path / "all")
    assert [len(episode) for episode in read_recordings(tmp_path / "all").episodes] == [3, 4]


@pytest.mark.parametrize(
    ("trained_on", "expected"),
    [(None, 0.5), ("recordings", 0.25), ("gym:Pendulum-v1", 0.5)],
)
def test_unit_range_dreamer_actions_are_rescaled_only_for_model_trained_on_recordings(tmp_path, trained_on, expected):
    np.savez(tmp_path / "one.npz", image=dataset_writers.make_frames(0, 2), action=[[0], [0.5]])
    data = make_offline_data(tmp_path)
    if trained_on:
        data.set_action_range_from(EnvSpec(16, 1, task=trained_on, action_range=[[-2.0], [2.0]]))
    assert data.open_episode(data.training[0])["action"][1] == expected


def make_offline_data(path, **settings):
    return OfflineDataModule(path, run_dir=path / "run", image_size=16, **settings)


def test_action_range_comes_from_training_episodes_only(tmp_path):
    dataset_writers.write_aloha(tmp_path, LENGTHS)
    data = make_offline_data(tmp_path, action_key="action,base_action")
    assert [episode.name for episode in data.held_out] == ["episode_10.hdf5"]
    assert data.spec.action_range == [[0, 5, 7], [5, 25, 7]]
    np.testing.assert_allclose(
        data.open_episode(data.held_out[0])["action"][[0, 1, 9]], [[0, 0, 0], [-1, 0, 0], [2.2, 0, 0]]
    )


@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=6), st.floats(0.01, 0.99), st.integers(1, 5), st.integers(2, 12)
)
def test_split_is_by_episode_and_yields_each_held_out_transition_once(lengths, fraction, batch_size, length):
    with tempfile.TemporaryDirectory() as directory:
        dataset_writers.write_dreamer(Path(directory), lengths)
        data = make_offline_data(
            Path(directory), validation_share=fraction, sequence_length=length, batch_size=batch_size
        )
        data.fill_replay(lambda count: lambda: None)
    held_out = {
        tuple(pixel[:2])
        for batch in data.iterate_held_out_batches()
        for pixel in batch["image"][1:, :, 0, 0].flatten(0, 1).tolist()
    }
    assert len(held_out) == sum(batch["reward"][1:].numel() for batch in data.iterate_held_out_batches())
    assert len(held_out) + len(data.held_out) + len(data.replay) == sum(lengths)
    trained_greens = {int(data.replay.read_episode(span)["image"][0, 0, 0, 1]) for span in data.replay.spans}
    assert trained_greens and held_out and not trained_greens & {green for _, green in held_out}


@pytest.mark.slow
def test_long_640x480_recording_decodes_in_bounded_memory(tmp_path):
    """Its 9,000 frames take 8 GB at full resolution."""
    script = (
        "import av, pyarrow.dataset, resource, sys; from pathlib import Path\n"
        "from lit_wm.datamodules.recordings import *\n"
        "get_peak_mb = lambda: resource.getrusage(0).ru_maxrss / 1e3; before = get_peak_mb()\n"
        "print(Recordings(Path(sys.argv[1]), Selection(None, 'action', 64), False).rows, get_peak_mb() - before)"
    )
    dataset_writers.write_v3_tables(tmp_path, [9000], [0], fps=30)
    video = tmp_path / dataset_writers.V3_VIDEO.format(video_key=dataset_writers.TOP, chunk_index=0, file_index=0)
    frame = np.zeros((480, 640, 3), np.uint8)
    dataset_writers.write_video(video, (frame for _ in range(9000)), "libx264", 30, {"preset": "ultrafast"})
    row_count, megabytes = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=ENVIRONMENT).split()
    assert int(row_count) == 9000 and float(megabytes) < 80  # Even at 64x64, all frames would take 110 MB.
