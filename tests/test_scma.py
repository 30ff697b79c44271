import json
import shutil
import weakref

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    clone_state_dict,
    make_batch,
    read_events,
    read_scalar_curves,
    run_cli,
    run_fit,
)
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lit_wm.cli.app import App
from lit_wm.cli.main import main
from lit_wm.engine.compilation import use_compile_backend
from lit_wm.envs import EnvSpec
from lit_wm.modules import SCMA
from lit_wm.modules.scma import FLOORED_TERMS
from lit_wm.networks.corruptions import compute_row_median_colours, corrupt_frames
from lit_wm.networks.denoisers import Denoiser

SPEC = EnvSpec(16, 2, task="synthetic_reach")
LOSSES = ["self_consistency", "noisy", "reward", "kl", "inverse_dynamics", "anchor", "mask", "transplant"]


def make_scma(pretrained, **settings):
    torch.manual_seed(0)
    return SCMA.from_run(pretrained, SPEC, **{"width": 4, "blocks": 1} | settings)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_trains_denoiser_and_no_frozen_network(tiny_pretrained, loss):
    weights = {f"{name}_weight": 2.0 * (name == loss) for name in LOSSES}
    module = make_scma(tiny_pretrained, form="mask_bias", **weights)
    objectives, terms = module.losses(make_batch())
    assert objectives["loss"].item() == pytest.approx(2 * terms[f"{loss}_loss"].item())
    objectives["loss"].backward()
    modules_with_gradient = {
        name.split(".")[0] for name, p in module.named_parameters() if p.grad is not None and p.grad.any()
    }
    assert modules_with_gradient == {"denoiser"} | ({"noisy_model"} if loss == "noisy" else set())


@pytest.mark.parametrize("loss", FLOORED_TERMS)
def test_floored_loss_has_gradient_only_above_clean_floor(tiny_pretrained, loss):
    module = make_scma(tiny_pretrained, **{f"{name}_weight": f"{name}_loss" == loss for name in LOSSES})
    module.finish_warm_start(4)
    assert module.floors[FLOORED_TERMS.index(loss)] > 0
    for floor, has_gradient in [(1e9, False), (0, True)]:
        module.floors[FLOORED_TERMS.index(loss)] = floor
        module.losses(make_batch()).objectives["loss"].backward()
        assert module.denoiser.network.last.bias.grad.any() == has_gradient


def test_reward_free_mode_ignores_rewards(tiny_pretrained):
    batch = make_batch()
    batch["reward"].fill_(torch.nan)
    assert make_scma(tiny_pretrained, reward_weight=0).losses(batch).objectives["loss"].isfinite()


def test_noisy_loss_weight_decays_to_zero(tiny_pretrained):
    module = make_scma(tiny_pretrained, noisy_fade_updates=4, **{f"{name}_weight": name == "noisy" for name in LOSSES})
    module.configure_optimizers()
    noisy_weights = []
    for _ in range(6):
        module.update(make_batch())
        metrics = module.pop_metrics()
        noisy_weights.append(metrics["loss"] / metrics["noisy_loss"])
    assert noisy_weights == pytest.approx([1, 0.75, 0.5, 0.25, 0, 0])


@pytest.mark.parametrize(("form", "grey"), [("direct", 0.5), ("mask", 0.4), ("mask_bias", 0.4)])
@pytest.mark.parametrize("backbone", ["light", "resnet"])
def test_denoiser_forms_match_manual_calculation(backbone, form, grey):
    denoiser = Denoiser(16, backbone, form, 4, 1)
    for parameter in denoiser.parameters():
        torch.nn.init.zeros_(parameter)
    image, mask = denoiser.denoise_with_mask(torch.full((2, 3, 16, 16, 3), 0.8 - 0.5))
    torch.testing.assert_close(image + 0.5, torch.full((2, 3, 16, 16, 3), grey))
    assert (mask == (0 if form == "direct" else 0.5 * 16 * 16 * 3)).all()


def test_corrupt_frames_stays_in_range_and_leaves_some_frames_unchanged():
    torch.manual_seed(0)
    frames = torch.full((400, 3, 16, 16), -0.3)
    frames[..., 8:11, 8:11] = 0.4
    corrupted = corrupt_frames(frames, compute_row_median_colours(frames))
    unchanged_fraction = ((corrupted - frames).abs().amax((1, 2, 3)) < 1e-4).float().mean()
    assert corrupted.abs().max() <= 0.5 and 0.08 < unchanged_fraction < 0.2


def test_scma_supports_fast_path(tiny_pretrained):
    module = make_scma(tiny_pretrained)
    with use_compile_backend("aot_eager"):
        module.losses(make_batch()).objectives["loss"].backward()
    module.zero_grad()
    module.configure_optimizers()
    for learner, sample_batch in [
        (module, make_batch),
        (module.warm_start, lambda: module.warm_start.clean.sample_batch(4, length=2)),
    ]:
        before, batch = clone_state_dict(module.denoiser), sample_batch()
        learner.update(batch)
        assert not any(torch.equal(before[key], value) for key, value in clone_state_dict(module.denoiser).items())
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # Reading a tensor's value raises here.
            learner.update({key: mode.from_tensor(value) for key, value in batch.items()})


