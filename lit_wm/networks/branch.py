"""One branch of a world model. Dreamer has one, and AD3 and TIA two."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.weights import use_eval_mode
from lit_wm.networks.conv import Decoder, Encoder, Shape, to_pixels
from lit_wm.networks.dynamics import DynamicsFactory, DynamicsSizes, make_state_space_model
from lit_wm.networks.latent import Latent, make_latent
from lit_wm.networks.patches import PatchDecoder, PatchEncoder
from lit_wm.networks.planes import PlaneLayout
from lit_wm.networks.rssm import RSSM
from lit_wm.networks.vectors import EmptyDecoder, EmptyEncoder, VectorEncoder

Vision = Literal["conv", "patches"]


class Posterior(NamedTuple):
    embedding: Tensor  # [T, B, E]
    feature: Tensor  # [T, B, F]
    stats: Tensor


class NetworkOverrides(NamedTuple):
    """Networks that replace the built-in ones. `Dreamer` documents the interface of each."""

    encoder: nn.Module | None = None
    dynamics: RSSM | DynamicsFactory | None = None
    decoder: nn.Module | None = None


NO_OVERRIDES = NetworkOverrides()


def encode_image(encoder: nn.Module, image: Tensor) -> Tensor:
    """Return `encoder`'s embedding of `image` [N, H, W, 3], which is uint8 or pixels in [-0.5, 0.5]."""
    return encoder(image if type(encoder) is PatchEncoder else to_pixels(image))


