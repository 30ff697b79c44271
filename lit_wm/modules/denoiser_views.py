"""The images that visualise an SCMA module's denoising."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lit_wm.engine.batches import Batch
from lit_wm.evaluation.denoising import iterate_denoised
from lit_wm.modules.world_model_losses import decode_joint_image
from lit_wm.networks.conv import to_pixels

if TYPE_CHECKING:
    from lit_wm.modules.scma import SCMA


def draw_denoising(module: SCMA, denoiser_name: str | None, batch: Batch) -> dict[str, Tensor]:
    """Return the paper's views [T, B, H, W, 3] in [0, 1] of `batch`, under the denoiser called `denoiser_name`."""
    steps = iterate_denoised(module.denoisers.get_policy_runner(denoiser_name), batch["image"], batch["action"])
    distracted, denoised = to_pixels(batch["image"]), to_pixels(torch.stack(list(steps)))
    images = {"cluttered": distracted, "denoised": denoised}
    if module.noisy_model:
        images["re-noised"] = module.noisy_model(denoised)
    if module.agent.has_decoder:
        branch = module.agent.task
        feature = branch.filter_batch(batch | {"image": denoised}, batch["action"]).feature
        for name, state in {"prior": branch.rssm.compute_prior_feature(feature), "posterior": feature}.items():
            images[name] = decode_joint_image(module.agent, state, denoised, batch)
    return {name: (image + 0.5).clamp(0, 1) for name, image in images.items()}
