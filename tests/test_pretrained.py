"""Pretrained models. Most tests pack tiny runs into a temporary `SHIPPED_DIRECTORY`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, read_checkpoint, read_episodes, run_cli, write_clip
from pack_model import pack_model
from safetensors.torch import load_file

import lit_wm
from lit_wm import LitWMError
from lit_wm.runs import load_module, packed
from lit_wm.runs.packing import compress_weights, pack_run, write_metadata
from lit_wm.runs.run_directory import save_settings
from lit_wm.settings.files import read_config
from lit_wm.wrappers import FrameDenoiser

SHORT = [*TINY, "--env_steps", 100, "--evaluation.episodes", 1]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_test_output(work_directory):
    """Return the result of the only test in `work_directory`, and the frame count of its video."""
    (output_directory,) = work_directory.glob("runs/test_*")
    with av.open(output_directory / "test.mp4") as container:
        return json.loads((output_directory / "test.json").read_text()), container.streams.video[0].frames


@pytest.fixture(scope="module")
def packed_models(tiny_pretrained, tiny_scma, tmp_path_factory):
    directory = tmp_path_factory.mktemp("packed").resolve()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(packed, "SHIPPED_DIRECTORY", directory)
        pack_model(tiny_pretrained, "tiny_agent", episode_count=2)
        pack_model(tiny_scma, "tiny_denoiser", episode_count=2)
    return directory


@pytest.fixture
def shipped_directory(packed_models, tmp_path_factory, tmp_path, monkeypatch):
    """A `SHIPPED_DIRECTORY` with tiny_agent and tiny_denoiser. The working directory is empty."""
    directory = shutil.copytree(packed_models, tmp_path_factory.mktemp("package").resolve() / "models")
    monkeypatch.setattr(packed, "SHIPPED_DIRECTORY", directory)
    monkeypatch.setattr("lit_wm.modules.clean_episodes.SAMPLE_FRAMES", 300)
    monkeypatch.chdir(tmp_path)
    return directory


def test_shipped_models_load_and_fit_in_20_megabytes():
    modules = {name: lit_wm.load_pretrained(name) for name in lit_wm.list_pretrained()}
    assert type(modules["ad3_cheetah_as"]) is lit_wm.AD3
    action, _ = (agent := modules["dreamer_walker_walk"]).act(np.zeros((64, 64, 3), np.uint8))
    assert type(agent) is lit_wm.Dreamer and action.shape == (6,)
    assert sum(map(len, read_files(packed.SHIPPED_DIRECTORY).values())) <= 20_000_000


def test_compress_weights_halves_only_weight_matrices():
    layer = torch.nn.Linear(1, 1)
    layer.register_buffer("counts", torch.tensor([[100_001.0]]))
    torch.nn.init.constant_(layer.weight, 2049)
    torch.nn.init.constant_(layer.bias, 2049)
    state = compress_weights(layer)
    assert {name: tensor.item() for name, tensor in state.items()} == {"weight": 2048, "bias": 2049, "counts": 100_001}


def test_packed_models_match_their_runs_and_hold_no_paths(shipped_directory, tiny_pretrained, tiny_scma):
    for name, run_dir in [("tiny_agent", tiny_pretrained), ("tiny_denoiser", tiny_scma)]:
        module, original = lit_wm.load_pretrained(name), load_module(run_dir)
        torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=2**-11, atol=1e-7)
        assert (module.env, module.trained_on) == (original.env, original.trained_on)
    weights = load_file(shipped_directory / "tiny_denoiser" / packed.WEIGHTS_NAME)
    assert weights and not [key for key in weights if key.startswith("agent.")]
    assert not any(str(tiny_scma.parents[1]).encode() in data for data in read_files(shipped_directory).values())


@pytest.mark.parametrize("name", ["tiny_agent", "tiny_denoiser"])
def test_test_reproduces_the_stated_return_outside_the_package(shipped_directory, packed_models, run_main, name):
    output = run_main("test", "--run_dir", name, "--evaluation.episodes", 2)
    result, frame_count = read_test_output(Path())
    assert result["mean"] == lit_wm.list_pretrained()[name] and frame_count and "Collecting" not in output
    assert read_files(shipped_directory) == read_files(packed_models)


def test_scma_collects_clean_episodes_once_and_resumes(shipped_directory, run_main):
    flags = [*SHORT, "--module", "SCMA", "--model.pretrained", "tiny_agent", "--run_dir", "run"]
    assert "Collecting 12 clean episodes" in run_main("fit", *flags)  # 300 frames, at 25 per episode.
    assert read_config(Path("run/config.yaml"))["model"]["pretrained"] == "tiny_agent"
    Path("tiny_agent").mkdir()  # The saved name still refers to the shipped model.
    assert "Collecting" not in run_main("fit", "--run_dir", "run", "--env_steps", 200)
    assert read_checkpoint(Path("run"))["trained_steps"] == 200
    Path("tiny_agent").rmdir()
    episodes = read_episodes(Path("run/pretrained")).values()
    sampler = lit_wm.SCMA.from_run("tiny_agent").warm_start.clean
    np.testing.assert_array_equal(sampler.image, np.concatenate([episode["image"] for episode in episodes]))


def test_init_from_takes_a_name_and_records_it(shipped_directory, run_main):
    output = run_main("fit", *SHORT, "--module", "Dreamer", "--init_from", "tiny_agent", "--run_dir", "run")
    assert re.search(r"Loaded (\d+) of \1 tensors", output)
    run_main("fit", "--run_dir", "run", "--env_steps", 200)
    assert read_config(Path("run/config.yaml"))["init_from"] == "tiny_agent"


def test_export_denoise_and_wrappers_take_a_name(shipped_directory, run_main):
    write_clip("clip.mp4", [10, 20, 30])
    run_main("denoise", "--run_dir", "tiny_denoiser", "clip.mp4", "frames")
    assert len(list(Path("frames").iterdir())) == 3
    run_main("export", "--run_dir", "tiny_denoiser", "--denoiser", "adapted", "--out", "denoiser.pt2")
    space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8, seed=0)
    frame, denoise = space.sample(), FrameDenoiser(space, "tiny_denoiser", denoiser="adapted")
    np.testing.assert_array_equal(denoise(frame), FrameDenoiser(space, "denoiser.pt2")(frame))


def test_existing_directory_takes_precedence_with_a_warning(shipped_directory, finished_run, run_main):
    shutil.copytree(finished_run, "tiny_agent")
    assert run_main("test", "--run_dir", "tiny_agent").count("not the pretrained model tiny_agent") == 1
    assert json.loads(Path("tiny_agent/test.json").read_text())["model"]["module"] == "AD3"
    assert type(lit_wm.load_pretrained("tiny_agent")) is lit_wm.Dreamer


@pytest.mark.parametrize(
    "command",
    [
        ["test", "--run_dir"],
        ["export", "--out", "policy.pt2", "--run_dir"],
        ["fit", *SHORT, "--init_from"],
        ["fit", *SHORT, "--module", "SCMA", "--model.pretrained"],
    ],
)
def test_unknown_name_error_lists_the_known_names(shipped_directory, run_main, command):
    output = run_main(*command, "tiny_agnet", ok=False)
    assert "tiny_agnet" in output and "are: tiny_agent, tiny_denoiser." in output and not list(Path().iterdir())


def test_fit_does_not_write_into_the_package(shipped_directory, packed_models, run_main):
    for name in ("tiny_agent", "new"):
        flags = [*SHORT, "--module", "Dreamer", "--run_dir", shipped_directory / name]
        assert "is read-only" in run_main("fit", *flags, ok=False)
    assert read_files(shipped_directory) == read_files(packed_models)


def test_invalid_packed_model_raises_an_error_that_names_the_cause(shipped_directory, finished_run):
    with pytest.raises(LitWMError, match="Unknown pretrained model 'walker'"):
        lit_wm.load_pretrained("walker")
    pack_run(finished_run, directory := shipped_directory / "tiny_agent")
    with pytest.raises(LitWMError, match="packed for other weights of tiny_agent"):
        lit_wm.load_pretrained("tiny_denoiser")
    (path := directory / packed.WEIGHTS_NAME).write_bytes(path.read_bytes()[:-1])
    with pytest.raises(LitWMError, match="safetensors is missing or corrupt"):
        lit_wm.load_pretrained("tiny_agent")
    write_metadata(directory, {"format_version": 2})
    with pytest.raises(LitWMError, match="has format 2"):
        lit_wm.load_pretrained("tiny_agent")


def test_pack_model_refuses_a_local_path_and_an_agent_that_is_not_shipped(shipped_directory, run_copy, tiny_scma):
    settings = read_config(run_copy / "config.yaml")
    settings["data"]["motion"] = "/home/user/run"
    save_settings(run_copy, settings)
    with pytest.raises(LitWMError, match="motion is the local path /home/user/run"):
        pack_model(run_copy, "new")
    shutil.rmtree(shipped_directory / "tiny_agent")
    with pytest.raises(LitWMError, match="Pack that run first"):
        pack_model(tiny_scma, "new")
    assert packed.list_shipped_names() == ["tiny_denoiser"]


@pytest.mark.slow
@pytest.mark.parametrize("name", packed.list_shipped_names())
def test_shipped_model_scores_within_10_percent_of_its_stated_return(tmp_path, name):
    seed = packed.read_metadata(packed.get_shipped_directory(name))["score"]["seed"] + 1
    run_cli("test", "--run_dir", name, "--evaluation.episodes", 30, "--seed_everything", seed, cwd=tmp_path)
    assert read_test_output(tmp_path)[0]["mean"] == pytest.approx(lit_wm.list_pretrained()[name], rel=0.1)


@pytest.mark.slow
def test_wheel_plays_and_films_a_shipped_agent_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,), site_directory = tmp_path.glob("*.whl"), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site_directory, wheel], check=True)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site_directory)}}
    module_path = run_cli("-c", "import lit_wm; print(lit_wm.__file__)", launcher=[sys.executable], **options).stdout
    assert Path(module_path.strip()).is_relative_to(site_directory)
    run_cli("test", "--run_dir", "dreamer_walker_walk", "--evaluation.episodes", 1, **options)
    result, frame_count = read_test_output(tmp_path)
    assert result["mean"] > lit_wm.list_pretrained()["dreamer_walker_walk"] / 2 and frame_count
    assert read_files(site_directory / "lit_wm" / "pretrained_models") == read_files(packed.SHIPPED_DIRECTORY)
