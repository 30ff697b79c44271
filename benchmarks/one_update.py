"""Times and profiles one module's update on a batch that is already on the device, like `sheeprl_update.py`."""

import json
import sys
import time
from typing import Any

import torch
from harness import get_device

from lit_wm.engine.allocator import reuse_freed_memory
from lit_wm.engine.batches import make_random_batch
from lit_wm.engine.fast_path import compute_relative_errors
from lit_wm.envs import EnvSpec
from lit_wm.modules import Learner
from lit_wm.settings.constructors import find_module
from lit_wm.trainer.config import load_settings

ACTION_SIZE = 6
PROFILED_UPDATES, MAX_LISTED_KERNELS = 3, 40


def measure_update(
    module: str,
    batch_size: int,
    length: int,
    warm_up: int,
    updates: int,
    preset: str | None = None,
    image_size: int = 64,
    **settings: Any,
) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    reuse_freed_memory()
    module_class = find_module(module)
    settings = load_settings(*[preset] if preset else [], module=module_class)["model"] | settings
    learner: Learner = module_class(EnvSpec(image_size, ACTION_SIZE), **settings).to(get_device())
    learner.bf16 = on_gpu
    learner.configure_optimizers()
    with get_device():
        batch = make_random_batch(learner.env, length, batch_size)
        if iag := getattr(learner, "labeller", None):
            batch["implicit_action"] = torch.rand(length, batch_size, iag.label_size)

    def run_updates(count: int) -> float:
        """Run `count` updates, and return the time at which the device has finished them."""
        for _ in range(count):
            learner.update(batch)
        if on_gpu:
            torch.cuda.synchronize()
        return time.time()

    start_time = run_updates(0)
    results: dict[str, Any] = {"seconds_to_warm_up": run_updates(warm_up) - start_time}
    results["turned_off"] = learner.disabled_techniques
    results["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9 if on_gpu else None
    fast_gradients = learner.compute_gradients(batch, learner.fast.resolve_for(learner.device))
    results["gradient_errors"] = compute_relative_errors(fast_gradients, learner.compute_gradients(batch))
    torch.cuda.empty_cache()
    print("ready", flush=True)
    sys.stdin.readline()
    start_time = run_updates(1)
    results["ms"] = 1000 * (run_updates(updates) - start_time) / updates
    print(json.dumps(results), flush=True)  # Printed first, as the profiler crashes if the driver denies access.
    with torch.profiler.profile() as profile:
        run_updates(PROFILED_UPDATES)
    time_attribute = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    times = [(getattr(event, time_attribute) / 1000, event.count, event.key) for event in profile.key_averages()]
    kernels = sorted(((ms / PROFILED_UPDATES, n // PROFILED_UPDATES, key) for ms, n, key in times if ms), reverse=True)
    return results | {
        "parameters": sum(parameter.numel() for parameter in learner.parameters()),
        "kernels": sum(count for _, count, _ in kernels),
        "profile": [f"{ms:.3f} ms, {count} x {name[:120]}" for ms, count, name in kernels[:MAX_LISTED_KERNELS]],
    }


if __name__ == "__main__":
    print(json.dumps(measure_update(**json.loads(sys.argv[1]))))
