"""Runs that lit_wm 0.2.0 trained on recordings which are now read differently."""

import json
from functools import partial
from pathlib import Path

import dataset_writers
import pytest
import yaml
from helpers import TINY, read_checkpoint, read_data_state

from lit_wm import LitWMError, OfflineDataModule

LENGTHS = [11, 12, 9]
WRITERS = {
    "dreamerv3": dataset_writers.write_dreamerv3,
    "robomimic": dataset_writers.write_robomimic,
    "lerobot": partial(dataset_writers.write_lerobot_v2, images=True),
}
RELEASED_IDS = {
    "dreamerv3": {
        "training": ["7ff2c4c9b592074f", "f340686deae60e07", "2585159e5e3d39ef", "abebba260aed8569"],
        "held_out": ["d28f157624bd3477"],
    },
    "robomimic": {"training": ["745bab7e05a91429", "65dc41f3f519ef6f"], "held_out": ["7454f71f5cfde898"]},
    "lerobot": {"training": ["03e4c43ceb1959a9", "413f59d952d2f0da"], "held_out": ["4f26dacfad16befe"]},
}
"""The content ids that lit_wm 0.2.0 computes for these recordings, at an `image_size` of 16."""


@pytest.mark.parametrize("format_name", WRITERS)
def test_run_with_version_2_config_resumes_and_tests_on_its_original_episodes(run_main, format_name):
    WRITERS[format_name](Path("set"), LENGTHS)
    flags = ["--module", "Dreamer", "--data.episodes", "set", "--data.reader_version", 1]
    run_main("fit", *TINY, *flags, "--env_steps", 100, "--run_dir", "run")
    config = yaml.safe_load((config_path := Path("run/config.yaml")).read_text())
    del config["data"]["reader_version"]
    config_path.write_text(yaml.safe_dump(config | {"format_version": 2}))
    run_main("fit", "--run_dir", "run", "--env_steps", 200, "--trainer.precision", "32-true")
    run_main("test", "--run_dir", "run")
    contents = read_data_state(Path("run"))["contents"]
    assert {role: list(names) for role, names in contents.items()} == RELEASED_IDS[format_name]
    assert read_checkpoint(Path("run"))["trained_steps"] == 200
    assert json.loads(Path("run/test.json").read_text())["episodes"] == list(contents["held_out"].values())


@pytest.mark.parametrize(
    ("format_name", "expected_lengths"), [("dreamerv3", []), ("robomimic", [13]), ("lerobot", [12])]
)
def test_new_run_does_not_hold_out_episodes_that_released_weights_trained_on(tmp_path, format_name, expected_lengths):
    """Each of DreamerV3's episodes has a segment among the training episodes."""
    WRITERS[format_name](tmp_path, LENGTHS)
    data = OfflineDataModule(tmp_path, validation_share=1, image_size=16)
    assert len(data.held_out) == 3
    assert set(data.contents["held_out"]).isdisjoint(RELEASED_IDS[format_name]["training"])
    data.state.trained_content_ids = set(RELEASED_IDS[format_name]["training"])
    assert list(map(len, data.held_out)) == expected_lengths


def test_unknown_reader_version_is_rejected(tmp_path):
    with pytest.raises(LitWMError, match="reader_version must be from 1 to 2, not 3"):
        OfflineDataModule(tmp_path, reader_version=3)