class Branch(nn.Module):
    """An encoder, a dynamics model and a decoder with `out_channels`. If that is 0, no decoder is built."""

    def __init__(
        self,
        shape: Shape,
        action_size: int,
        out_channels: int,
        depth: int,
        deter_size: int,
        latent: Latent,
        normed: bool,
        vision: Vision,
        overrides: NetworkOverrides = NO_OVERRIDES,
        vectors: VectorEncoder | None = None,
    ) -> None:
        super().__init__()
        sizes_and_kinds = [shape, action_size, out_channels, depth, deter_size, latent.shape, normed, vision]
        self.arguments = sizes_and_kinds if overrides == NO_OVERRIDES and vectors is None else None
        """The input of `from_arguments`, which JSON can store. None if the branch has other networks."""
        encoder_class: Callable[..., nn.Module]
        decoder_class: Callable[..., nn.Module]
        encoder_class, decoder_class = (Encoder, Decoder) if vision == "conv" else (PatchEncoder, PatchDecoder)
        if not shape[1]:
            encoder_class, decoder_class = EmptyEncoder, EmptyDecoder
        self.encoder = encoder_class(shape, depth, normed) if overrides.encoder is None else overrides.encoder
        self.image_embedding_size = _infer_output_shape("encoder", self.encoder, (*shape, 3), (None,))[0]
        self.vectors, self.frame_shape = vectors, shape
        self.embedding_size = self.image_embedding_size + (vectors.embedding_size if vectors else 0)
        dynamics = overrides.dynamics
        if dynamics is None:
            dynamics = RSSM(action_size, self.embedding_size, deter_size, latent, normed)
        sizes = DynamicsSizes(action_size, self.embedding_size, latent.size, latent.stats_size, deter_size)
        self.rssm = make_state_space_model(dynamics, sizes, latent)
        self.feature_size = self.rssm.feature_size
        self.make_decoder: Callable[[int], nn.Module] = partial(
            decoder_class, self.feature_size, shape, depth, normed=normed
        )
        self.decoder: nn.Module | None = None
        if out_channels:
            self.decoder = self.make_decoder(out_channels) if overrides.decoder is None else overrides.decoder
            _infer_output_shape("decoder", self.decoder, (self.feature_size,), (*shape, out_channels))
        self._last_features: dict[tuple[int, torch.device], Tensor] = {}

    @classmethod
    def from_arguments(cls, arguments: list[Any]) -> Self:
        (height, width), action_size, out_channels, depth, deter_size, latent_shape, normed, vision = arguments
        latent = make_latent(*latent_shape)
        return cls((height, width), action_size, out_channels, depth, deter_size, latent, normed, vision)

    def observe(
        self,
        image: Tensor,
        action: Tensor,
        is_first: Tensor,
        continues: Tensor | None = None,
        sample: bool = True,
        vector: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Posterior:
        """Return the posterior. Sequences marked in `continues` [1, B] start from the last such call's final state."""
        embedding = self.embed_observation(image, vector)
        if continues is None:
            return Posterior(embedding, *self.rssm.observe(embedding, action, is_first, sample=sample, noise=noise))
        if (key := (action.shape[1], action.device)) not in self._last_features:
            self._last_features[key] = action.new_zeros(action.shape[1], self.feature_size)
        last_feature = self._last_features[key]
        feature, stats = self.rssm.observe(embedding, action, is_first, continues.T * last_feature, noise=noise)
        if torch.is_grad_enabled():  # A no-grad call must not advance the state that the next update starts from.
            last_feature.copy_(feature[-1].detach().nan_to_num(0, 0, 0))
        return Posterior(embedding, feature, stats)

    def filter_batch(self, batch: Batch, action: Tensor, sample: bool = True) -> Posterior:
        """Return `observe` of `batch` and `action`, from a zero initial state."""
        return self.observe(batch["image"], action, batch["is_first"], sample=sample, vector=batch.get("vector"))

    @piece
    def embed_observation(self, image: Tensor, vector: Tensor | None = None) -> Tensor:
        embedding = encode_image(self.encoder, image.flatten(0, 1)).unflatten(0, image.shape[:2])
        return self.vectors(embedding, vector) if self.vectors else embedding

    def decode_image(self, feature: Tensor) -> Tensor:
        assert self.decoder is not None
        return self.decoder(feature.flatten(0, -2)).unflatten(0, feature.shape[:-1]).float()

    @property
    def plane_layout(self) -> PlaneLayout:
        """The layout with the decoder's patches if they divide the frame, and otherwise with one full-frame patch."""
        if type(self.decoder) is PatchDecoder and not any(length % self.decoder.side for length in self.frame_shape):
            return PlaneLayout(self.frame_shape, (self.decoder.side, self.decoder.side))
        return PlaneLayout(self.frame_shape, self.frame_shape)

    def decode_planes(
        self, feature: Tensor, layout: PlaneLayout, mask_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the colours decoded from `feature` and this branch's term of the mask logit, as planes of `layout`.

        That term is the sum of the decoder's last three channels times `mask_weight` [3], or None without a weight.
        """
        if type(self.decoder) is PatchDecoder and layout.patch_shape == (self.decoder.side,) * 2:
            return self.decoder.decode_planes(feature, layout, mask_weight)
        colours, channels = layout.to_planes(self.decode_image(feature)).tensor_split([3], -2)
        return colours, None if mask_weight is None else (mask_weight[:, None] * channels).sum(-2, keepdim=True)


def _infer_output_shape(
    name: str, network: nn.Module, input_shape: tuple[int, ...], expected_shape: tuple[int | None, ...]
) -> torch.Size:
    """Return `network`'s output shape, and initialise its lazy layers. None in `expected_shape` matches any size."""
    device = next((tensor.device for tensor in network.parameters()), None)
    with torch.no_grad(), use_eval_mode(network):
        shape = network(torch.zeros(2, *input_shape, device=device)).shape[1:]
    if len(shape) != len(expected_shape) or any(e not in (None, n) for e, n in zip(expected_shape, shape, strict=True)):
        expected = [size or "E" for size in expected_shape]
        message = f"The {name} must turn {['N', *input_shape]} into {['N', *expected]}, not {['N', *shape]}."
        raise LitWMError(message.replace("'", ""))
    return shape
