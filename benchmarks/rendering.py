"""Times lit_wm's renderer or the stock `physics.render` on the same states. Prints the milliseconds as JSON."""

import json
import sys
import time
from collections.abc import Callable

import numpy as np

from lit_wm.envs.dmc import DMC
from lit_wm.envs.gl import disable_mesa_threads

FRAME_COUNT = 60


def measure_rendering(task: str, size: int, fast_render: bool) -> tuple[float, np.ndarray]:
    """Return the median milliseconds for a frame of `task`, and the frames [FRAME_COUNT, size, size, 3]."""
    with DMC(task, size, fast_render=fast_render) as env:
        env.reset(seed=0)
        rng, frames, seconds = np.random.default_rng(0), [], []
        render: Callable[[], np.ndarray] = env.render if fast_render else lambda: env.physics.render(size, size, 0)
        for _ in range(FRAME_COUNT):
            for _ in range(4):
                env.step_physics(np.asarray(rng.uniform(-1, 1, env.action_space.shape)))
            start_time = time.perf_counter()
            frames.append(render())
            seconds.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(seconds)), np.stack(frames)


if __name__ == "__main__":
    # One process for each renderer, because Mesa reads its settings once.
    task, size, renderer, frames_path = sys.argv[1:]
    if renderer == "ours":
        disable_mesa_threads()
    milliseconds, frames = measure_rendering(task, int(size), renderer == "ours")
    np.save(frames_path, frames)
    print(json.dumps(milliseconds))
