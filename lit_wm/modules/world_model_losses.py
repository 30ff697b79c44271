"""The losses with which SCMA's frozen world model scores denoised frames."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lit_wm.engine.batches import Batch
from lit_wm.engine.weights import precast_weights
from lit_wm.modules.dreamer import Dreamer
from lit_wm.modules.warm_start import compute_frame_error

if TYPE_CHECKING:
    from lit_wm.modules.scma import SCMA


def compute_world_model_losses(module: SCMA, pixels: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the frozen networks' losses on the frames `pixels`. Gradients reach `pixels` through every path."""
    branch, head = module.agent.task, module.warm_start.inverse_dynamics
    embedding, feature, stats = branch.filter_batch(batch | {"image": pixels}, batch["action"])
    # A sequence's first state has no history, so its KL does not measure the dynamics.
    terms = {"kl_loss": branch.rssm.compute_kl(feature, stats)[1:].mean()}
    if module.agent.has_decoder and (module.loss_weights["self_consistency_loss"] or not torch.is_grad_enabled()):
        reconstruction = decode_joint_image(module.agent, feature, pixels, batch)
        terms["self_consistency_loss"] = compute_frame_error(reconstruction, pixels)
    if head:
        with precast_weights(head, frozen=True):
            image_embedding = embedding[..., : branch.image_embedding_size]
            terms["inverse_dynamics_loss"] = head.compute_loss(image_embedding, batch["action"], batch["is_first"])
    if module.loss_weights["reward_loss"] and "reward" in batch:
        reward = batch["reward"] / module.agent.get_reward_scale()
        terms["reward_loss"] = ((module.agent.reward(feature) - reward) ** 2).mean()
    return terms


def decode_joint_image(agent: Dreamer, feature: Tensor, pixels: Tensor, batch: Batch) -> Tensor:
    """Return the agent's reconstruction from the task `feature`. Any other branch is filtered on `pixels`."""
    branches = agent.get_branches(agent.add_implicit_actions(batch | {"image": pixels}))
    features = {"task": feature}
    for name, (branch, action) in branches.items():
        if name != "task":
            features[name] = branch.observe(pixels, action, batch["is_first"]).feature
    return agent.decode_images(features)["joint"]
