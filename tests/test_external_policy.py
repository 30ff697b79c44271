"""Recording an external policy's episodes, adapting a denoiser for that policy, and applying the denoiser."""

import json

import av
import dataset_writers
import fake_envs
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, read_episodes, read_scalar_curves, run_cli, write_clip
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from stable_baselines3.common.vec_env import DummyVecEnv

from lit_wm.cli.main import main
from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import OfflineDataModule
from lit_wm.modules.denoiser_selector import DenoiserSelector
from lit_wm.networks.corruptions import compute_row_median_colours
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.distractor_transfer import transfer_distractors
from lit_wm.runs import load_module
from lit_wm.wrappers import Denoise, FrameDenoiser, Record, VecDenoise

pytestmark = pytest.mark.xdist_group("external_policy")
SMOKE = ["--config", "smoke", "--data.time_limit", 20]


def test_record_saves_frames_action_units_and_unfinished_episodes(tmp_path):
    with Record(fake_envs.Counting(terminate=True), tmp_path) as env:
        for seed in (0, 1):
            env.reset(seed=seed)
            assert [env.step(np.float32([action]))[1] for action in (0.5, -1)] == [1, 2]
        env.reset()
    data = OfflineDataModule(tmp_path, image_size=16)
    assert (len(data.recordings.episodes), data.spec.action_range, data.spec.recorded_repeat) == (2, [[-2], [2]], 1)
    episode = data.open_episode(data.training[0])
    assert episode["image"][:, 0, 0, 0].tolist() == episode["reward"].tolist() == [0, 1, 2]
    assert episode["action"].ravel().tolist() == [0, 0.25, -0.5] and episode["discount"].all()


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """An SCMA run with an external policy, trained as in docs/own-policy.md."""
    directory = tmp_path_factory.mktemp("external_policy")
    with Record(gym.wrappers.TimeLimit(fake_envs.TintedEnv(), 12), directory / "clean") as env:
        for seed in range(4):
            env.reset(seed=seed)
            for _ in range(12):
                env.step(env.action_space.sample())
    clean_flags = ["--module", "Dreamer", "--data.episodes", directory / "clean", "--data.image_size", "16x24"]
    run_cli("fit", "--config", "smoke", *clean_flags, "--run_dir", directory / "pretrained")
    flags = ["--model.pretrained", directory / "pretrained", "--data.task", "fake_envs.TintedEnv"]
    flags += ["--data.env_kwargs.blue", "true", "--model.policy", "fake_envs.make_constant_policy"]
    run_cli("fit", "--module", "SCMA", *SMOKE, *flags, "--run_dir", directory / "run")
    return directory / "run"


