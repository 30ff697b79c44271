"""Several cameras, vectors and any frame size, from the environment to an export."""

import json

import fake_envs
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run, read_episodes, read_events, read_final_scalars, run_cli, run_fit
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import make_random_batch
from lit_wm.envs import EnvConfig, EnvSpec, make_env, make_env_spec
from lit_wm.evaluation.arrays import to_frames
from lit_wm.modules import AD3, TIA, IAGSettings, InverseDynamics
from lit_wm.networks.conv import Decoder, Encoder
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.patches import PatchDecoder, PatchEncoder
from lit_wm.runs import load_module
from lit_wm.wrappers import FrameDenoiser, Record

ENV_FLAGS = ["--data.task", "fake_envs.MultiKeyEnv", "--data.time_limit", 20, "--data.action_repeat", 1]
ENV_FLAGS += ["--data.distractors", "[]", "--data.observation_key", "wrist,front,joints"]
ODD_SIZE_FLAGS = [*ENV_FLAGS, "--data.image_size", "18x21"]


def test_cameras_are_concatenated_in_key_order_and_unused_keys_are_reported():
    config = EnvConfig("fake_envs.MultiKeyEnv", image_size="16x20", time_limit=5, observation_key="wrist, front,joints")
    env = make_env(config)
    image, info = env.reset(seed=1)
    front, wrist, joint = env.unwrapped.bits
    assert image.shape == (16, 40, 3) and (image[:, :20] == 255 * wrist).all()
    assert (image[:, 20:] == [255 * front, 40, 0]).all() and info["vector"].tolist() == [6 * joint - 3, 7]
    assert (make_env_spec(env).cameras, make_env_spec(env).vector_size) == (2, 2)
    assert "Unused keys: gripper." in env.notes[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"observation_key": "front,front"}, "twice"),
        ({"observation_key": "front,elbow"}, "Available keys: front, wrist, joints, gripper"),
        ({"image_size": "96x129"}, "from 16 to 128"),
        ({"image_size": "large"}, "HEIGHTxWIDTH"),
    ],
)
def test_invalid_keys_and_sizes_raise(settings, message):
    with pytest.raises(LitWMError, match=message):
        make_env(EnvConfig("fake_envs.MultiKeyEnv", time_limit=5, **settings))


@settings(max_examples=12)
@given(st.integers(16, 128), st.integers(16, 256))
def test_encoders_use_every_pixel_and_decoders_output_any_size(height, width):
    """Dreamer's convolutions ignore the last two rows and columns."""
    torch.manual_seed(0)
    for encoder, decoder in [(Encoder, Decoder), (PatchEncoder, PatchDecoder)]:
        pixels, network = (torch.rand(8, height, width, 3) - 0.5).requires_grad_(), encoder((height, width), 4, True)
        embedding = network(pixels)
        (embedding * torch.rand_like(embedding)).sum().backward()
        assert embedding.shape == (8, network.embedding_size) and pixels.grad.abs().sum((0, 3))[:-2, :-2].all()
        assert decoder(5, (height, width), 2, 6)(torch.rand(2, 5)).shape == (2, height, width, 6)
    for backbone in ("light", "resnet"):
        assert Denoiser(f"{height}x{width}", backbone, "mask", 2, 1)(pixels[:1]).shape == (1, height, width, 3)


def test_dmc_task_and_distractors_support_non_square_size():
    distractors = ("shifted_agent", "procedural_clutter", "occlusion", "color_hard")
    with make_env(EnvConfig("walker_walk", distractors, image_size="42x84")) as env:
        image, info = env.reset(seed=0)
    assert image.shape == info["clean"].shape == (42, 84, 3) and (image == 128).all(-1).sum() >= 21 * 42


@pytest.mark.parametrize("module_class", [AD3, TIA, InverseDynamics])
def test_vectors_affect_only_task_branch(module_class):
    env = EnvSpec("18x21", 2, image_keys=["a", "b"], vector_keys=["v"], vector_size=3)
    iag = IAGSettings(networks="residual", size=2, channels=4, projection_size=8)
    overrides = {"iag": iag} if module_class is AD3 else {}
    module, batch = module_class(env, cnn_depth=4, mlp_width=8, **overrides), make_random_batch(env, 3, 2)
    module.configure_optimizers()
    batch = module.add_implicit_actions(batch) if module_class is AD3 else batch

    def compute_losses(vector):
        torch.manual_seed(0)
        return module.evaluate_losses(batch | {"vector": vector})

    before, after = compute_losses(batch["vector"]), compute_losses(batch["vector"] + 5)
    changed = {name for name in before if before[name] != after[name]}
    assert changed >= ({"loss"} if module_class is InverseDynamics else {"vector_loss", "kl_task"})
    assert "kl_distractor" not in changed
    module.update(batch)
    assert module.pop_metrics()["skipped_updates"] == 0


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("observation_keys") / "run"
    assert "Unused keys: gripper." in run_fit(run_dir, *ODD_SIZE_FLAGS).stderr
    return run_dir


