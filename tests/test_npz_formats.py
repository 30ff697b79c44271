"""DreamerV3's chunks, DrQ-v2's buffer, and cameras that are not plain uint8 images."""

import dataset_writers
import h5py
import numpy as np
import pytest

from lit_wm import LitWMError, OfflineDataModule
from lit_wm.datamodules.prefill import check_prefill
from lit_wm.envs import EnvSpec


def load_recordings(path, **settings):
    data = OfflineDataModule(path, image_size=16, **settings)
    return data, [data.open_episode(episode) for episode in data.recordings.episodes]


def list_time_steps(episodes):
    return [(episode["image"][:, 0, 0, 0] // 20).tolist() for episode in episodes]


@pytest.mark.parametrize("lengths", [[3, 10, 4], [4, 5, 2], [5, 3, 4]])
def test_dreamerv3_episodes_continue_in_successor_chunks(tmp_path, lengths):
    dataset_writers.write_dreamerv3(tmp_path, lengths, chunk_rows=4)
    _, episodes = load_recordings(tmp_path)
    expected = [list(range(length)) for length in lengths]
    assert list_time_steps(episodes) == [episode["reward"].tolist() for episode in episodes] == expected


def test_dreamerv3_actions_are_clipped_and_can_prefill(tmp_path):
    dataset_writers.write_dreamerv3(tmp_path, [3, 12])
    data, (_, episode) = load_recordings(tmp_path)
    assert (8 * episode["action"]).tolist() == [[0, 0], *([min(t, 8), 8] for t in range(11))]
    assert data.spec.action_range is None
    check_prefill(data.recordings, "replay", EnvSpec(16, 2), None)


def test_corrupt_chunk_splits_only_its_own_episodes(tmp_path):
    dataset_writers.write_dreamerv3(tmp_path, [11, 5], chunk_rows=4)
    next(tmp_path.glob("*F0-id1-*")).write_bytes(b"PK")
    with pytest.raises(LitWMError, match=r"(?s)1 of the episodes.*id1-id2"):
        load_recordings(tmp_path)
    _, episodes = load_recordings(tmp_path, skip_damaged_episodes=True)
    assert list_time_steps(episodes) == [[0, 1, 2, 3], [8, 9, 10], [0, 1, 2, 3, 4]]


def test_dreamerv3_model_state_is_not_observed(tmp_path):
    arrays = {"position": np.ones((3, 2)), "dyn/stoch": np.ones((3, 32, 32)), "dyn/deter": np.ones((3, 8))}
    np.savez(tmp_path / "chunk.npz", action=np.ones((3, 1)), is_first=[1, 0, 0], stepid=np.zeros((3, 20)), **arrays)
    spec = load_recordings(tmp_path)[0].spec
    assert (spec.cameras, spec.vector_keys) == (0, ["position"])


@pytest.mark.parametrize(("name", "terminates"), [("20240101T000000_0_3", True), ("episode", False)])
def test_drq_reader_takes_newest_frame_and_trusts_discount_only_by_file_name(tmp_path, name, terminates):
    frames = dataset_writers.make_frames(0, 4, (84, 84)).transpose(0, 3, 1, 2)
    stacks = np.concatenate([frames[[0, 0, 0, 1]], frames[[0, 0, 1, 2]], frames], 1)
    arrays = {"action": [[0], [0.5], [1], [-1]], "reward": np.ones((4, 1)), "discount": [[1], [1], [1], [0]]}
    np.savez(tmp_path / f"{name}.npz", observation=stacks, **arrays)
    data, episodes = load_recordings(tmp_path)
    assert list_time_steps(episodes) == [[0, 1, 2, 3]] and data.spec.terminates == terminates
    np.testing.assert_array_equal(data.spec.observation_codec.encode(stacks[2])["image"], episodes[0]["image"][2])


def write_cameras(directory, suffix, **cameras):
    """Write one episode in Dreamer's or in robomimic's layout."""
    action = np.zeros((len(next(iter(cameras.values()))), 1))
    if suffix == "npz":
        return np.savez(directory / "episode.npz", action=action, **cameras)
    with h5py.File(directory / "demos.hdf5", "w") as file:
        file.update({f"data/demo_0/obs/{key}": rows for key, rows in cameras.items()} | {"data/demo_0/actions": action})


def make_flat_images(values, shape, dtype):
    return np.stack([np.full(shape, value, dtype) for value in values])


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (make_flat_images([0, 0.2], (20, 20, 3), np.float32), [51, 51, 51]),
        (make_flat_images([-1, 0.6], (3, 20, 20), np.float32), [204, 204, 204]),
        (make_flat_images([0] * 9 + [70], (20, 20, 3), np.float32), [70, 70, 70]),
        # Depths of 2 ** 4 and 2 ** 10 are 12 and 18 of 24 octaves, at the hue phases 0 and pi.
        (make_flat_images([1, 16], (32, 32), np.float32), [128, 128, 255]),
        (make_flat_images([1, 1024], (20, 20, 1), np.uint16), [191, 128, 0]),
        (np.broadcast_to(np.uint8([0, 0, 0, 1, 2, 3]), (2, 20, 20, 6)), [1, 2, 3]),
    ],
    ids=["unit floats", "signed floats", "fade-in", "float depth", "16-bit depth", "dark stack"],
)
def test_images_are_converted_by_inferred_format(tmp_path, suffix, images, expected):
    write_cameras(tmp_path, suffix, front=images)
    data, (episode,) = load_recordings(tmp_path)
    np.testing.assert_allclose(episode["image"][-1, 0, 0].astype(int), expected, atol=1)
    np.testing.assert_array_equal(data.spec.observation_codec.encode(images[-1])["image"], episode["image"][-1])


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_only_uint8_camera_is_the_default(tmp_path, suffix):
    write_cameras(tmp_path, suffix, depth=np.ones((2, 32, 32, 1)), front=dataset_writers.make_frames(0, 2))
    keys = load_recordings(tmp_path)[0].recordings.keys
    assert (keys.images, keys.unused) == (["front"], ["depth"])
