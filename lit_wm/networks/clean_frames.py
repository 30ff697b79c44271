"""The clean episodes for the warm start of SCMA's denoiser."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch
from lit_wm.envs.episode import Episode
from lit_wm.networks.conv import to_pixels
from lit_wm.networks.corruptions import compute_row_median_colours


class CleanEpisodeSampler(nn.Module):
    """Holds clean episodes on the module's device, and samples them without host synchronisation."""

    image: Tensor
    action: Tensor
    is_first: Tensor
    median_colours: Tensor
    sample_frames: Tensor
    """At most 256 evenly spaced frames of the episodes, in [-0.5, 0.5]."""

    def __init__(self, episodes: Sequence[Episode], cameras: int = 1) -> None:
        super().__init__()
        self.cameras = cameras
        self.row_count = sum(len(episode["action"]) for episode in episodes)
        if not self.row_count:
            return
        self.keys = ["image", "action", *{"vector"} & set(episodes[0])]
        arrays = {key: torch.from_numpy(np.concatenate([episode[key] for episode in episodes])) for key in self.keys}
        arrays["is_first"] = torch.cat([torch.arange(len(episode["action"])) == 0 for episode in episodes])
        arrays["sample_frames"] = to_pixels(arrays["image"][:: 1 + self.row_count // 256])
        views = arrays["sample_frames"].movedim(-1, 1).chunk(cameras, 3)
        arrays["median_colours"] = torch.stack([compute_row_median_colours(view) for view in views])
        for name, array in arrays.items():
            self.register_buffer(name, array, persistent=False)

    def add_column(self, key: str, rows: Tensor) -> None:
        """Include `rows`, which has one entry for each frame, in every batch under `key`."""
        self.register_buffer(key, rows, persistent=False)
        self.keys.append(key)

    def sample_batch(self, size: int, length: int) -> Batch:
        if not self.row_count:
            raise LitWMError("Training SCMA requires clean_episodes, which checkpoints omit. Pass them when loading.")
        device = self.image.device
        starts = torch.randint(len(self.image) - length + 1, (size,), device=device)
        rows = starts + torch.arange(length, device=device)[:, None]
        return {key: getattr(self, key)[rows] for key in [*self.keys, "is_first"]}

    def apply_per_camera(self, transform: Callable[..., Tensor], *frames: Tensor) -> Tensor:
        """Return `transform(*views, median_colours)` of each camera's planar views in `frames` [N, H, W, 3]."""
        views = [pixels.movedim(-1, 1).contiguous().chunk(self.cameras, 3) for pixels in frames]
        camera_arguments = zip(*views, self.median_colours.unbind(), strict=True)
        with torch.autocast(frames[0].device.type, enabled=False):
            return torch.cat([transform(*arguments) for arguments in camera_arguments], 3).movedim(1, -1)