@pytest.mark.xdist_group("observation_keys")
def test_run_resumes_exactly_and_logs_success_and_both_cameras(trained_run, tmp_path):
    run_fit(tmp_path, *ODD_SIZE_FLAGS, "--env_steps", 100), run_fit(tmp_path, *ODD_SIZE_FLAGS)
    assert_same_run(trained_run, tmp_path)
    episodes, scores = list(read_episodes(trained_run).values()), read_final_scalars(trained_run)
    assert episodes[0]["image"].shape == (21, 18, 42, 3) and episodes[0]["vector"].shape == (21, 2)
    assert scores["train/success"] == pytest.approx(np.mean([e["reward"].any() for e in episodes[-5:]]))
    assert read_events(trained_run).Images("reconstruction/still")[-1].width > 10 * 42
    run_cli("test", "--run_dir", tmp_path)
    result = json.loads((tmp_path / "test.json").read_text())
    assert result["success"] == pytest.approx(np.mean(np.array(result["returns"]) > 0))
    log = run_fit(tmp_path, *ODD_SIZE_FLAGS, "--data.observation_key", "front,wrist,joints", ok=False).stderr
    assert "cannot change data.observation_key" in log


@pytest.mark.xdist_group("observation_keys")
def test_exported_policy_matches_act_on_same_observation(trained_run, tmp_path):
    config = EnvConfig("fake_envs.MultiKeyEnv", (), None, None, "18x21", 1, 5, observation_key="wrist,front,joints")
    module, env = load_module(trained_run), make_env(config)
    image, info = env.reset(seed=0)
    observation = info["raw_observation"]
    _, (feature, _) = module.act(observation)
    run_cli("export", "--run_dir", trained_run, "--out", tmp_path / "policy.pt2")
    inputs = torch.from_numpy(image)[None], 0 * feature, torch.zeros(1, 6), torch.from_numpy(info["vector"])[None]
    torch.testing.assert_close(torch.export.load(tmp_path / "policy.pt2").module()(*inputs)[0], feature)
    assert module.reconstruct([observation, observation], [[0, 1, 1]])["task"].shape == (2, 18, 42, 3)
    assert len(module.act({key: np.stack([value] * 3) for key, value in observation.items()})[0]) == 3
    with pytest.raises(LitWMError, match="with the key joints"):
        module.act({"front": observation["front"], "wrist": observation["wrist"]})


@pytest.mark.xdist_group("observation_keys")
def test_scma_denoises_each_camera_and_run_episodes_load_as_recordings(trained_run, tmp_path):
    flags = ["--config", TINY[1], "--data.task", "fake_envs.MultiKeyEnv", "--data.distractors", "occlusion"]
    run_cli("fit", *flags, "--module", "SCMA", "--model.pretrained", trained_run, "--run_dir", tmp_path / "scma")
    occluded = (next(iter(read_episodes(tmp_path / "scma").values()))["image"] == 128).all(-1)
    assert (occluded[..., :21].sum((1, 2)) == 90).all() and (occluded[..., 21:].sum((1, 2)) == 90).all()
    observation = fake_envs.MultiKeyEnv().reset(seed=0)[0]
    denoiser = FrameDenoiser(fake_envs.MultiKeyEnv.observation_space, tmp_path / "scma", denoiser="adapted")
    denoised = denoiser(observation)
    for key in ("front", "wrist"):
        assert denoised[key].shape == observation[key].shape and (denoised[key] != observation[key]).any()
    assert denoised["joints"] is observation["joints"]
    run_fit(tmp_path / "offline", "--module", "Dreamer", "--data.episodes", trained_run, "--data.image_size", "18x21")
    assert read_final_scalars(tmp_path / "offline")["val/vector_loss"] > 0
    assert load_module(tmp_path / "offline").env.cameras == 2


def test_recorded_keys_prefill_online_run_with_same_frames(tmp_path):
    with Record(gym.wrappers.TimeLimit(fake_envs.MultiKeyEnv(), 7), tmp_path / "recorded") as env:
        first_observation, _ = env.reset(seed=3)
        for _ in range(7):
            env.step(np.array([1, 0, 1]))
    flags = ["--module", "Dreamer", "--data.prefill_episodes", tmp_path / "recorded", "--env_steps", 100]
    run_fit(tmp_path / "run", *ODD_SIZE_FLAGS, *flags)
    episode = read_episodes(tmp_path / "run")["00000000-8.npz"]
    assert episode["vector"][0].tolist() == first_observation["joints"].tolist()
    assert episode["action"][1:].tolist() == [[0, 1, 1, 0, 0, 1]] * 7
    assert (episode["image"][0, :, 21:] == first_observation["front"][0, 0]).all()


@pytest.mark.slow
def test_dreamer_learns_task_that_needs_two_cameras_and_vector(tmp_path):
    """Without any one of the three keys, the expected return is at most 10 of 20."""
    flags = ["--module", "Dreamer", *ENV_FLAGS, "--model.actor_lr", 1e-3, "--model.discount", 0.3]
    flags += ["--model.entropy_weight", 0.05, "--data.prefill_steps", 2000, "--env_steps", 5000]
    run_cli("fit", "--config", "ad3_synthetic_as", *flags, "--run_dir", tmp_path)
    assert read_final_scalars(tmp_path)["eval/return"] > 17


def test_to_frames_prefers_exact_key_over_suffix_match():
    env, black = EnvSpec(16, 1, image_keys=["wrist/image", "image"]), np.zeros((16, 16, 3), np.uint8)
    assert to_frames([{"image": black, "wrist": {"image": black + 9}}], env)[0, 0, ::16, 0].tolist() == [9, 0]
