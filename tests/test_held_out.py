"""Nothing that a model learnt from, or was selected on, is scored as unseen."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import dataset_writers
import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, clone_state_dict, make_batch, make_module
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lit_wm import SCMA, LitWMError, OfflineDataModule
from lit_wm.common.video import write_video
from lit_wm.datamodules.prefill import check_prefill
from lit_wm.envs import EnvSpec
from lit_wm.envs.episode import compute_episode_id, compute_trajectory_id, save_episode
from lit_wm.modules.denoiser_set import DenoiserSet


@pytest.mark.parametrize("is_released", [False, True])
def test_online_episodes_are_never_held_out_from_their_own_run(run_main, tiny_pretrained, is_released):
    shutil.copytree(ROOT / "tests/released/0.2.0/dreamer" if is_released else tiny_pretrained, "run")
    shutil.copytree("run/episodes", "copy")
    assert "No episode is held out" in run_main("test", "--run_dir", "run", "--data.episodes", "copy", ok=False)
    resized = ["--module", "Dreamer", "--data.episodes", "copy", "--data.image_size", 32, "--init_from", "run"]
    assert "(0 more are held out)" in run_main("fit", *TINY, *resized, "--env_steps", 100, "--run_dir", "tuned")


def test_episode_with_constant_actions_is_identified_by_its_frames(tmp_path):
    episodes = [{"image": np.full((5, 16, 16, 3), grey, np.uint8)} for grey in (1, 2)]
    for index, episode in enumerate(episodes):
        episode |= {"action": np.zeros((5, 2), np.float32), "reward": np.ones(5, np.float32)}
        save_episode(tmp_path / f"{index}.npz", episode)
    recorded = OfflineDataModule(tmp_path, image_size=16).recordings.episodes
    assert [episode.ids for episode in recorded] == [{compute_episode_id(episode)} for episode in episodes]
    assert recorded[0].ids != recorded[1].ids


@given(st.integers(0, 2**32), st.integers(9, 50))
def test_trajectory_id_depends_on_the_actions_and_not_on_their_dtype(seed, length):
    action = np.random.default_rng(seed).uniform(-1, 1, (length, 2))
    assert compute_trajectory_id(action) == compute_trajectory_id(action.astype(np.float32)) is not None
    assert compute_trajectory_id(action) != compute_trajectory_id(-action)


@pytest.mark.parametrize("episode_count", [4, 8])
def test_scma_selects_its_denoiser_on_other_episodes_than_test_scores(
    run_main, tiny_pretrained, monkeypatch, episode_count
):
    dataset_writers.write_dreamer(Path("set"), range(9, 9 + episode_count))
    selected_lengths, select = set(), DenoiserSet.select_denoiser

    def record_lengths(self, returns, episodes):
        selected_lengths.update(len(episode["action"]) for episode in episodes)
        return select(self, returns, episodes)

    monkeypatch.setattr(DenoiserSet, "select_denoiser", record_lengths)
    flags = ["--model.pretrained", tiny_pretrained, "--data.episodes", "set", "--data.validation_share", 0.25]
    run_main("fit", *TINY, "--module", "SCMA", *flags, "--data.action_range", "[[0,0],[99,99]]", "--run_dir", "run")
    assert "The chosen denoiser is " in run_main("test", "--run_dir", "run")
    assert Image.open("run/test.png").format == "PNG"
    (tested,) = json.loads(Path("run/test.json").read_text())["episodes"]
    assert selected_lengths and len(np.load(Path("set", tested))["action"]) not in selected_lengths


@pytest.mark.parametrize("name", ["AD3 coarse", "AD3 v3", "TIA", "IAG coarse", "IAG", "InverseDynamics"])
def test_evaluate_losses_changes_no_state(name):
    module = make_module(name, **{"mask_weight": 1, "mask_relief": 1, "image_warm_up": 5} if "AD3" in name else {})
    before = clone_state_dict(module)
    module.evaluate_losses(make_batch())
    torch.testing.assert_close(clone_state_dict(module), before, rtol=0, atol=0)


def test_scma_without_reward_loss_does_not_select_by_return(tiny_pretrained):
    module = SCMA.from_run(tiny_pretrained, width=4, reward_weight=0)
    rows = {key: value[:, 0] for key, value in make_batch().items()}
    module.denoisers.select_denoiser({"latest": 1, "unadapted": 900}, [rows])
    assert not module.choice.returns.any()


@pytest.mark.parametrize(("rows", "is_refused"), [(251, True), (501, False), (40, False)])
def test_prefill_refuses_episodes_whose_length_implies_another_action_repeat(tmp_path, rows, is_refused):
    arrays = {"image": np.zeros((rows, 16, 16, 3), np.uint8), "action": np.zeros((rows, 6)), "reward": np.zeros(rows)}
    np.savez(tmp_path / "episode.npz", **arrays)
    recordings = OfflineDataModule(tmp_path, image_size=16).recordings
    spec = EnvSpec(16, 6, task="cheetah_run", action_repeat=2, time_limit=1000)
    with pytest.raises(LitWMError, match="implies an action repeat of 4") if is_refused else nullcontext():
        check_prefill(recordings, "demos", spec, None)


def write_textured_clip(path, seed, side=64):
    """Write a clip of coarse noise from `seed`. Another `side` gives a resized and re-encoded copy."""
    images = np.random.default_rng(seed).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
    write_video(path, (np.asarray(Image.fromarray(image).resize((side, side))) for image in images))


def test_scma_is_tested_on_clips_that_it_was_not_selected_on(run_main, tiny_pretrained, tmp_path):
    for index in range(4):
        write_textured_clip(tmp_path / "clips" / f"{index}.mp4", index)
    write_textured_clip(tmp_path / "clips" / "copy of 0.mp4", 0, side=48)
    flags = ["--data.distractors", "video_hard", "--data.videos", "clips", "--data.held_out_clips", 2]
    flags += ["--module", "SCMA", "--model.pretrained", tiny_pretrained, "--env_steps", 100]
    assert "3 for training, 1 for evaluation and 1 for test" in run_main("fit", *TINY, *flags, "--run_dir", "run")
    run_main("test", "--run_dir", "run")
    assert json.loads((tmp_path / "run" / "test.json").read_text())["held_out_clips"] == ["2.mp4"]
    assert "3.mp4 cannot be held out" in run_main("test", "--run_dir", "run", "--data.held_out_clips", 1, ok=False)
    for name, seed in [("new", 9), ("resized", 1)]:
        write_textured_clip(tmp_path / "other" / f"{name}.mp4", seed, side=40)
    other_clips = ["--data.videos", "other", "--data.held_out_clips", 1]
    assert "resized.mp4 cannot be held out" in run_main("test", "--run_dir", "run", *other_clips, ok=False)


def test_clean_reference_of_scma_equals_test_without_distractors(tiny_scma, run_main):
    shutil.copytree(tiny_scma, "run")
    assert "No distractor and no denoiser: " in run_main("test", "--run_dir", "run")
    result = json.loads(Path("run/test.json").read_text())
    run_main("test", "--run_dir", "run", "--data.distractors", "[]")
    clean_result = json.loads(Path("run/test.json").read_text())
    assert result["returns_clean"] == clean_result["returns_unadapted"] != result["returns_unadapted"]
    assert result["environment"]["distractors"] == ["shifted_agent"] and "returns_clean" not in clean_result
