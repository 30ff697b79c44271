"""The recurrent state-space model."""

import torch
from torch import Tensor, nn

from lit_wm.engine.compilation import piece
from lit_wm.networks.dense import MLP, NormedSiLU, apply_layer_norm, init_glorot
from lit_wm.networks.latent import Latent
from lit_wm.networks.scan import Affine, ScanLinear
from lit_wm.networks.state_space import StateSpaceModel

Step = tuple[Tensor, Tensor, Tensor, list[Tensor]]
"""The next stoch and deter, the posterior's stats, and the input of each layer."""


def step_gru(input_gates: Tensor, state_gates: Tensor, deter: Tensor) -> Tensor:
    reset, update, candidate = input_gates.float().chunk(3, -1)
    state_reset, state_update, state_candidate = state_gates.float().chunk(3, -1)
    keep_gate = torch.sigmoid(update + state_update)
    candidate = torch.tanh(candidate + torch.sigmoid(reset + state_reset) * state_candidate)
    return keep_gate * deter + (1 - keep_gate) * candidate


def step_normed_gru(input_gates: Tensor, state_gates: Tensor, deter: Tensor) -> Tensor:
    """Return the next `deter` from DreamerV3's cell, whose update gate is biased towards the previous state."""
    reset, update, candidate = apply_layer_norm(input_gates.float() + state_gates.float()).chunk(3, -1)
    update_gate = torch.sigmoid(update - 1)
    return (1 - update_gate) * deter + update_gate * torch.tanh(torch.sigmoid(reset) * candidate)


class RSSM(StateSpaceModel):
    """The default dynamics: a GRU for the deterministic state, with a prior and a posterior over the stochastic one."""

    def __init__(
        self, action_size: int, embedding_size: int, deter_size: int, latent: Latent, normed: bool = False
    ) -> None:
        super().__init__(action_size, embedding_size, deter_size, latent)
        self.activation: nn.Module = NormedSiLU() if normed else nn.ELU()
        self.cell = step_normed_gru if normed else step_gru
        # A layer on a concatenation is split in two, so that its non-recurrent term is computed outside the loop.
        self.from_stoch = nn.Linear(latent.size, deter_size, bias=False)
        self.from_action = nn.Linear(action_size, deter_size)
        self.input_gates = nn.Linear(deter_size, 3 * deter_size)
        self.state_gates = nn.Linear(deter_size, 3 * deter_size)
        self.from_deter = nn.Linear(deter_size, deter_size, bias=False)
        self.from_embedding = nn.Linear(embedding_size, deter_size)
        self.posterior = nn.Linear(deter_size, latent.stats_size)
        init_glorot(self)
        nn.init.orthogonal_(self.state_gates.weight)
        self.prior = MLP(deter_size, latent.stats_size, width=deter_size, depth=1, normed=normed)

    def observe(
        self,
        embedding: Tensor,
        action: Tensor,
        is_first: Tensor,
        start: Tensor | None = None,
        sample: bool = True,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        steps, batch = action.shape[:2]
        embedding_term = self.from_embedding(embedding).float()
        # The loop is bound by kernel launches and not by arithmetic, so casts would only slow it.
        with torch.autocast(action.device.type, enabled=False):
            step_layers = self._make_step_layers(action, embedding_term)
            layers = [ScanLinear(weight, offset.expand(steps, batch, -1)) for weight, offset in step_layers]
            # With requires_grad, the first step compiles to the same code as the others.
            start = action.new_zeros(batch, self.feature_size) if start is None else start
            stoch, deter = (x.clone().requires_grad_(torch.is_grad_enabled()) for x in start.split(self.sizes, -1))
            state_mask = (~is_first).float()[..., None]
            noise = self._sample_noise(steps, batch, action.device, sample) if noise is None else noise
            outputs = []
            for t in range(steps):
                affines = [layer.steps[t] for layer in layers]
                stoch, deter, stats, inputs = self._scan_step(stoch, deter, state_mask[t], noise[t], affines)
                outputs.append((stoch, deter, stats))
                for layer, x in zip(layers, inputs, strict=True):
                    layer.inputs.append(x)
        stoch, deter, stats = (torch.stack(sequence) for sequence in zip(*outputs, strict=True))
        return torch.cat([stoch, deter], -1), stats

    def filter_step(self, feature: Tensor, action: Tensor, embedding: Tensor, noise: Tensor | None) -> Tensor:
        layers = self._make_step_layers(action, self.from_embedding(embedding))
        stoch, deter = feature.split(self.sizes, -1)
        return torch.cat(self._step_posterior(stoch, deter, noise, layers)[:2], -1)

    def _make_step_layers(self, action: Tensor, embedding_term: Tensor) -> list[Affine]:
        return [
            Affine(self.from_stoch.weight, self.from_action(action)),
            Affine(self.input_gates.weight, self.input_gates.bias),
            Affine(self.state_gates.weight, self.state_gates.bias),
            Affine(self.from_deter.weight, embedding_term),
            Affine(self.posterior.weight, self.posterior.bias),
        ]

    @piece
    def _scan_step(self, stoch: Tensor, deter: Tensor, state_mask: Tensor, noise: Tensor, layers: list[Affine]) -> Step:
        return self._step_posterior(stoch * state_mask, deter * state_mask, noise, layers)

    def _step_posterior(self, stoch: Tensor, deter: Tensor, noise: Tensor | None, layers: list[Affine]) -> Step:
        from_stoch, input_gates, state_gates, from_deter, posterior = layers
        cell_input = self.activation(from_stoch.apply(stoch))
        next_deter = self.cell(input_gates.apply(cell_input), state_gates.apply(deter), deter)
        hidden = self.activation(from_deter.apply(next_deter))
        stats = posterior.apply(hidden)
        inputs = [x.detach() for x in (stoch, cell_input, deter, next_deter, hidden)]
        return self.latent.sample(stats, noise), next_deter, stats, inputs

    def imagine_step(self, feature: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        stoch, deter = feature.split(self.sizes, -1)
        cell_input = self.activation(self.from_stoch(stoch) + self.from_action(action))
        deter = self.cell(self.input_gates(cell_input), self.state_gates(deter), deter)
        return torch.cat([self.latent.sample(self.prior(deter), noise), deter], -1)

    def compute_prior_stats(self, feature: Tensor) -> Tensor:
        return self.prior(feature[..., self.latent.size :])
