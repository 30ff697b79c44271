"""Runs a recurrent policy over batches of episodes, on the fast path."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_wm.engine.fast_module import FastModule
from lit_wm.engine.streams import get_named_stream
from lit_wm.envs import EnvSpec
from lit_wm.envs.policies import Policy
from lit_wm.evaluation import arrays
from lit_wm.networks.policy import ImageDenoiser, RecurrentPolicy

Memory = tuple[Tensor, Tensor]
"""The last feature and the last action."""


class PolicyRunner:
    def __init__(self, owner: FastModule, network: RecurrentPolicy, trained_env: EnvSpec, noise_std: float) -> None:
        self._owner, self.network, self.trained_env, self._noise_std = owner, network, trained_env, noise_std
        self.recurrent_denoiser = network.recurrent_denoiser
        self._explore = partial(network.explore_step, noise_std=noise_std)

    def policy(self, episodes: int, explore: bool) -> Policy:
        step = self._owner.get_graphed(self._explore if explore else self.network.exploit_step)
        return self._make_stateful_policy(step, episodes, self._owner.device)

    @torch.no_grad()
    def select_action(self, image: Any, memory: Memory | None, sample: bool, env: EnvSpec) -> tuple[Any, Memory]:
        """Implement a module's `act`, with `image` and the returned action in the units of `env`."""
        self.trained_env.check_policy_trained()
        is_single, network, device = arrays.is_single(image, env), self.network, self._owner.device
        inputs = {key: x.to(device) for key, x in arrays.to_observations([image] if is_single else image, env).items()}
        frames = inputs.pop("image")
        memory = memory or network.get_initial_state(len(frames), device)
        with self._owner.use_eval_mode():
            if sample:
                state = network.explore_step(frames, *memory, 0.0, None, **inputs)
            else:
                state = network(frames, *memory, **inputs)
        return env.action_codec.decode(state[1][0] if is_single else state[1]), state

    def make_detached_policy(self, episode_count: int, seed: int) -> Policy:
        """Return an exploring copy of the policy for `episode_count` episodes, whose noise comes from `seed`.

        It shares no state with concurrent updates. On a GPU it runs on a separate, high-priority stream.
        """
        network, generator = copy.deepcopy(self.network).eval(), torch.Generator().manual_seed(seed)
        step, device = partial(network.explore_step, noise_std=self._noise_std, generator=generator), self._owner.device
        policy = self._make_stateful_policy(step, episode_count, device)
        if device.type != "cuda":
            return policy
        stream = get_named_stream(device, "collection", priority=-1)
        stream.wait_stream(torch.cuda.current_stream(device))

        def compute_actions_on_stream(*inputs: np.ndarray) -> np.ndarray:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                return policy(*inputs)

        return compute_actions_on_stream

    def _make_stateful_policy(
        self, step: Callable[..., tuple[Tensor, Tensor]], episode_count: int, device: torch.device
    ) -> Policy:
        feature, action = self.network.get_initial_state(episode_count, device)

        @torch.no_grad()
        def compute_actions(*inputs: np.ndarray) -> np.ndarray:
            nonlocal feature, action
            items = zip(("image", "vector"), inputs, strict=False)
            tensors = {key: torch.from_numpy(array).to(device) for key, array in items}
            feature, action = step(**tensors, feature=feature, action=action)
            return action.cpu().numpy()

        return compute_actions

    @torch.no_grad()
    def denoise(self, images: Tensor) -> Tensor:
        return ImageDenoiser(self.network.denoiser)(images.to(self._owner.device))
