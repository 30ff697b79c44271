"""Policies over a feature. Continuous actions lie in [-1, 1], and discrete ones are one-hot."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_wm.networks.dense import MLP
from lit_wm.networks.latent import mix_with_uniform, sample_gumbel_noise, sample_normal_noise, sample_one_hot

MEAN_LIMIT = 5.0
RAW_INITIAL_STD = math.log(math.expm1(5.0))
MIN_STD = 1e-4
MODE_SAMPLE_COUNT, MODE_ITERATIONS = 100, 16
CLIPPED_STD_RANGE = 0.1, 1.0
NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class Actor(nn.Module, ABC):
    """`forward` returns the distribution parameters, `stats`, that the other methods take.

    Noise is an argument of `sample`, so that a loop makes no RNG calls and a sample is reproducible.
    """

    outputs_per_action = 2

    def __init__(self, feature_size: int, action_size: int, width: int, depth: int, normed: bool = False) -> None:
        super().__init__()
        self.action_size = action_size
        self.mlp = MLP(feature_size, self.outputs_per_action * action_size, width, depth, normed)

    def forward(self, feature: Tensor) -> Tensor:
        return self.mlp(feature)

    def sample_noise(
        self, steps: int, batch: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Tensor:
        return sample_normal_noise(steps, batch, self.action_size, device=device, generator=generator)

    def perturb_action(self, action: Tensor, amount: float, noise: Tensor) -> Tensor:
        return (action + amount * noise).clamp(-1, 1)

    def select_evaluation_action(self, stats: Tensor) -> Tensor:
        return self.compute_mode(stats)

    @abstractmethod
    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        """Return the action for `noise`, differentiable with respect to `stats`."""

    @abstractmethod
    def compute_mode(self, stats: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_log_prob_and_entropy(self, stats: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return both for the sample that `noise` gives. The log probability omits terms with no weight gradient."""


