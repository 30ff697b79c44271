"""Utilities that run the command line, read run directories, and build small modules and batches."""

import os
import subprocess
import sys
import time
from pathlib import Path

import forking
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_wm.envs import EnvSpec
from lit_wm.modules import IAGSettings
from lit_wm.runs.checkpoints import get_data_state
from lit_wm.settings.constructors import find_module
from lit_wm.settings.files import find_config, read_config

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [f"{ROOT}/tests", f"{ROOT}/benchmarks", os.getenv("PYTHONPATH")])),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
LIT_WM = [sys.executable, "-m", "lit_wm"]
TINY = ["--config", str(ROOT / "tests" / "tiny.yaml")]
TINY_V3 = ["--config", "v3", *TINY, "--model.stoch_classes", "3"]
CYCLE = 100
"""`data.cycle_steps` in TINY."""


def run_cli(*arguments, ok=True, env=None, cwd=ROOT, launcher=None):
    """Run `arguments` and assert success == `ok`. With `launcher` or `env`, use a new interpreter and not a fork."""
    argv, environment = list(map(str, arguments)), ENVIRONMENT | (env or {})
    if launcher or env:
        command = [*(launcher or LIT_WM), *argv]
        result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=900)
    else:
        result = forking.run_forked(argv, environment, cwd, timeout=900)
    assert (result.returncode == 0) == ok, result.stdout + result.stderr
    return result


def run_fit(run_dir, *arguments, **options):
    return run_cli("fit", *TINY, "--run_dir", run_dir, *arguments, **options)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def read_events(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0, "images": 0}).Reload()


def read_scalar_curves(run_dir):
    events = read_events(run_dir)
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_final_scalars(run_dir):
    return {tag: curve[-1][1] for tag, curve in read_scalar_curves(run_dir).items()}


def read_checkpoint(run_dir, name="last"):
    return torch.load(run_dir / "checkpoints" / f"{name}.ckpt", weights_only=True)


def read_data_state(run_dir):
    return get_data_state(read_checkpoint(run_dir))


def read_episodes(run_dir):
    return {path.name: dict(np.load(path)) for path in sorted((run_dir / "episodes").glob("*.npz"))}


def assert_same_run(first, second):
    """Assert that the runs `first` and `second` have bit-identical weights, optimiser states, episodes and curves."""
    checkpoints = read_checkpoint(first), read_checkpoint(second)
    assert len({(checkpoint["global_step"], checkpoint["epoch"]) for checkpoint in checkpoints}) == 1
    torch.testing.assert_close(*(checkpoint["state_dict"] for checkpoint in checkpoints), rtol=0, atol=0)
    assert len({repr(get_data_state(checkpoint) | {"run_id": None}) for checkpoint in checkpoints}) == 1
    states = [[optimizer["state"] for optimizer in checkpoint["optimizer_states"]] for checkpoint in checkpoints]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    np.testing.assert_equal(read_episodes(first), read_episodes(second))
    first_curves, second_curves = read_scalar_curves(first), read_scalar_curves(second)
    for tag in ("train/return", "train/model_loss", "train/loss", "iag/loss"):
        assert first_curves.get(tag) == second_curves.get(tag), tag


def write_clip(path, grey_levels, size=32):
    import av

    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=10, options={"qp": "0"})
        stream.cctx.width = stream.cctx.height = size
        for grey_level in grey_levels:
            image = np.full((size, size, 3), grey_level, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


V1 = read_config(Path(__file__).parent / "released" / "dreamer" / "config.yaml")["model"]
"""DreamerV1's networks and loss weights, which the hand-computed values assume."""
V1 = {name: value for name, value in V1.items() if name not in ("fast", "inverse_dynamics_weight")}
V3 = read_config(find_config("v3"))["only_for"]["Dreamer"]["model"] | {"stoch_classes": 3, "reference_size": None}
del V3["inverse_dynamics_weight"]
SMALL_IAG = IAGSettings(networks="residual", size=3, channels=8, projection_size=16)
PLAIN_AD3 = {"mask_weight": 0.0, "still_weight": 1.0, "distractor_scale": 1.0}
PLAIN_AD3 |= {"distractor_inverse_weight": 3.0, "inverse_dynamics_weight": 10.0}
PAPER_TIA = {"dissociation_weight": 20_000.0, "adversary_updates": 20}


def make_module(name, terminates=False, image_size=16, discrete=False, **settings):
    """Return a small, seeded module. `name` is its class name, optionally followed by ` v3` or ` coarse`."""
    torch.manual_seed(0)
    env, (name, *variants) = EnvSpec(image_size, 2, terminates, discrete=discrete), name.split()
    common = {"cnn_depth": 4, "mlp_width": 16}
    if name not in ("IAG", "InverseDynamics"):
        common |= {"deter_size": 12, "stoch_size": 4, "horizon": 4, "free_nats": 0.0, "inverse_dynamics_weight": 0.0}
        common = V1 | (V3 if "v3" in variants else {}) | common
    iag = {"iag": IAGSettings(size=3) if "coarse" in variants else SMALL_IAG}
    defaults = {"IAG": iag, "AD3": common | iag | PLAIN_AD3, "TIA": common | PAPER_TIA}.get(name, common)
    return find_module(name)(env, **defaults | settings)


def set_output(mlp, values):
    with torch.no_grad():
        mlp.layers[-1].weight.zero_()
        mlp.layers[-1].bias[: len(values)] = torch.as_tensor(values)


def make_batch(length=4, size=5, image_size=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "image": torch.randint(256, (length, size, image_size, image_size, 3), dtype=torch.uint8, generator=generator),
        "action": torch.rand(length, size, 2, generator=generator) * 2 - 1,
        "reward": torch.rand(length, size, generator=generator),
        "twin_action": torch.rand(length, size, 2, generator=torch.Generator().manual_seed(seed + 1)),
        "discount": torch.ones(length, size),
        "is_first": torch.zeros(length, size, dtype=torch.bool),
        "implicit_action": torch.randint(2, (length, size, 9), dtype=torch.uint8, generator=generator),
    }


def clone_state_dict(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}
