"""The base class of AD3 and TIA."""

from typing import Literal

import torch
from torch import Tensor, nn

from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.updater import Group
from lit_wm.modules.dreamer import Dreamer, Terms
from lit_wm.networks.branch import Branch, Posterior
from lit_wm.networks.conv import to_pixels
from lit_wm.networks.dense import init_glorot
from lit_wm.networks.mixture import PixelErrors, compute_pixel_errors, mix_images
from lit_wm.networks.planes import PlaneLayout

MaskSource = Literal["task", "both"]
INITIAL_MASK_LOGIT = -2.0
"""With mask_from="task", the mixer's initial bias. It assigns every pixel to the distractor branch."""


class TwoBranches(Dreamer):
    """A Dreamer with a distractor branch, which the policy ignores, and a mask that mixes the branches' images."""

    needs_camera = True
    decoder_channels = 6  # An image, and three features for the mask.

    def add_distractor_branch(self, action_size: int, mask_from: MaskSource = "both", scale: float = 1.0) -> None:
        self.check_has_decoder("A distractor branch")
        self.distractor = self.make_branch(action_size, scale)
        self.loss_weights["kl_distractor_loss"] = 1.0
        self.mixer = nn.Linear(6, 1)
        init_glorot(self.mixer)
        self.mask_from = mask_from
        if mask_from == "task":
            nn.init.constant_(self.mixer.bias, INITIAL_MASK_LOGIT)

    def get_branches(self, batch: Batch) -> dict[str, tuple[Branch, Tensor]]:
        return super().get_branches(batch) | {"distractor": (self.distractor, self.get_distractor_action(batch))}

    def get_distractor_action(self, batch: Batch) -> Tensor:
        return batch["action"]

    def compute_reconstruction_terms(self, posteriors: dict[str, Posterior], batch: Batch) -> tuple[Terms, Terms]:
        pixels = self.compute_pixel_errors(posteriors["task"].feature, posteriors["distractor"].feature, batch["image"])
        terms = {"image_loss": pixels.joint} | self.compute_separation_terms(pixels, posteriors, batch)
        return terms, {"mean_mask": pixels.mean_mask.mean()}

    def compute_separation_terms(self, pixels: PixelErrors, posteriors: dict[str, Posterior], batch: Batch) -> Terms:
        """Return the terms of the model loss that decide which branch models which part of the frames."""
        return {}

    @piece
    def compute_pixel_errors(self, task: Tensor, distractor: Tensor, image: Tensor) -> PixelErrors:
        """Return the errors of the frames decoded from the features `task` and `distractor`, against `image`."""
        layout = self.sample_loss_layout(image.device)
        planes = self._decode_planes(task, distractor, layout)
        errors = compute_pixel_errors(*planes, to_pixels(layout.to_planes(image)))
        mean_mask, stride = layout.to_images(errors.mean_mask)[..., 0], layout.stride
        return PixelErrors(stride * errors.joint, stride * errors.out_of_range, mean_mask, stride * errors.still)

    def _decode_planes(self, task: Tensor, distractor: Tensor, layout: PlaneLayout) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images decoded from the features `task` and `distractor`, and their mask, as planes."""
        task_weight, distractor_weight = self.mixer.weight[0].chunk(2)
        logit_weight = distractor_weight if self.mask_from == "both" else None
        task_image, task_logit = self.task.decode_planes(task, layout, task_weight)
        distractor_image, distractor_logit = self.distractor.decode_planes(distractor, layout, logit_weight)
        logit = sum((term for term in (task_logit, distractor_logit) if term is not None), self.mixer.bias)
        return task_image, distractor_image, torch.sigmoid(logit)

    def decode_images(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        layout = self.task.plane_layout
        planes = self._decode_planes(features["task"], features["distractor"], layout)
        task, distractor, mask = map(layout.to_images, planes)
        joint = mix_images(task, distractor, mask)
        return {"joint": joint, "task": task, "distractor": distractor, "mask": (mask - 0.5).expand_as(joint)}

    def to_display_images(self, images: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `images` in [0, 1]. With mask_from="task", each branch's image is multiplied by its mixing weight.

        Otherwise they stay unmasked, as in the papers, since each branch's mask also depends on the other branch.
        """
        images = super().to_display_images(images)
        if self.mask_from == "both":
            return images
        mask = images["mask"]
        return images | {"task": mask * images["task"], "distractor": (1 - mask) * images["distractor"]}

    def list_extra_networks(self) -> dict[str, list[nn.Module | None]]:
        """Return additional networks for the parameter groups `task` and `distractor`."""
        return {}

    def get_model_groups(self) -> dict[str, Group]:
        extras = self.list_extra_networks()
        heads = [self.task.vectors, *self.list_heads()]
        networks: dict[str, list[nn.Module | None]] = {
            "task": [self.task.encoder, self.task.rssm, *heads, *extras.get("task", [])],
            "distractor": [self.distractor.encoder, self.distractor.rssm, *extras.get("distractor", [])],
            "decoders": [self.task.decoder, self.distractor.decoder, self.mixer],
        }
        return {name: Group(group, self.model_lr, self.grad_clip) for name, group in networks.items()}
