"""Temporary changes to a network: its weights' type, and its train or eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def precast_weights(*networks: nn.Module, frozen: bool = False) -> Iterator[None]:
    """Temporarily replace the weights of `networks` by casts to the autocast dtype, to avoid a cast per call.

    Gradients flow through `frozen` networks to their inputs, but not to their weights.
    """
    modules = [module for network in networks for module in network.modules()]
    originals = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
    try:
        for module, name, weight in originals:
            device = weight.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
            module._parameters[name] = (weight.detach() if frozen else weight).to(dtype)  # type: ignore[assignment]
        yield
    finally:
        for module, name, weight in originals:
            module._parameters[name] = weight


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in eval mode, and afterwards restore the mode of each submodule."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
