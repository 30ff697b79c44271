"""Minari data sets, in the layout that Minari 0.6.0 writes."""

import io
import json

import dataset_writers
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset as arrow
import pytest
from helpers import TINY
from PIL import Image

from lit_wm import LitWMError, OfflineDataModule
from lit_wm.runs import load_module

FRAMES = dataset_writers.make_frames(1, 4, (32, 32))


def describe_box(low, high, shape, dtype="float32"):
    bounds = {"low": np.full(shape, low).tolist(), "high": np.full(shape, high).tolist()}
    return {"type": "Box", "dtype": dtype, "shape": shape} | bounds


def describe_discrete(count, start=0):
    return {"type": "Discrete", "dtype": "int64", "n": count, "start": start}


CAMERA = describe_box(0, 255, (32, 32, 3), "uint8")
MULTI_DISCRETE = {"type": "MultiDiscrete", "dtype": "int64", "nvec": [2, 3], "start": [0, 0]}


def encode_jpegs(frames):
    files = [io.BytesIO() for _ in frames]
    for file, frame in zip(files, frames, strict=True):
        Image.fromarray(frame).save(file, "JPEG")
    return [file.getvalue() for file in files]


def write_hdf5_column(group, name, values):
    """Write `values`: an array, a list of JPEGs, or dictionaries and tuples of them."""
    if isinstance(values, tuple):
        values = {f"_index_{index}": child for index, child in enumerate(values)}
    if isinstance(values, dict):
        for key, child in values.items():
            write_hdf5_column(group, f"{name}/{key}", child)
    elif isinstance(values, list):
        dataset = group.create_dataset(name, (len(values),), h5py.vlen_dtype(np.uint8))
        for index, jpeg in enumerate(values):
            dataset[index] = np.frombuffer(jpeg, np.uint8)
    else:
        group[name] = values


def to_arrow_column(values, row_count):
    if isinstance(values, dict | tuple):
        children = values if isinstance(values, dict) else {str(index): child for index, child in enumerate(values)}
        return pa.StructArray.from_arrays([to_arrow_column(child, row_count) for child in children.values()], children)
    if isinstance(values, list):
        return pa.array(values)
    padded = np.concatenate([values, np.zeros_like(values)])[:row_count]
    return pa.array(padded) if padded.ndim == 1 else pa.FixedSizeListArray.from_arrays(padded.ravel(), padded[0].size)


def write_minari(root, observations, actions, spaces=(), storage="hdf5", step_count=3, episode_count=2):
    """Write equal episodes with the rewards 1, 2 and so on. Only the first one terminates."""
    (directory := root / "data").mkdir(parents=True)
    if spaces:
        fields = dict(zip(("observation_space", "action_space"), map(json.dumps, spaces), strict=True))
        (directory / "metadata.json").write_text(json.dumps(fields | {"data_format": storage}))
    for episode in range(episode_count):
        columns = {"observations": observations, "actions": actions, "rewards": np.arange(1.0, step_count + 1)}
        columns["terminations"] = (columns["rewards"] == step_count) & (episode == 0)
        if storage == "hdf5":
            with h5py.File(directory / "main_data.hdf5", "a") as file:
                write_hdf5_column(file, f"episode_{episode}", columns)
        else:
            table = pa.table({name: to_arrow_column(values, step_count + 1) for name, values in columns.items()})
            arrow.write_dataset(table, directory / str(episode), format=storage)


