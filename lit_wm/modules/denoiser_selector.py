"""Selection of the denoiser that an SCMA run uses after training."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lit_wm.common.names import DENOISERS
from lit_wm.networks.denoisers import Denoiser


class DenoiserSelector(nn.Module):
    """Stores the best adapted denoiser so far, and whether the warm start or no denoiser scores higher."""

    returns: Tensor
    index: Tensor

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.best = copy.deepcopy(denoiser).requires_grad_(False)
        self.register_buffer("returns", torch.zeros(len(DENOISERS)))
        self.register_buffer("index", torch.tensor(-1))

    @property
    def chosen(self) -> str | None:
        """The selected denoiser's name, or None before the first evaluation."""
        return DENOISERS[int(self.index)] if self.index >= 0 else None

    def reset_selection(self) -> None:
        self.returns.zero_()
        self.index.fill_(-1)

    def update_selection(self, latest: nn.Module, returns: Mapping[str, float], errors: Mapping[str, float]) -> None:
        """Select by the highest of `returns`, then the lowest of `errors`. Their key "latest" scores `latest`.

        Every evaluation uses the same seeds, so a stored return stays valid where `returns` omits it.
        """
        merged = dict(zip(DENOISERS, self.returns.tolist(), strict=True))
        merged |= {name: float(torch.tensor(value)) for name, value in returns.items()}  # float32, as in the buffer.
        scores = {
            name: (merged.get(name, 0.0), -e) if math.isfinite(e) else (-math.inf, 0) for name, e in errors.items()
        }
        if self.chosen is None or scores["latest"] > scores["adapted"]:
            self.best.load_state_dict(latest.state_dict())
            merged["adapted"], scores["adapted"] = merged.get("latest", 0.0), scores["latest"]
        self.returns.copy_(torch.tensor([merged[name] for name in DENOISERS]))
        self.index.fill_(DENOISERS.index(max((name for name in DENOISERS if name in scores), key=scores.__getitem__)))
