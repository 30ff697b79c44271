"""The interface of user-defined dynamics, and the state-space model that runs them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol, cast, get_protocol_members

import torch
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.weights import use_eval_mode
from lit_wm.networks.latent import Latent
from lit_wm.networks.rssm import RSSM
from lit_wm.networks.state_space import StateSpaceModel


@dataclass(frozen=True)
class DynamicsSizes:
    """The first constructor argument of a `Dynamics` class."""

    action: int
    """Size of an action."""
    embedding: int
    """Size of an observation's embedding."""
    stoch: int
    """Size of a flattened sample of the stochastic state."""
    stats: int
    """Size of the parameters of the stochastic state's distribution."""
    deter: int
    """The value of `model.deter_size`. `Dynamics.state_size` may differ from it."""


class Dynamics(Protocol):
    """An `nn.Module` built from `DynamicsSizes`. Every tensor is [N, size], and an episode's initial state is zero."""

    state_size: int

    def advance_state(self, state: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        """Return the deterministic state that follows `state`, the sample `stoch` and `action`."""

    def compute_prior(self, state: Tensor) -> Tensor:
        """Return the stats of the stochastic state, predicted from `state` alone."""

    def compute_posterior(self, state: Tensor, embedding: Tensor) -> Tensor:
        """Return the stats of the stochastic state, given also the observation's `embedding`."""


DynamicsFactory = Callable[[DynamicsSizes], nn.Module]


class DynamicsAdapter(StateSpaceModel):
    """Adds sampling, episode resets and the loop over time to `dynamics`."""

    def __init__(self, dynamics: Dynamics, sizes: DynamicsSizes, latent: Latent) -> None:
        super().__init__(sizes.action, sizes.embedding, dynamics.state_size, latent)
        self.dynamics = dynamics

    def observe(
        self,
        embedding: Tensor,
        action: Tensor,
        is_first: Tensor,
        start: Tensor | None = None,
        sample: bool = True,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        step_count, batch_size = action.shape[:2]
        feature = action.new_zeros(batch_size, self.feature_size) if start is None else start
        noise = self._sample_noise(step_count, batch_size, action.device, sample) if noise is None else noise
        features, all_stats = [], []
        for t in range(step_count):
            feature, stats = self._step_posterior(feature * ~is_first[t, :, None], action[t], embedding[t], noise[t])
            features.append(feature)
            all_stats.append(stats)
        return torch.stack(features), torch.stack(all_stats)

    def filter_step(self, feature: Tensor, action: Tensor, embedding: Tensor, noise: Tensor | None) -> Tensor:
        return self._step_posterior(feature, action, embedding, noise)[0]

    def imagine_step(self, feature: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        state = self._advance_state(feature, action)
        return torch.cat([self.latent.sample(self.dynamics.compute_prior(state), noise), state], -1)

    def compute_prior_stats(self, feature: Tensor) -> Tensor:
        state = feature[..., self.latent.size :]
        return self.dynamics.compute_prior(state.flatten(0, -2)).unflatten(0, state.shape[:-1])

    def _advance_state(self, feature: Tensor, action: Tensor) -> Tensor:
        stoch, state = feature.split(self.sizes, -1)
        return self.dynamics.advance_state(state, stoch, action).float()

    def _step_posterior(
        self, feature: Tensor, action: Tensor, embedding: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        state = self._advance_state(feature, action)
        stats = self.dynamics.compute_posterior(state, embedding)
        return torch.cat([self.latent.sample(stats, noise), state], -1), stats

    @contextmanager
    def freeze_weights(self) -> Iterator[None]:
        """Freeze the weights without the cast to bf16, which layers such as `nn.LayerNorm` reject on fp32 inputs."""
        with ExitStack() as stack:
            with torch.autocast(next(self.parameters()).device.type, enabled=False):
                stack.enter_context(super().freeze_weights())
            yield


def make_state_space_model(dynamics: RSSM | DynamicsFactory, sizes: DynamicsSizes, latent: Latent) -> StateSpaceModel:
    """Return the model for the setting `dynamics`, after validating it against `sizes`."""
    network = dynamics if isinstance(dynamics, RSSM) else _call_factory(dynamics, sizes)
    if isinstance(network, RSSM):
        if (actual := network.input_sizes) != (expected := (sizes.action, sizes.embedding)):
            raise LitWMError(f"dynamics must have (action_size, embedding_size) = {expected}, not {actual}.")
        return network
    if not isinstance(network, nn.Module):
        raise LitWMError(f"model.dynamics must build a torch.nn.Module, not {type(network).__name__}.")
    if missing := sorted(name for name in get_protocol_members(Dynamics) if not hasattr(network, name)):
        raise LitWMError(f"model.dynamics: {type(network).__name__} lacks {', '.join(missing)}.")
    with torch.no_grad(), use_eval_mode(network):
        _check_output_shapes(cast(Dynamics, network), sizes, next((p.device for p in network.parameters()), None))
    return DynamicsAdapter(cast(Dynamics, network), sizes, latent)


def _call_factory(factory: DynamicsFactory, sizes: DynamicsSizes) -> nn.Module:
    if isinstance(factory, nn.Module):
        raise LitWMError(f"model.dynamics must be the class {type(factory).__name__}, not an instance of it.")
    try:
        inspect.signature(factory).bind(sizes)
    except TypeError as error:
        raise LitWMError(f"model.dynamics must be a class that requires only the argument sizes: {error}.") from error
    return factory(sizes)


def _check_output_shapes(dynamics: Dynamics, sizes: DynamicsSizes, device: torch.device | None) -> None:
    """Call each method of `dynamics` once, which also initialises its lazy layers."""
    input_sizes = dynamics.state_size, sizes.stoch, sizes.action, sizes.embedding
    state, stoch, action, embedding = (torch.zeros(2, size, device=device) for size in input_sizes)
    for name, inputs, expected_size in [
        ("advance_state", (state, stoch, action), dynamics.state_size),
        ("compute_prior", (state,), sizes.stats),
        ("compute_posterior", (state, embedding), sizes.stats),
    ]:
        if (shape := list(getattr(dynamics, name)(*inputs).shape)) != [2, expected_size]:
            method = f"{type(dynamics).__name__}.{name}"
            raise LitWMError(f"{method} must return the shape [2, {expected_size}] for a batch of 2, not {shape}.")
