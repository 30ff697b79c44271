"""Inference with a world model: filtering, acting, reconstruction and open-loop prediction."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch
from lit_wm.engine.protocols import Reconstruction
from lit_wm.envs.policies import Policy
from lit_wm.evaluation.arrays import to_batch, to_sequence
from lit_wm.evaluation.image_descriptions import OPEN_LOOP_CONTEXT
from lit_wm.evaluation.image_grids import to_uint8
from lit_wm.evaluation.policy_runner import Memory, PolicyRunner
from lit_wm.modules.base import Learner
from lit_wm.networks.actor_critic import ActorCritic
from lit_wm.networks.branch import Branch, Posterior
from lit_wm.networks.heads import RewardScale, ScalarHead
from lit_wm.networks.policy import RecurrentPolicy


class WorldModelAgent(Learner):
    """The base class of `Dreamer`, which builds and trains the networks that are declared here."""

    has_decoder: ClassVar[bool] = True
    """If a subclass sets it to False, no decoder of images or vectors is built, and there is no reconstruction loss."""
    task: Branch
    reward: ScalarHead
    reward_scale: RewardScale | None
    behaviour: ActorCritic
    exploration_noise: float

    @property
    def decodes_images(self) -> bool:
        return self.has_decoder and self.env.cameras > 0

    def check_has_decoder(self, requester: str) -> None:
        if not self.has_decoder:
            raise LitWMError(f"{requester} requires a decoder, but {type(self).__name__}.has_decoder is False.")

    def observe(self, batch: Batch) -> dict[str, Posterior]:
        """Return each branch's posterior on `batch`. On a GPU the branches run on parallel streams."""
        others, posteriors = self.get_branches(batch), {}
        task, task_action = others.pop("task")
        flags = batch["is_first"], batch.get("continues")
        for name, (branch, action) in others.items():
            with self.streams.fork_stream(name, reads=[action]):
                posteriors[name] = branch.observe(batch["image"], action, *flags, noise=batch.get(f"{name}_noise"))
        posteriors["task"] = task.observe(batch["image"], task_action, *flags, vector=batch.get("vector"))
        for name in others:
            self.streams.join_stream(name, reads=posteriors[name])
        return posteriors

    def get_branches(self, batch: Batch) -> dict[str, tuple[Branch, Tensor]]:
        """Return each branch by name, with its action input from `batch`."""
        return {"task": (self.task, batch["action"])}

    def get_reward_scale(self) -> Tensor | float:
        """Return the divisor that normalises the reward targets."""
        return self.reward_scale() if self.reward_scale else 1.0

    def make_policy_network(self, denoiser: nn.Module | None = None) -> RecurrentPolicy:
        return RecurrentPolicy(self.task, self.behaviour.actor, denoiser)

    @cached_property
    def policy_runner(self) -> PolicyRunner:
        return PolicyRunner(self, self.make_policy_network(), self.env, self.exploration_noise)

    def policy(self, episodes: int, explore: bool) -> Policy:
        """Return a stateful policy for `episodes` parallel episodes. With `explore`, it samples its actions."""
        return self.policy_runner.policy(episodes, explore)

    def get_async_policy_runner(self) -> PolicyRunner | None:
        return self.policy_runner if type(self).policy is WorldModelAgent.policy else None  # Never bypass an override.

    def add_implicit_actions(self, batch: Batch) -> Batch:
        return batch

    def decode_images(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the frame (`joint`) and any parts of it, in [-0.5, 0.5], from each branch's `features`."""
        self.check_has_decoder("decode_images")
        return {"joint": self.task.decode_image(features["task"])} if self.env.cameras else {}

    def to_display_images(self, images: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: image + 0.5 for name, image in images.items()}

    def reconstruct_batch(self, batch: Batch, context: int | None = None, sample: bool = True) -> Reconstruction:
        """Return the reconstruction of the first `context` frames of `batch` (or all), and a prediction of the rest.

        Without a decoder, it has features but no images.
        """
        features, prefix = {}, {key: rows[:context] for key, rows in batch.items()}
        with self.use_inference_mode():
            for name, (branch, action) in self.get_branches(self.add_implicit_actions(batch)).items():
                filtered = branch.filter_batch(prefix, action[:context], sample).feature
                predicted = branch.rssm.predict_features(filtered[-1], action[len(filtered) :], sample)
                features[name] = torch.cat([filtered, predicted])
            images = self.decode_images(features) if self.has_decoder else {}
        return Reconstruction({name: x.clamp(0, 1) for name, x in self.to_display_images(images).items()}, features)

    def draw(self, batch: Batch) -> dict[str, Tensor]:
        """Return the labelled images [T, B, H, W, 3] in [0, 1] that visualise `batch`."""
        self.env.check_has_camera("draw")
        images = {"truth": batch["image"] / 255}
        if not self.has_decoder:
            return images
        open_loop = self.reconstruct_batch(batch, OPEN_LOOP_CONTEXT).images["joint"]
        return images | self.reconstruct_batch(batch).images | {"open loop": open_loop}

    def act(self, image: Any, memory: Memory | None = None, sample: bool = False) -> tuple[Any, Memory]:
        """Return the action for `image` (one or a batch) in the environment's units, and the next `memory`."""
        return self.policy_runner.select_action(image, memory, sample, self.env)

    def encode(self, images: ArrayLike, actions: ArrayLike, sample: bool = False) -> np.ndarray:
        """Return the policy's state [T, F] at each of `images`. `actions[t]` follows `images[t]`."""
        batch = to_batch(images, actions, self.env, self.device)
        with self.use_inference_mode():
            return self.task.filter_batch(batch, batch["action"], sample).feature[:, 0].cpu().numpy()

    def reconstruct(self, images: ArrayLike, actions: ArrayLike, sample: bool = False) -> dict[str, np.ndarray]:
        """Return uint8 reconstructions of `images`: `joint` and, with two branches, `task`, `distractor` and `mask`."""
        self.check_has_decoder("reconstruct")
        decoded = self.reconstruct_batch(to_batch(images, actions, self.env, self.device), None, sample).images
        return {name: frames[:, 0] for name, frames in to_uint8(decoded).items()}

    def predict(self, images: ArrayLike, actions: ArrayLike, sample: bool = False) -> dict[str, np.ndarray]:
        """Return the `reward` and any entries of `reconstruct`, for the `actions` after the last of `images`."""
        if not self.env.has_rewards:
            self.check_has_decoder("predict without rewards")
        context = len(to_sequence(images, self.env))
        batch = to_batch(images, actions, self.env, self.device, open_loop=True)
        decoded, features = self.reconstruct_batch(batch, context, sample)
        future = {name: frames[context:, 0] for name, frames in to_uint8(decoded).items()}
        if self.env.has_rewards:
            with self.use_inference_mode():
                future["reward"] = (self.get_reward_scale() * self.reward(features["task"][context:, 0])).cpu().numpy()
        return future
