"""The `test` command: evaluates a checkpoint in the simulator and records a video, or evaluates it on recordings."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lit_wm.callbacks import Testing
from lit_wm.cli.app import App
from lit_wm.common.errors import LitWMError
from lit_wm.common.files import open_atomic_file
from lit_wm.datamodules import OfflineDataModule
from lit_wm.engine.gpu import check_gpu_usable
from lit_wm.envs import EnvSpec
from lit_wm.evaluation.image_grids import make_filmstrip
from lit_wm.modules import SCMA
from lit_wm.modules.denoiser_set import DenoiserSet
from lit_wm.runs.checkpoints import get_checkpoint_path, get_data_state, load_checkpoint, load_weights
from lit_wm.runs.run_directory import save_settings
from lit_wm.wrappers.sources import load_scma

RETURN_LABELS = {
    "adapted": "Adapted",
    "warm_start": "The warm start alone",
    "unadapted": "No denoiser",
    "clean": "No distractor and no denoiser",
}


def run_command(argv: list[str]) -> int:
    _print_result(run_test(argv))
    return 0


def run_test(argv: list[str]) -> dict[str, Any]:
    """Run the test that the flags in `argv` describe, save its outputs, and return its result."""
    app = App("test", argv)
    data, path = app.datamodule, get_checkpoint_path(app.checkpoint_run_dir, app.config.checkpoint)
    checkpoint, details = load_checkpoint(path), {"checkpoint": path.name, "denoiser": app.config.denoiser}
    if app.config.denoiser and not isinstance(data, OfflineDataModule):
        raise LitWMError("--denoiser requires data.episodes. In a simulator, pass the SCMA run as --run_dir.")
    denoisers = load_scma(app.config.denoiser).denoisers if app.config.denoiser else None
    testing = Testing(denoisers.score_recordings if denoisers else None, details)
    trainer, training_env = app.build_trainer(testing), EnvSpec(**checkpoint["env"])
    try:
        if isinstance(data, OfflineDataModule):
            data.set_action_range_from(training_env)
            is_training_path = app.saved_settings["data"].get("episodes") == data.episodes
            if is_training_path and not data.matches_fingerprint(get_data_state(checkpoint)):
                raise LitWMError(f"data.episodes {data.episodes} has changed, and the run lists no training episodes.")
        else:
            data.spec.check_action_scale(training_env)
            if not issubclass(app.module_class, SCMA):  # SCMA uses the pretrained agent's policy.
                training_env.check_policy_trained()
        # `terminates` determines the module's heads, so it must match the checkpoint, not the test environment.
        model = app.build_module(replace(data.spec, terminates=training_env.terminates))
        if isinstance(model, SCMA):
            checkpoint["state_dict"] = model.merge_denoiser_state(checkpoint["state_dict"])
            details |= {"pretrained": model.pretrained_path, "pretrained_steps": model.agent.trained_steps}
        load_weights(model, checkpoint, path)
        if trainer.strategy.root_device.type == "cuda":
            check_gpu_usable(trainer.strategy.root_device)
        if app.run_dir != app.checkpoint_run_dir:  # `Testing` saves only in a directory with a config.yaml.
            save_settings(app.run_dir, app.saved_settings)
        trainer.test(model, data, verbose=False)
        denoisers = denoisers or (model.denoisers if isinstance(model, SCMA) else None)
        if denoisers and isinstance(data, OfflineDataModule) and trainer.is_global_zero:
            _write_denoising_image(app.run_dir / "test.png", denoisers, data)
    finally:
        data.teardown("test")
    return testing.result


def _write_denoising_image(path: Path, denoisers: DenoiserSet, data: OfflineDataModule) -> None:
    """Write frames of the first held-out episode to `path`, before and after the chosen denoiser."""
    frames = next(data.iterate_held_out_batches())["image"][:, :1]
    rows = {"before": frames.numpy(), "after": denoisers.get_policy_runner().denoise(frames).cpu().numpy()}
    with open_atomic_file(path) as file:
        make_filmstrip(rows).save(file, "PNG")
    print(f"The chosen denoiser is {denoisers.chosen}. {path} shows frames before and after it.")


def _print_result(result: dict[str, Any]) -> None:
    for name in (name for name in result if name.startswith("losses")):
        print(f"{name}: {', '.join(f'{key} {value:.4g}' for key, value in result[name].items())}")
    if "returns" in result:
        note = f" {count} more diverged and are excluded." if (count := result["diverged_episodes"]) else ""
        print(f"Return {result['mean']:.1f} ± {result['std']:.1f} over {len(result['returns'])} episodes.{note}")
    if "success" in result:
        print(f"Success rate {result['success']:.0%}.")
    for name, label in RETURN_LABELS.items():
        if returns := result.get(f"returns_{name}"):
            error = f" (standard error {stdev(returns) / len(returns) ** 0.5:.1f})" if len(returns) > 1 else ""
            print(f"  {label}: {fmean(returns):.1f}{error}{', which the run chose' * (name == result['chosen'])}")
