"""Failures of the GPU, the compiler or a fast path technique. These tests need no GPU."""

import json
import os

import pytest
import torch
from helpers import assert_same_run, clone_state_dict, make_batch, make_module, run_cli, run_fit

from lit_wm.common.errors import LitWMError
from lit_wm.engine import gpu
from lit_wm.engine.fast_path import EAGER, FastPath, find_gradient_mismatch, measure_tolerances, validate_fast_path

ALL_TECHNIQUES = FastPath(graph=True, streams=True, compile=True)


def get_tolerances(reference):
    return dict.fromkeys(reference, 0.6)


def raise_capture_error(gradient):
    raise RuntimeError("operation not permitted when stream is capturing\nand 150 more lines")


@pytest.mark.parametrize("technique", ["graph", "streams", "compile"])
@pytest.mark.parametrize(
    ("corrupt_gradient", "reason"),
    [
        (raise_capture_error, "RuntimeError: operation not permitted when stream is capturing"),
        (torch.zeros_like, "the gradient of actor has a relative error of 100%"),
        (lambda gradient: gradient / 2.02, "the gradient of actor has a relative error of 50%"),
        (lambda gradient: gradient * torch.nan, "the gradient of actor has a relative error of nan%"),
    ],
)
def test_validate_fast_path_disables_only_failing_technique(technique, corrupt_gradient, reason):
    def compute_gradients(fast):
        actor = torch.tensor([3.0, 4.0]) * (1 if fast == EAGER else 1.01)
        return {"model": torch.zeros(2), "actor": corrupt_gradient(actor) if getattr(fast, technique) else actor}

    expected = FastPath(**{"compile": True, technique: False})
    assert validate_fast_path(ALL_TECHNIQUES, compute_gradients, get_tolerances) == (expected, {technique: reason})


def test_validate_fast_path_ignores_non_finite_reference_gradients():
    assert validate_fast_path(ALL_TECHNIQUES, lambda fast: {"model": torch.tensor([torch.nan])}, get_tolerances) == (
        ALL_TECHNIQUES,
        {},
    )


@pytest.mark.parametrize("name", ["AD3", "Dreamer v3", "IAG", "IAG coarse"])
def test_measured_fp32_tolerance_rejects_a_gradient_that_is_a_tenth_off(name):
    module = make_module(name)
    module.configure_optimizers()
    before, compute = clone_state_dict(module), lambda: module.compute_gradients(make_batch())
    tolerances = measure_tolerances(module, compute, "fp32", reference := compute())
    torch.testing.assert_close(clone_state_dict(module), before, rtol=0, atol=0)
    assert find_gradient_mismatch(compute(), reference, tolerances) is None
    assert "10%" in find_gradient_mismatch(
        {key: 1.1 * value for key, value in reference.items()}, reference, tolerances
    )


@pytest.mark.parametrize("name", ["AD3 v3", "IAG"])
def test_compute_gradients_restores_weights_and_rng(name):
    results = []
    for call_count in (0, 1):
        module = make_module(name, **{"image_warm_up": 5, "vision": "patches"} if "AD3" in name else {})
        module.configure_optimizers()
        for _ in range(call_count):
            assert all(
                gradient.any() for key, gradient in module.compute_gradients(make_batch()).items() if key != "actor"
            )
        module.update(make_batch())
        results.append((clone_state_dict(module), module.pop_metrics()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_fit_without_compiler_logs_and_records_fallback_and_matches_eager(finished_run, tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    log = run_fit(tmp_path / "run", "--model.fast.compile", "true", env=env).stderr
    assert log.count("disabled model.fast.compile") == 1 and "Traceback" not in log
    launches = json.loads((tmp_path / "run" / "launches.json").read_text())["launches"]
    assert "C compiler" in launches[-1]["turned_off"]["AD3.compile"]
    assert_same_run(tmp_path / "run", finished_run)


def test_out_of_memory_error_names_batch_size_that_fits():
    module = make_module("Dreamer")
    module.configure_optimizers()

    def raise_if_batch_too_large(encoder, inputs):
        if len(inputs[0]) > 7 * 4:
            raise torch.OutOfMemoryError

    module.task.encoder.register_forward_pre_hook(raise_if_batch_too_large)
    with pytest.raises(LitWMError, match=r"with a batch of 16\. A batch_size of 6 would fit"):
        module.update(make_batch(size=16))


def install_fake_nvidia_smi(directory, output_line):
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output_line}'\n")
    (directory / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}


@pytest.mark.parametrize(
    ("driver", "capability", "remedy"),
    [(580, 7.0, "cu126"), (550, 9.0, "cu126"), (570, 12.0, "cu128"), (580, 8.6, "cu130"), (470, 8.0, "Upgrade")],
)
def test_gpu_remedy_matches_driver_and_compute_capability(driver, capability, remedy):
    assert remedy in gpu.GPUInfo("test GPU", driver, capability).remedy


def test_unusable_gpu_stops_fit_and_names_wheel(tmp_path):
    env = install_fake_nvidia_smi(tmp_path, "Tesla V100-SXM2-16GB, 535.183.01, 7.0")
    stderr = run_fit(tmp_path / "run", env=env, ok=False).stderr
    assert "cannot use the Tesla V100" in stderr and "cu126" in stderr and not (tmp_path / "run").exists()
    assert "cu126" in run_cli("doctor", env=env, ok=False).stdout


def test_check_gpu_usable_reports_wheel_without_kernels(monkeypatch):
    def raise_no_kernel_error(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", raise_no_kernel_error)
    with pytest.raises(LitWMError, match=r"(?s)no kernel image.*--trainer.accelerator cpu"):
        gpu.check_gpu_usable(torch.device("cuda", 0))
