"""Actor-critic learning on trajectories that a world model imagines."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_wm.engine.compilation import piece
from lit_wm.engine.weights import precast_weights
from lit_wm.networks.actors import Actor
from lit_wm.networks.heads import BernoulliHead, ScalarHead
from lit_wm.networks.state_space import StateSpaceModel

RETURN_QUANTILES, RETURN_SCALE_RATE = (0.05, 0.95), 0.01
INITIAL_TARGET_ENTROPY, TARGET_RATE, TEMPERATURE_RATE = -0.2, 1 / 5000, 0.02
TEMPERATURE_RANGE = 1e-3, 1e2


class ActorCriticConfig(NamedTuple):
    """The actor-critic's settings, which `Dreamer` documents."""

    horizon: int
    discount: float
    lambda_: float
    reinforce: bool
    entropy_weight: float
    normalise_returns: bool
    slow_critic_rate: float | None
    learn_at_start: bool
    subtract_baseline: bool
    target_entropy: float | None


def compute_lambda_returns(reward: Tensor, value: Tensor, discount: Tensor, lambda_: float) -> Tensor:
    """Return the lambda-returns of the first T - 1 of T states, bootstrapped from `value[-1]`.

    `reward[t]` is the first reward in state t's return, and `discount[t]` multiplies all later terms.
    """
    returns = [value[-1]]
    for t in reversed(range(len(value) - 1)):
        returns.append(reward[t] + discount[t] * ((1 - lambda_) * value[t + 1] + lambda_ * returns[-1]))
    return torch.stack(returns[:0:-1])


class ReturnScale(nn.Module):
    """A moving average of the returns' quantile range. It is at least 1, so that noise is never amplified."""

    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("spread", torch.zeros(1))

    def forward(self, returns: Tensor) -> Tensor:
        if self.training:
            ascending = returns.detach().flatten().sort().values
            low, high = (ascending[round(quantile * (len(ascending) - 1))] for quantile in RETURN_QUANTILES)
            self.spread.lerp_(high - low, RETURN_SCALE_RATE)
        return self.spread[0].clamp(min=1)


class Temperature(nn.Module):
    """A factor on the entropy bonus, adapted so that the entropy per action dimension tracks a target.

    The target decays from `INITIAL_TARGET_ENTROPY` to `final` with a time constant of 1 / `TARGET_RATE` updates.
    """

    log_factor: Tensor
    target: Tensor

    def __init__(self, final: float) -> None:
        super().__init__()
        self._final = final
        self.register_buffer("log_factor", torch.zeros(1))
        self.register_buffer("target", torch.full((1,), max(INITIAL_TARGET_ENTROPY, final)))

    def forward(self, entropy: Tensor) -> Tensor:
        if self.training:
            self.target.add_(TARGET_RATE * (self._final - self.target))
            self.log_factor.add_(TEMPERATURE_RATE * (self.target - entropy.detach()).clamp(-1, 1))
            self.log_factor.clamp_(*map(math.log, TEMPERATURE_RANGE))
        return self.log_factor[0].exp()


