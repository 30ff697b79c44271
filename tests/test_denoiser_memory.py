"""The denoiser with memory gives the same frames in the policy, in each wrapper and in each export."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import make_batch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from lit_wm.cli.export import export_module
from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvConfig, EnvSpec, make_env
from lit_wm.evaluation.denoising import compute_paired_error
from lit_wm.evaluation.external_policy import ExternalPolicyRunner
from lit_wm.modules import AD3, SCMA, Dreamer, R2Dreamer
from lit_wm.networks.conv import to_pixels
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.recurrent_denoiser import PREDICTION_HORIZONS, compute_predicted_features
from lit_wm.wrappers import Denoise, FrameDenoiser, VecDenoise, VectorDenoise

SPEC = EnvSpec(16, 2, task="synthetic_reach")
SIZES = {"cnn_depth": 2, "deter_size": 8, "stoch_size": 4, "mlp_width": 8}
SPACE = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)


@pytest.fixture(scope="module")
def untrained_scma():
    torch.manual_seed(0)
    agent = Dreamer(SPEC, **SIZES)
    agent.task.decoder.each.weight.data *= 20  # So that the prediction depends visibly on the state.
    return SCMA(agent, width=4).eval()


@pytest.fixture(scope="module")
def export_path(untrained_scma, tmp_path_factory):
    export_module(untrained_scma, path := tmp_path_factory.mktemp("memory") / "denoiser.pt2", "denoiser")
    return path


def make_reach_env(time_limit=8, action_repeat=2):
    return make_env(EnvConfig("synthetic_reach", image_size=16, time_limit=time_limit, action_repeat=action_repeat))


def sample_episode(length, seed=0):
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (length, 2)).astype(np.float32)
    actions[0] = 0
    return rng.integers(256, size=(length, 16, 16, 3), dtype=np.uint8), actions


@torch.no_grad()
def denoise_episode(untrained_scma, images, actions):
    inputs = (torch.from_numpy(np.array(rows))[:, None] for rows in (images, actions))
    return torch.cat(list(untrained_scma.policy_runner.recurrent_denoiser.iterate_denoised(*inputs))).numpy()


def assert_same_frames(actual, expected):
    np.testing.assert_allclose(np.array(actual, int), np.array(expected, int), atol=1)


@pytest.mark.parametrize(("logit", "expected"), [(-30, -0.2), (0, 0.1), (30, 0.4)])
def test_gate_interpolates_between_denoised_frame_and_prediction(logit, expected):
    denoiser = Denoiser(16, "light", "direct", 4, 1, memory=True)
    torch.nn.init.zeros_(denoiser.gate.last.weight)
    torch.nn.init.constant_(denoiser.gate.last.bias, logit)
    images = [torch.full((2, 16, 16, 3), value) for value in (0.0, -0.2, 0.4)]
    torch.testing.assert_close(denoiser.blend_prediction(*images), torch.full((2, 16, 16, 3), expected))


def test_first_frame_has_no_memory_and_later_frames_depend_on_actions(untrained_scma):
    images, actions = sample_episode(4)
    denoised, changed = (denoise_episode(untrained_scma, images, sign * actions).astype(int) for sign in (1, -1))
    assert_same_frames(denoised[0], untrained_scma.denoise(images[0]))
    assert (np.abs(denoised - untrained_scma.denoise(images)).max((1, 2, 3))[1:] > 5).all()
    assert (np.abs(denoised - changed).max((1, 2, 3))[1:] > 5).all()


@torch.no_grad()
def test_policy_filters_the_same_state_as_recurrent_denoiser(untrained_scma):
    network, images = untrained_scma.policy_runner.network, torch.from_numpy(sample_episode(5)[0])
    feature, action = network.get_initial_state(1, "cpu")
    for image in images[:, None]:
        expected = network.recurrent_denoiser(image, feature, action)[1]
        feature, action = network(image, feature, action)
        torch.testing.assert_close(feature, expected)


def test_training_predictions_are_open_loop_rollouts_from_earlier_rows(untrained_scma):
    branch, (image, action) = untrained_scma.agent.task, map(torch.from_numpy, sample_episode(15))
    is_first = torch.arange(15) == 0
    predicted = compute_predicted_features(branch, image, action, is_first)
    posterior = branch.observe(image[:, None], action[:, None], is_first[:, None], sample=False).feature
    for row in range(7, 15):
        start = row - PREDICTION_HORIZONS[row % len(PREDICTION_HORIZONS)]
        expected = branch.rssm.predict_features(posterior[start], action[start + 1 : row + 1, None], sample=False)
        torch.testing.assert_close(predicted[row], expected[-1, 0])


def test_gate_loss_does_not_change_gradient_of_single_frame_network(tiny_pretrained):
    gradients, batch = [], make_batch()
    for memory in (True, False):
        torch.manual_seed(0)
        untrained_scma = SCMA.from_run(tiny_pretrained, SPEC, width=4, memory=memory, inverse_dynamics_weight=0)
        torch.manual_seed(1)
        untrained_scma.losses(batch).objectives["loss"].backward()
        gradients.append([parameter.grad for parameter in untrained_scma.denoiser.network.parameters()])
        assert not memory or untrained_scma.denoiser.gate.last.bias.grad.any()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("make_agent", "options"),
    [
        (lambda: AD3(SPEC, **SIZES), {}),
        (lambda: R2Dreamer(SPEC, **SIZES), {}),
        (lambda: Dreamer(EnvSpec(16, 2, image_keys=["a"], vector_keys=["b"], vector_size=3), **SIZES), {}),
        (lambda: Dreamer(SPEC, **SIZES), {"warm_start_updates": 0, "inverse_dynamics_weight": 0}),
        (lambda: Dreamer(SPEC, **SIZES), {"memory": False}),
    ],
)
def test_denoiser_has_no_memory_without_a_frame_prediction_or_a_warm_start(make_agent, options, tmp_path):
    untrained_scma = SCMA(make_agent(), width=4, **options)
    assert untrained_scma.policy_runner.recurrent_denoiser is None
    with pytest.raises(LitWMError, match="requires a denoiser with memory"):
        export_module(untrained_scma, tmp_path / "denoiser.pt2", "recurrent_denoiser")


def test_paired_error_uses_memory_and_ignores_padding(untrained_scma):
    episodes, errors = [], []
    for length in (3, 6):
        images, actions = sample_episode(length, seed=length)
        episodes.append({"image": images, "action": actions, "clean": np.zeros_like(images)})
        errors += list(((denoise_episode(untrained_scma, images, actions) / 255) ** 2).sum((1, 2, 3)))
    assert compute_paired_error(untrained_scma.policy_runner, episodes) == pytest.approx(np.mean(errors), rel=1e-3)


def test_denoise_wrapper_resets_memory_with_each_episode(untrained_scma, export_path):
    env, raw_env, actions = Denoise(make_reach_env(), export_path), make_reach_env(), sample_episode(5)[1]
    for seed in range(2):
        frames, raw_frames = ([e.reset(seed=seed)[0], *(e.step(a)[0] for a in actions[1:])] for e in (env, raw_env))
        assert_same_frames(frames, denoise_episode(untrained_scma, raw_frames, actions))


def test_external_policy_receives_frames_denoised_with_memory(untrained_scma, monkeypatch):
    (images, actions), received = sample_episode(4), []

    def select_action(frame):
        received.append(frame)
        return actions[len(received) % 4]

    monkeypatch.setattr("helpers.make_test_policy", lambda: select_action, raising=False)
    spaces = SPACE, gym.spaces.Box(-1, 1, (2,))
    runner = ExternalPolicyRunner("helpers.make_test_policy", untrained_scma.policy_runner.network, SPEC, spaces)
    policy = runner.policy(1, explore=False)
    for image in images:
        policy.act([image])
    assert_same_frames(received, denoise_episode(untrained_scma, images, actions))


def test_memory_spans_steps_of_environment_without_action_repeat(untrained_scma, export_path):
    (images, actions), denoise = sample_episode(9), FrameDenoiser(SPACE, export_path, action_repeat=1)
    frames = [
        denoise(image, action if time else None)
        for time, (image, action) in enumerate(zip(images, actions, strict=True))
    ]
    mean_actions = np.concatenate([np.zeros((2, 2), np.float32), (actions[1:-1] + actions[2:]) / 2])
    for phase in range(2):
        assert_same_frames(frames[phase::2], denoise_episode(untrained_scma, images[phase::2], mean_actions[phase::2]))


@settings(max_examples=12)
@given(
    st.sampled_from(["NextStep", "SameStep", "Disabled", "sb3"]), st.lists(st.integers(1, 4), min_size=1, max_size=3)
)
def test_vector_wrappers_equal_one_wrapper_for_each_environment(export_path, mode, episode_lengths):
    factories = [lambda length=length: make_reach_env(2 * length) for length in episode_lengths]
    wrapped_factories = [lambda factory=factory: Denoise(factory(), export_path) for factory in factories]
    if mode == "sb3":
        pair = VecDenoise(DummyVecEnv(factories), export_path), DummyVecEnv(wrapped_factories)
    else:
        raw_envs, expected_envs = (
            gym.vector.SyncVectorEnv(f, autoreset_mode=mode) for f in (factories, wrapped_factories)
        )
        pair = VectorDenoise(raw_envs, export_path), expected_envs
    assert_same_frames(*(collect_vector_frames(envs, mode) for envs in pair))


def collect_vector_frames(envs, mode):
    if mode == "sb3":
        envs.seed(0)
    frames = list(envs.reset() if mode == "sb3" else envs.reset(seed=0)[0])
    for actions in np.random.default_rng(0).uniform(-1, 1, (7, envs.num_envs, 2)).astype(np.float32):
        observations, *_, has_ended, info = envs.step(actions)
        frames += list(observations)
        for index in np.flatnonzero(has_ended) if mode in ("sb3", "SameStep") else []:
            frames.append(info[index]["terminal_observation"] if mode == "sb3" else info["final_obs"][index])
        if mode == "Disabled" and has_ended.any():
            frames += list(envs.reset(options={"reset_mask": has_ended})[0])
    return frames


@pytest.mark.parametrize(
    ("make_wrapped_env", "reason"),
    [
        (lambda: gym.wrappers.FrameStackObservation(make_reach_env(), 3), "1 frames in each observation, not 3"),
        (lambda: make_reach_env(action_repeat=3), "repeat 2 is not a multiple of this environment's 3"),
        (lambda: gym.wrappers.DiscretizeAction(make_reach_env(), 3), "not Discrete"),
    ],
)
def test_wrapper_has_no_memory_where_world_model_does_not_apply(export_path, make_wrapped_env, reason):
    assert Denoise(make_reach_env(), export_path).frame_denoiser.uses_memory
    assert not Denoise(make_wrapped_env(), export_path).frame_denoiser.uses_memory
    with pytest.raises(LitWMError, match=reason):
        Denoise(make_wrapped_env(), export_path, memory=True)


def test_frame_denoiser_without_actions_or_memory_denoises_single_frames(untrained_scma, export_path):
    images, actions = sample_episode(3)
    denoise, without_memory = (FrameDenoiser(SPACE, export_path, memory=memory) for memory in (None, False))
    with pytest.raises(LitWMError, match="no previous frame"):
        denoise(images[0], actions[0])
    assert_same_frames(list(map(denoise, images)), untrained_scma.denoise(images))
    assert_same_frames(list(map(without_memory, images, actions, strict=True)), untrained_scma.denoise(images))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_exported_recurrent_denoiser_equals_wrapper_over_an_episode(untrained_scma, tmp_path, suffix):
    metadata = export_module(
        untrained_scma, path := tmp_path / f"denoiser.{suffix}", "recurrent_denoiser", size="48x64"
    )
    images, actions = sample_episode(50)
    images = images.repeat(3, 1).repeat(4, 2)
    denoise = FrameDenoiser(gym.spaces.Box(0, 255, (48, 64, 3), np.uint8), path, action_repeat=2)
    program = onnxruntime.InferenceSession(path) if suffix == "onnx" else torch.export.load(path).module()
    feature = np.zeros((1, *metadata["inputs"]["feature"]), np.float32)
    for time, (image, action) in enumerate(zip(images, actions, strict=True)):
        inputs = {"image": image[None], "feature": feature, "action": action[None]}
        outputs = program.run(None, inputs) if suffix == "onnx" else program(*map(torch.from_numpy, inputs.values()))
        denoised, feature = map(np.asarray, outputs)
        assert_same_frames(denoised[0], denoise(image, action if time else None))


@pytest.mark.parametrize("size", ["64", "40x72"])
@pytest.mark.parametrize("patch_size", [2, 4, 8])
def test_denoiser_keeps_frame_shape_for_any_patch_size(size, patch_size):
    denoiser = Denoiser(size, "light", "direct", 2, 1, patch_size=patch_size, memory=True)
    pixels = to_pixels(torch.zeros(2, *denoiser.shape, 3, dtype=torch.uint8))
    assert denoiser.blend_prediction(pixels, denoiser(pixels), pixels).shape == pixels.shape
