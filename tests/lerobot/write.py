"""Wrote the two data sets beside it, with LeRobot 0.4.4, which needs an environment of its own."""

import shutil
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA = {"dtype": "video", "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
FEATURES = {
    "observation.images.top": CAMERA,
    "observation.images.wrist": dict(CAMERA),
    "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
    "action": {"dtype": "float32", "shape": (2,), "names": None},
}

if __name__ == "__main__":
    for name, codec in [("av1", "libsvtav1"), ("hevc", "hevc")]:
        root = Path(__file__).parent / name
        shutil.rmtree(root, ignore_errors=True)
        data = LeRobotDataset.create(f"test/{name}", 10, FEATURES, root, vcodec=codec)
        for episode, length in enumerate([7, 9, 5]):
            for t in range(length):
                top = np.full((64, 64, 3), (20 * t, 40 * episode, 30), np.uint8)
                values = top, 255 - top, np.float32([-t, 1]), np.float32([t, 10 * episode + 5])
                data.add_frame(dict(zip(FEATURES, values, strict=True)) | {"task": "count"})
            data.save_episode()
        data.finalize()