def test_external_policy_collects_and_tests_at_pretrained_image_size(adapted):
    for episode in read_episodes(adapted).values():
        assert episode["image"].shape == (21, 16, 24, 3) and (episode["action"][1:] == [-1, 0.5]).all()
    stdout = run_cli("test", "--run_dir", adapted).stdout
    result = json.loads((adapted / "test.json").read_text())
    assert result["returns"] == result["returns_adapted"] == result["returns_warm_start"] == result["returns_unadapted"]
    assert stdout.count("standard error") == 3 and stdout.count("which the run chose") == 1
    # This policy ignores its observation, so the returns tie and the lowest action error is selected.
    errors = {
        name: read_scalar_curves(adapted)[f"denoising/action_error_{name}"][-1][1]
        for name in ("latest", "adapted", "warm_start", "unadapted")
    }
    assert min(errors, key=errors.get).replace("latest", "adapted") == result["chosen"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.policy fake_envs.absent", "cannot import"),
        ("--model.policy fake_envs.make_constant_policy --data.distractors occlusion", "raw observations"),
        ("--data.action_repeat 2", "recordings have action_repeat 1"),
    ],
)
def test_fit_rejects_invalid_policy_settings_before_creating_run(adapted, tmp_path, capsys, flags, message):
    arguments = ["fit", "--module", "SCMA", *SMOKE, "--model.pretrained", adapted.parent / "pretrained"]
    arguments += ["--data.task", "fake_envs.TintedEnv"]
    assert main([*map(str, arguments), *flags.split(), "--run_dir", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_export_at_custom_size_matches_denoise_wrapper(adapted, tmp_path, suffix):
    output_path = tmp_path / f"denoiser{suffix}"
    run_cli("export", "--run_dir", adapted, "--out", output_path, "--size", "32x48", "--denoiser", "warm_start")
    observation = fake_envs.TintedEnv(blue=True).reset(seed=0)[0]
    expected = Denoise(fake_envs.TintedEnv(blue=True), adapted, denoiser="warm_start").reset(seed=0)[0]
    np.testing.assert_array_equal(Denoise(fake_envs.TintedEnv(blue=True), output_path).reset(seed=0)[0], expected)
    if suffix == ".pt2":
        exported = torch.export.load(output_path).module()(torch.from_numpy(observation)).numpy()
    else:
        import onnxruntime

        (exported,) = onnxruntime.InferenceSession(output_path).run(None, {"image": observation})
    assert np.abs(exported.astype(int) - expected).max() <= 2 < np.abs(observation.astype(int) - expected).mean()
    np.testing.assert_array_equal(
        Denoise(fake_envs.TintedEnv(blue=True), adapted, denoiser="unadapted").reset(seed=0)[0], observation
    )


def test_denoise_wrapper_rejects_invalid_export_files(tmp_path):
    (tmp_path / "truncated.pt2").write_bytes(b"PK")
    for path, message in [
        (tmp_path / "truncated.pt2", "damaged"),
        (next((ROOT / "tests" / "released").glob("*.pt2")), "version 0.1.0"),
    ]:
        with pytest.raises(LitWMError, match=message):
            Denoise(fake_envs.TintedEnv(), path)


def test_vec_denoise_denoises_observations_and_terminal_observations(adapted):
    def make_timed_env():
        return gym.wrappers.TimeLimit(fake_envs.TintedEnv(blue=True), 1)

    single_env = Denoise(make_timed_env(), adapted, denoiser="adapted")
    envs = VecDenoise(DummyVecEnv([make_timed_env] * 2), adapted, denoiser="adapted")
    envs.seed(4)
    np.testing.assert_allclose(envs.reset()[0].astype(int), single_env.reset(seed=4)[0], atol=1)
    terminal_observation = envs.step(np.ones((2, 2), np.float32))[3][0]["terminal_observation"]
    np.testing.assert_allclose(terminal_observation.astype(int), single_env.step(np.ones(2, np.float32))[0], atol=1)


def test_denoise_command_keeps_size_order_and_rate_and_protects_input(adapted, tmp_path):
    write_clip(tmp_path / "in.mp4", [0, 80, 160], size=40)
    command = ["denoise", "--run_dir", adapted, "--denoiser", "adapted"]
    run_cli(*command, tmp_path / "in.mp4", tmp_path / "frames")
    run_cli(*command, tmp_path / "in.mp4", tmp_path / "out.mp4")
    denoise = FrameDenoiser(
        gym.spaces.Box(0, 255, (40, 40, 3), np.uint8), load_module(adapted).denoisers.get_denoiser("adapted")
    )
    for path, grey in zip(sorted((tmp_path / "frames").iterdir()), [0, 80, 160], strict=True):
        np.testing.assert_allclose(
            np.asarray(Image.open(path), int), denoise(np.full((40, 40, 3), grey, np.uint8)), atol=3
        )
    (tmp_path / "odd").mkdir()
    for index, frame in enumerate(dataset_writers.make_frames(0, 2, (31, 45))):
        Image.fromarray(frame).save(tmp_path / "odd" / f"{index}.jpg")
    run_cli(*command, tmp_path / "odd", tmp_path / "odd.mp4")
    for name, expected_metadata in [("out", (3, 40, 40, 10)), ("odd", (2, 31, 45, 25))]:
        with av.open(str(tmp_path / f"{name}.mp4")) as video:
            stream = video.streams.video[0]
            assert (stream.frames, stream.cctx.height, stream.cctx.width, stream.average_rate) == expected_metadata
    for source, destination, message in [
        ("in.mp4", "in.mp4", "overlap"),
        ("in.mp4", "odd", "empty directory"),
        ("absent", "x.mp4", "not exist"),
    ]:
        assert message in run_cli(*command, tmp_path / source, tmp_path / destination, ok=False).stderr


class LeftHalfMaskingDenoiser(Denoiser):
    def __init__(self):
        super().__init__(16, "light", "direct", 2, 1)

    def forward(self, pixels):
        return torch.where(torch.arange(16)[:, None] < 8, -0.5, pixels)


@given(st.integers(32, 200), st.integers(32, 200))
def test_frame_denoiser_keeps_detail_only_in_unchanged_regions(height, width):
    image = np.random.default_rng(0).integers(100, 256, (height, width, 3), np.uint8)
    denoised = FrameDenoiser(gym.spaces.Box(0, 255, image.shape, np.uint8), LeftHalfMaskingDenoiser())(image)
    margin = width // 16 + 1
    assert (denoised[:, width // 2 + margin :] == image[:, width // 2 + margin :]).all()
    assert not denoised[:, : width // 2 - margin].any()


class RelightingDenoiser(LeftHalfMaskingDenoiser):
    def forward(self, pixels):
        return (pixels + 0.5) * torch.tensor([2.0, 1.5, 0.5]) - 0.5


def test_frame_denoiser_relights_thin_lines_at_full_resolution():
    image = np.full((240, 320, 3), [60, 80, 200], np.uint8)
    image[120:] //= 2
    image[:, 100] = 20
    denoised = FrameDenoiser(gym.spaces.Box(0, 255, image.shape, np.uint8), RelightingDenoiser())(image)
    assert denoised[30, 99:102] == pytest.approx(np.array([[120, 120, 100], [40, 30, 10], [120, 120, 100]]), abs=3)
    assert denoised[119:121, 200] == pytest.approx(np.array([[120, 120, 100], [60, 60, 50]]), abs=3)


@pytest.mark.parametrize("channels", [None, "first", "last"])
@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4), (4, 84, 84, 1)])
def test_frame_denoiser_rejects_grey_stack_for_any_channel_order(shape, channels):
    with pytest.raises(LitWMError, match="needs colour"):
        FrameDenoiser(gym.spaces.Box(0, 255, shape, np.uint8), LeftHalfMaskingDenoiser(), channels=channels)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=3, max_size=8))