class SquashedActor(Actor):
    """Dreamer's actor: a Gaussian squashed by tanh."""

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        mean, std = self._compute_moments(stats)
        return torch.tanh(mean + std * noise)

    def compute_mode(self, stats: Tensor) -> Tensor:
        """Return tanh(u), where u = mean + 2 std^2 tanh(u) is solved by fixed-point iteration from the mean."""
        mean, std = self._compute_moments(stats)
        action = torch.tanh(mean)
        for _ in range(MODE_ITERATIONS):
            action = torch.tanh(mean + 2 * std**2 * action)
        return action

    def select_evaluation_action(self, stats: Tensor) -> Tensor:
        """Return the most probable of `MODE_SAMPLE_COUNT` samples, which is Dreamer's estimate of the mode."""
        noise = self.sample_noise(MODE_SAMPLE_COUNT, len(stats), stats.device)
        mean, std = self._compute_moments(stats)
        unbounded = mean + std * noise
        log_density = (-0.5 * noise**2 - _compute_log_tanh_derivative(unbounded)).sum(-1, keepdim=True)
        best_index = log_density.argmax(0, keepdim=True)
        return torch.tanh(unbounded.gather(0, best_index.expand(-1, -1, self.action_size))[0])

    def compute_log_prob_and_entropy(self, stats: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self._compute_moments(stats)
        log_prob, entropy = _compute_normal_log_prob_and_entropy(mean, std, noise)
        return log_prob, entropy + _compute_log_tanh_derivative(mean + std * noise).sum(-1)

    def _compute_moments(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_std = stats.chunk(2, -1)
        return MEAN_LIMIT * torch.tanh(mean / MEAN_LIMIT), F.softplus(raw_std + RAW_INITIAL_STD) + MIN_STD


class ClippedActor(Actor):
    """DreamerV3's actor: a Gaussian with a bounded mean and standard deviation, whose samples are clipped."""

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        mean, std = self._compute_moments(stats)
        unbounded = mean + std * noise
        return unbounded / unbounded.detach().abs().clamp(min=1)  # Unlike a clamp, it keeps a gradient.

    def compute_mode(self, stats: Tensor) -> Tensor:
        return self._compute_moments(stats)[0]

    def compute_log_prob_and_entropy(self, stats: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return _compute_normal_log_prob_and_entropy(*self._compute_moments(stats), noise)

    def _compute_moments(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        (mean, raw_std), (low, high) = stats.chunk(2, -1), CLIPPED_STD_RANGE
        return torch.tanh(mean), low + (high - low) * torch.sigmoid(raw_std + 2)


class DiscreteActor(Actor):
    """One categorical distribution for each of `classes`, by default a single one."""

    outputs_per_action = 1

    def __init__(self, feature_size: int, action_size: int, *args: Any, classes: Sequence[int] = ()) -> None:
        super().__init__(feature_size, action_size, *args)
        self._shapes = [(len(list(run)), size) for size, run in groupby(classes or [action_size])]

    def _map_choices(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function` of each one-hot's part of `inputs`. Consecutive ones of equal size form one batch."""
        if len(self._shapes) == 1:
            return function(*(values.unflatten(-1, self._shapes[0]) for values in inputs)).flatten(-2)
        parts = zip(*(values.split([math.prod(shape) for shape in self._shapes], -1) for values in inputs), strict=True)
        pairs = zip(self._shapes, parts, strict=True)
        return torch.cat([function(*(x.unflatten(-1, shape) for x in part)).flatten(-2) for shape, part in pairs], -1)

    def sample_noise(
        self, steps: int, batch: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Tensor:
        return sample_gumbel_noise(steps, batch, self.action_size, device=device, generator=generator)

    def perturb_action(self, action: Tensor, amount: float, noise: Tensor) -> Tensor:
        """Return `action` with each choice replaced by a uniformly random one, with probability `amount`."""
        return self._map_choices(lambda x, n: sample_one_hot((1 - amount) * x + amount / x.shape[-1], n), action, noise)

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        return self._map_choices(lambda logits, gumbel: sample_one_hot(mix_with_uniform(logits), gumbel), stats, noise)

    def compute_mode(self, stats: Tensor) -> Tensor:
        return self._map_choices(lambda logits: sample_one_hot(mix_with_uniform(logits), None), stats)

    def compute_log_prob_and_entropy(self, stats: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self._map_choices(mix_with_uniform, stats)
        action, log_probs = self._map_choices(sample_one_hot, probabilities.detach(), noise), probabilities.log()
        return (action * log_probs).sum(-1), -(probabilities * log_probs).sum(-1)


class MixedActor(Actor):
    """Independent actors for the continuous values and for the choices that follow them in an action."""

    def __init__(self, continuous: Actor, discrete: DiscreteActor) -> None:
        nn.Module.__init__(self)
        self.continuous, self.discrete = continuous, discrete
        self.action_size = continuous.action_size + discrete.action_size

    def _split_by_actor(self, *inputs: Tensor) -> list[tuple[Actor, list[Tensor]]]:
        """Return each actor with its part of each of `inputs`, which are stats, noise or actions."""
        size = self.discrete.action_size
        return [(self.continuous, [x[..., :-size] for x in inputs]), (self.discrete, [x[..., -size:] for x in inputs])]

    def forward(self, feature: Tensor) -> Tensor:
        return torch.cat([self.continuous(feature), self.discrete(feature)], -1)

    def sample_noise(
        self, steps: int, batch: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Tensor:
        actors = self.continuous, self.discrete
        return torch.cat([actor.sample_noise(steps, batch, device, generator) for actor in actors], -1)

    def perturb_action(self, action: Tensor, amount: float, noise: Tensor) -> Tensor:
        return torch.cat(
            [actor.perturb_action(x, amount, n) for actor, (x, n) in self._split_by_actor(action, noise)], -1
        )

    def sample(self, stats: Tensor, noise: Tensor) -> Tensor:
        return torch.cat([actor.sample(x, n) for actor, (x, n) in self._split_by_actor(stats, noise)], -1)

    def compute_mode(self, stats: Tensor) -> Tensor:
        return torch.cat([actor.compute_mode(x) for actor, (x,) in self._split_by_actor(stats)], -1)

    def compute_log_prob_and_entropy(self, stats: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        first, second = (
            actor.compute_log_prob_and_entropy(x, n) for actor, (x, n) in self._split_by_actor(stats, noise)
        )
        return first[0] + second[0], first[1] + second[1]


CONTINUOUS_ACTORS: dict[str, Callable[..., Actor]] = {"squashed": SquashedActor, "clipped": ClippedActor}


def make_actor(feature_size: int, action_size: int, classes: Sequence[int], name: str, *args: Any) -> Actor:
    """Return an actor for actions that end in one-hots of `classes`. Without any, `name` selects its class."""
    if not classes:
        return CONTINUOUS_ACTORS[name](feature_size, action_size, *args)
    discrete = DiscreteActor(feature_size, sum(classes), *args, classes=classes)
    if action_size == sum(classes):
        return discrete
    # Choices need REINFORCE, under which the squashed actor's wide initial distribution learns slowly.
    return MixedActor(ClippedActor(feature_size, action_size - sum(classes), *args), discrete)


def _compute_normal_log_prob_and_entropy(mean: Tensor, std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    action = (mean + std * noise).detach()
    return (-0.5 * ((action - mean) / std) ** 2 - std.log()).sum(-1), (std.log() + NORMAL_ENTROPY).sum(-1)


def _compute_log_tanh_derivative(unbounded: Tensor) -> Tensor:
    """Return log(1 - tanh(`unbounded`)^2), in a form that cannot overflow."""
    return 2 * (math.log(2) - unbounded - F.softplus(-2 * unbounded))