def test_scma_configs_match_their_names_and_paper_preset():
    paths = [
        path
        for path in (ROOT / "configs").glob("scma_*.yaml")
        if not {"synthetic", "robosuite"} & set(path.stem.split("_"))
    ]
    assert len(paths) == 20
    for path in paths:
        settings = App("fit", ["--config", path.stem, "--config", "paper"]).get_settings()
        data, model = settings["data"], settings["model"]
        assert path.stem == f"scma_{data['task']}_{data['distractors'][0]}"
        assert path.with_name(f"dreamer_{data['task']}.yaml").exists()
    assert [model[f"{name}_weight"] for name in LOSSES] == [1, 1, 1, 0, 0, 0, 0, 0]
    assert (model["backbone"], model["warm_start_updates"]) == ("resnet", 0)
    assert (data["batch_size"], data["sequence_length"]) == (55, 50)


class PeakMemoryTracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storage_bytes, self.peak_bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.storage_bytes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self.storage_bytes.values()))
        return result


@pytest.mark.slow
def test_paper_preset_fits_24_gb(tmp_path):
    """Measure the peak size of live tensors in an fp32 forward and backward pass, using fake tensors."""
    size_flags = ["--model.cnn_depth", 32, "--model.deter_size", 200, "--model.mlp_width", 400]
    run_cli("fit", "--config", "dreamer_walker_walk", "--config", "smoke", *size_flags, "--run_dir", tmp_path)
    app = App(
        "fit", ["--config", "scma_walker_walk_occlusion", "--config", "paper", "--model.pretrained", str(tmp_path)]
    )
    model = app.build_module()
    app.datamodule.teardown("fit")
    batch = make_batch(50, 55, 64) | {"action": torch.zeros(50, 55, 6)}
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, PeakMemoryTracker() as tracker:
        model.losses({key: mode.from_tensor(value) for key, value in batch.items()}).objectives["loss"].backward()
    print(f"{tracker.peak_bytes / 1e9:.1f} GB")
    assert 1e9 < tracker.peak_bytes < 16e9


def test_scma_run_is_self_contained_and_resumes_exactly(tiny_pretrained, tmp_path):
    pretrained = shutil.copytree(tiny_pretrained, tmp_path / "pretrained")
    flags = ["--module", "SCMA", "--model.pretrained", pretrained, "--data.distractors", "occlusion"]
    run_fit(tmp_path / "uninterrupted", *flags)
    run_fit(tmp_path / "resumed", *flags, "--env_steps", 100)
    shutil.rmtree(pretrained)
    run_fit(tmp_path / "resumed", *flags)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.slow
def test_denoiser_trains_on_dmc_task_and_is_tested_on_another(tmp_path):
    for task in ("walker_walk", "cartpole_swingup"):
        run_cli("fit", "--config", f"dreamer_{task}", "--config", "smoke", "--run_dir", tmp_path / task)
    run_flags = ["--run_dir", tmp_path / "scma"]
    config_flags = ["--config", "scma_walker_walk_moving_view", "--config", "smoke"]
    run_cli("fit", *config_flags, "--model.pretrained", tmp_path / "walker_walk", *run_flags)
    description = read_events(tmp_path / "scma").SummaryMetadata("reconstruction/still").summary_description
    assert all(f"- {name}:" in description for name in ("cluttered", "denoised", "prior", "posterior"))
    assert {"denoising/error", "denoising/error_warm_start", "eval/return_warm_start"} < set(
        read_scalar_curves(tmp_path / "scma")
    )
    run_cli("test", *run_flags, "--data.task", "cartpole_swingup", "--model.pretrained", tmp_path / "cartpole_swingup")
    test_result = json.loads((tmp_path / "scma" / "test.json").read_text())
    assert test_result["environment"]["task"] == "cartpole_swingup" and len(test_result["returns_warm_start"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --model.pretrained"),
        ("--model.pretrained nowhere", "not a run directory"),
        ("--model.pretrained {distracted}", "was not trained on clean pixels"),
        ("--model.pretrained {clean} --data.action_repeat 1", "has action_repeat 2, but this run has 1"),
        ("--model.pretrained {clean} --data.task cheetah_run", "has action_size 2, but this run has 6"),
        ("--model.pretrained {clean} --data.task finger_spin", "has task synthetic_reach"),
    ],
)
def test_invalid_pretrained_run_error_includes_pretraining_command(
    tiny_pretrained, finished_run, capfd, flags, message
):
    argv = flags.format(clean=tiny_pretrained, distracted=finished_run).split()
    assert main(["fit", *TINY, "--module", "SCMA", *argv]) == 1
    error_line, command = capfd.readouterr().err.splitlines()
    assert message in error_line and command.startswith("python -m lit_wm fit --module Dreamer --data.task")


def test_finish_warm_start_resets_denoiser_selection(tiny_pretrained):
    module = make_scma(tiny_pretrained)
    module.choice.update_selection(
        module.denoiser, {"latest": 1, "unadapted": 900}, dict.fromkeys(module.denoisers.get_denoisers(), 0)
    )
    assert module.denoisers.chosen == "unadapted"
    module.finish_warm_start(4)
    assert module.denoisers.get_denoiser() is module.denoiser and not module.choice.returns.any()