def load_recordings(path, **settings):
    data = OfflineDataModule(path, image_size=16, **settings)
    return data.spec, [data.open_episode(episode) for episode in data.recordings.episodes]


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("images", [FRAMES, encode_jpegs(FRAMES)], ids=["raw", "jpeg"])
def test_nested_observations_and_actions_go_through_the_codecs(tmp_path, storage, images):
    sensors = {"type": "Tuple", "subspaces": [describe_discrete(2), describe_box(-np.inf, np.inf, (1,))]}
    spaces = [
        {"type": "Dict", "subspaces": {"pixels": CAMERA, "sensors": sensors}},
        {"type": "Tuple", "subspaces": [describe_discrete(3, start=-1), describe_box(0, 4, (1,))]},
    ]
    observations = {"pixels": images, "sensors": (np.array([0, 1, 1, 0]), np.float32([[5], [6], [7], [8]]))}
    write_minari(tmp_path, observations, (np.array([-1, 1, 0]), np.float32([[1], [2], [9]])), spaces, storage)
    spec, (first, second) = load_recordings(tmp_path, observation_key="pixels,state")
    np.testing.assert_allclose(first["image"].astype(int), FRAMES[:, :16, :16], atol=3)
    assert first["vector"].tolist() == [[1, 0, 5], [0, 1, 6], [0, 1, 7], [1, 0, 8]]
    assert first["action"].tolist() == [[0, 0, 0, 0], [-0.5, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0]]
    assert first["reward"].tolist() == [0, 1, 2, 3] and (first["discount"][-1], second["discount"][-1]) == (0, 1)
    choice, force = spec.action_codec.decode(first["action"][1])
    assert (choice, force.tolist()) == (-1, [1])


def test_spaces_are_inferred_without_metadata(tmp_path):
    write_minari(tmp_path, encode_jpegs(FRAMES), np.array([2, 0, 1]), episode_count=11)
    spec, episodes = load_recordings(tmp_path)
    np.testing.assert_allclose(episodes[0]["image"].astype(int), FRAMES[:, :16, :16], atol=3)
    assert spec.discrete and episodes[0]["action"].tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0]]
    names = [episode.name for episode in OfflineDataModule(tmp_path, image_size=16).recordings.episodes]
    assert names[-2:] == ["data/main_data.hdf5, episode_9", "data/main_data.hdf5, episode_10"]


def test_agent_trained_on_states_returns_actions_of_the_recorded_space(run_main, tmp_path):
    states, actions = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(18).reshape(9, 2) % [2, 3]
    write_minari(tmp_path / "set", states, actions, [describe_box(0, 20, (2,)), MULTI_DISCRETE], step_count=9)
    run_main("fit", *TINY, "--module", "Dreamer", "--data.episodes", "set", "--env_steps", 100, "--run_dir", "run")
    agent = load_module(tmp_path / "run")
    assert (agent.env.cameras, agent.env.action_classes) == (0, [2, 3])
    action, _ = agent.act(states[0])
    assert action.dtype == np.int64 and action.tolist() in [
        [first, second] for first in range(2) for second in range(3)
    ]


@pytest.mark.parametrize(
    ("key", "values"), [("actions", [[0, 0], [0, 3], [0, 0]]), ("observations", FRAMES[:3]), ("rewards", [1, 2])]
)
def test_corrupt_episode_is_named_and_can_be_skipped(tmp_path, key, values):
    write_minari(tmp_path, FRAMES, np.zeros((3, 2), int), [CAMERA, MULTI_DISCRETE])
    with h5py.File(tmp_path / "data/main_data.hdf5", "r+") as file:
        del file["episode_1"][key]
        file["episode_1"][key] = values
    with pytest.raises(LitWMError, match=r"(?s)1 of the episodes.*episode_1"):
        load_recordings(tmp_path)
    assert len(load_recordings(tmp_path, skip_damaged_episodes=True)[1]) == 1


def test_changed_metadata_invalidates_cache_and_corrupt_metadata_is_named(tmp_path):
    write_minari(tmp_path, FRAMES, np.array([0, 1, 1]), [CAMERA, describe_discrete(2)])
    assert load_recordings(tmp_path)[0].action_size == 2
    (path := tmp_path / "data/metadata.json").write_text(json.dumps({"action_space": json.dumps(describe_discrete(5))}))
    assert load_recordings(tmp_path)[0].action_size == 5
    path.write_text("{")
    with pytest.raises(LitWMError, match=r"Cannot read the spaces in Minari's .*metadata\.json"):
        load_recordings(tmp_path)