class ActorCritic(nn.Module):
    def __init__(self, actor: Actor, critic: ScalarHead, objective: ActorCriticConfig) -> None:
        super().__init__()
        self.actor, self.critic, self.objective = actor, critic, objective
        self.return_scale = ReturnScale() if objective.normalise_returns else None
        self.temperature = None if objective.target_entropy is None else Temperature(objective.target_entropy)
        self.slow_critic = copy.deepcopy(critic).requires_grad_(False) if objective.slow_critic_rate else None

    def compute_losses(
        self,
        start: Tensor,
        nonterminal: Tensor,
        rssm: StateSpaceModel,
        reward: ScalarHead,
        continuation: BernoulliHead | None,
    ) -> dict[str, Tensor]:
        """Return actor_loss and critic_loss, imagined from features `start` [N, F] with the mask `nonterminal` [N].

        The actor's gradient may flow through `rssm`, `reward` and the critic, but does not reach their weights.
        """
        if self.slow_critic is not None and self.training:
            self._update_slow_critic(self.slow_critic)
        heads = [head for head in (reward, continuation, self.critic) if head is not None]
        grad_mode = torch.set_grad_enabled(torch.is_grad_enabled() and not self.objective.reinforce)
        with grad_mode, precast_weights(self.actor), rssm.freeze_weights(), precast_weights(*heads, frozen=True):
            features, stats, noise = self._imagine_trajectories(rssm, start)
            returns, value, weights = self._compute_returns(features, nonterminal, reward, continuation)
        states, scale = features.detach()[:-1], self.return_scale(returns) if self.return_scale else None
        stats = self.actor(states) if self.objective.reinforce else stats  # The rollout then ran without autograd.
        advantage, entropy = self._compute_advantage_and_entropy(stats, noise, returns, value, weights, scale)
        temperature = self.temperature(entropy / weights.mean() / self.actor.action_size) if self.temperature else 1
        return {
            "actor_loss": -advantage - self.objective.entropy_weight * temperature * entropy,
            "critic_loss": self._compute_critic_loss(states, returns.detach(), weights),
        }

    @torch.no_grad()
    def _update_slow_critic(self, slow_critic: nn.Module) -> None:
        rate = self.objective.slow_critic_rate or 0.0
        torch._foreach_lerp_(list(slow_critic.parameters()), list(self.critic.parameters()), rate)

    def _imagine_trajectories(self, rssm: StateSpaceModel, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features imagined from `start`, and the actor's stats and action noise for all but the last."""
        shape = self.objective.horizon, len(start), start.device
        # With requires_grad, the first step compiles to the same code as the others.
        features, all_stats = [start.detach().clone().requires_grad_(torch.is_grad_enabled())], []
        action_noise = self.actor.sample_noise(*shape)
        for noises in zip(action_noise, rssm.latent.sample_noise(*shape), strict=True):
            feature, stats = self._imagine_step(rssm, features[-1], *noises)
            features.append(feature)
            all_stats.append(stats)
        first_step = 0 if self.objective.learn_at_start else 1
        return torch.stack(features[first_step:]), torch.stack(all_stats[first_step:]), action_noise[first_step:]

    @piece
    def _imagine_step(
        self, rssm: StateSpaceModel, feature: Tensor, action_noise: Tensor, state_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        stats = self.actor(feature.detach())
        return rssm.imagine_step(feature, self.actor.sample(stats, action_noise), state_noise), stats

    @piece
    def _compute_returns(
        self, features: Tensor, nonterminal: Tensor, reward: ScalarHead, continuation: BernoulliHead | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The return of state t starts with the reward of state t + 1 in DreamerV3, and of state t in Dreamer.
        value, reward_features = self.critic(features), features[1:] if self.objective.learn_at_start else features[:-1]
        continue_probability = torch.ones_like(value[:-1]) if continuation is None else continuation(reward_features)
        discount = self.objective.discount * continue_probability
        weights = torch.cat([nonterminal[None], discount[:-1].detach()]).cumprod(0)
        returns = compute_lambda_returns(reward(reward_features), value, discount, self.objective.lambda_)
        return returns, value[:-1], weights

    @piece
    def _compute_advantage_and_entropy(
        self, stats: Tensor, noise: Tensor, returns: Tensor, value: Tensor, weights: Tensor, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        advantage = returns - value if self.objective.reinforce or self.objective.subtract_baseline else returns
        advantage = advantage if scale is None else advantage / scale
        if not (self.objective.reinforce or self.objective.entropy_weight):
            return (weights * advantage).mean(), advantage.new_zeros(())
        log_prob, entropy = self.actor.compute_log_prob_and_entropy(stats, noise)
        advantage = advantage * log_prob if self.objective.reinforce else advantage
        return (weights * advantage).mean(), (weights * entropy).mean()

    @piece
    def _compute_critic_loss(self, states: Tensor, returns: Tensor, weights: Tensor) -> Tensor:
        targets = [returns] if self.slow_critic is None else [returns, self.slow_critic(states)]
        return (weights * self.critic.compute_loss(states, *targets)).mean()
