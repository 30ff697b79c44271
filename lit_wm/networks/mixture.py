"""Mixing two branches' images by a mask, and the pixel losses of the mixture. Tensors are planes [T, B, P, C, S]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class PixelErrors(NamedTuple):
    """Each loss is half a squared error, summed over a frame and averaged over the batch."""

    joint: Tensor
    out_of_range: Tensor
    """The loss on the task branch's pixel values outside [-0.5, 0.5]."""
    mean_mask: Tensor
    still: Tensor
    """The component of `joint` that is constant over time in each sequence."""


def mix_images(task: Tensor, distractor: Tensor, mask: Tensor) -> Tensor:
    """Return the joint image, which shows `task` where `mask` is 1 and `distractor` where it is 0."""
    return torch.lerp(distractor, task, mask)


def compute_pixel_errors(task: Tensor, distractor: Tensor, mask: Tensor, target: Tensor) -> PixelErrors:
    """Return the errors of `mix_images(task, distractor, mask)` against `target`, which gets no gradient."""
    joint, out_of_range, static = _MixtureLosses.apply(task, distractor, mask, target.detach())
    return PixelErrors(joint, out_of_range, mask.mean((0, 1)), static)


def _sum_squares(values: Tensor) -> Tensor:
    return values.flatten().dot(values.flatten())


class _MixtureLosses(torch.autograd.Function):
    """These losses are bound by memory bandwidth, and their explicit gradient needs a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, task: Tensor, distractor: Tensor, mask: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        length, batch_size = task.shape[:2]
        with torch.autocast(task.device.type, enabled=False):
            error = mix_images(task, distractor, mask).sub_(target)
            static_error, negative_excess = error.mean(0), task.clamp(-0.5, 0.5).sub_(task)
            ctx.save_for_backward(task - distractor, mask, error, static_error, negative_excess)
            scale = 0.5 / (length * batch_size)
            joint_loss, range_loss = scale * _sum_squares(error), scale * _sum_squares(negative_excess)
            return joint_loss, range_loss, _sum_squares(static_error) / (2 * batch_size)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        difference, mask, error, static_error, negative_excess = ctx.saved_tensors
        frame_count = error.shape[:2].numel()
        joint_weight, range_weight, static_weight = (gradient / frame_count for gradient in output_gradients)
        joint_gradient = torch.addcmul(static_weight * static_error, error, joint_weight)
        mask_gradient = (joint_gradient * difference).sum(-2, keepdim=True)
        task_gradient = joint_gradient * mask
        distractor_gradient = joint_gradient.sub_(task_gradient)
        return task_gradient.addcmul_(negative_excess, -range_weight), distractor_gradient, mask_gradient, None
