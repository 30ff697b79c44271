"""Denoiser metrics: the error against paired clean frames, which training never uses, and the action error."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_wm.common.names import DENOISERS
from lit_wm.engine.batches import Batch
from lit_wm.engine.protocols import SupportsDenoising
from lit_wm.envs.episode import Episode

FRAMES_PER_CHUNK, SCORED_FRAME_COUNT = 128, 4096


def compute_action_error(
    denoiser: SupportsDenoising, predict_actions: Callable[[Tensor], Tensor], episodes: Sequence[Batch]
) -> float:
    """Return the mean squared error of `predict_actions` on denoised frames [T, 1, H, W, 3] from `episodes`.

    The frames are denoised without memory, because the world model's prediction would reveal the actions.
    """
    chunks = [(rows, start) for rows in episodes for start in range(0, len(rows["action"]) - 1, FRAMES_PER_CHUNK)]
    errors = []
    for rows, start in chunks[:: 1 + sum(len(rows["action"]) for rows in episodes) // SCORED_FRAME_COUNT]:
        image, action = (rows[key][start : start + FRAMES_PER_CHUNK + 1] for key in ("image", "action"))
        errors.append(((predict_actions(denoiser.denoise(image)[:, None])[:, 0].cpu() - action[1:]) ** 2).sum(-1))
    return float(torch.cat(errors).mean())


@torch.no_grad()
def iterate_denoised(denoiser: SupportsDenoising, images: Tensor, actions: Tensor) -> Iterator[Tensor]:
    """Yield each step of the uint8 episodes `images` [T, B, H, W, 3] as the policy receives it, with any memory."""
    recurrent = denoiser.recurrent_denoiser
    yield from recurrent.iterate_denoised(images, actions) if recurrent else map(denoiser.denoise, images)


def compute_paired_error(denoiser: SupportsDenoising, episodes: list[Episode]) -> float:
    """Return the mean over `episodes` of a denoised frame's summed squared error, for pixels in [0, 1]."""
    image, clean, action = (
        pad_sequence([torch.from_numpy(episode[key]) for episode in episodes]) for key in ("image", "clean", "action")
    )
    steps = zip(iterate_denoised(denoiser, image, action), clean, strict=True)
    errors = torch.stack([((frames.cpu() / 255 - target / 255) ** 2).sum((1, 2, 3)) for frames, target in steps])
    lengths = torch.tensor([len(episode["image"]) for episode in episodes])
    return float(errors[torch.arange(len(errors))[:, None] < lengths].mean())


def compute_paired_errors(
    runners: dict[str, SupportsDenoising], episodes: list[Episode], main_name: str
) -> dict[str, float]:
    """Return the paired error of each of `runners` on `episodes`. The key `error` holds that of `main_name`."""
    if "clean" not in episodes[0]:
        return {}
    errors = {
        name: compute_paired_error(runners[name], episodes) for name in runners if name in (main_name, *DENOISERS)
    }
    return {"error": errors[main_name]} | {f"error_{name}": errors[name] for name in DENOISERS if name in errors}