def test_denoiser_selector_selects_best_score_so_far(scores):
    """`scores` has (return, error) pairs: two for the baselines, and then one for each adapted denoiser."""
    latest = torch.nn.Linear(1, 1, bias=False)
    selector, baselines = DenoiserSelector(latest), dict(zip(["warm_start", "unadapted"], scores, strict=False))
    for index, latest_score in enumerate(scores[2:], 2):
        best_score = scores[int(selector.best.weight) if index > 2 else 2]
        candidate_scores = baselines | {"latest": latest_score, "adapted": best_score}
        torch.nn.init.constant_(latest.weight, index)
        returns = {
            name: pair[0] / 7
            for name, pair in candidate_scores.items()
            if name == "latest" or (index == 2 and name in baselines)
        }
        selector.update_selection(latest, returns, {name: pair[1] for name, pair in candidate_scores.items()})
        reward, error = (baselines | {"adapted": scores[int(selector.best.weight)]})[selector.chosen]
        assert (reward, -error) == max((reward, -error) for reward, error in scores[: index + 1])


def test_transfer_distractors_copies_distractor_but_not_source_foreground():
    torch.manual_seed(0)
    source, target = torch.full((2, 50, 3, 16, 16), -0.3)
    source[..., 2:5, 2:5] = target[..., 10:13, 10:13] = 0.4
    median_colours, green = compute_row_median_colours(source), torch.tensor([-0.5, 0.3, -0.5])[:, None, None]
    torch.testing.assert_close(
        transfer_distractors(target, torch.where(source > 0, source, green), source, median_colours),
        torch.where(target > 0, target, green),
        atol=1e-3,
        rtol=0,
    )
    occluded, expected = source.clone(), target.clone()
    occluded[..., 8:12, 8:] = expected[..., 8:12, 8:] = 0.1
    transferred = transfer_distractors(target, occluded, source, median_colours)
    assert 30 < (transferred == expected).flatten(1).all(1).sum() < 50
