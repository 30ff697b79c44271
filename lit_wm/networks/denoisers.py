"""Image-to-image networks for SCMA. Images are [..., H, W, 3], in [-0.5, 0.5]."""

from functools import partial, reduce
from itertools import combinations
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_wm.common.errors import LitWMError
from lit_wm.engine.compilation import piece
from lit_wm.envs.frames import ImageSize, to_height_width
from lit_wm.networks.conv import Shape, count_cells, crop_images, pad_to_cells, unpack_blocks
from lit_wm.networks.dense import align_width

Backbone = Literal["light", "resnet"]
Form = Literal["direct", "mask", "mask_bias"]
OUTPUT_CHANNELS = {"direct": 3, "mask": 3, "mask_bias": 4}
PATCH_SIZES = 2, 4, 8
RESNET_CHUNK_SIZE, PATCHES_PER_COARSE_CELL, GATE_WIDTH = 256, 4, 8


def resolve_patch_size(patch_size: int | None, camera_shape: Shape) -> int:
    if patch_size not in (None, *PATCH_SIZES):
        raise LitWMError(f"model.patch_size must be null or one of {PATCH_SIZES}, not {patch_size}.")
    return patch_size or (4 if min(camera_shape) >= 64 else 2)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.second.weight.data *= 0.1

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.silu(self.first(F.silu(x))))


class LightUNet(nn.Module):
    """Three levels, the finest with one cell for each patch. The coarsest has a position embedding."""

    def __init__(self, shape: Shape, outputs: int, width: int, blocks: int, patch_size: int) -> None:
        super().__init__()
        self.outputs, self.patch_size = outputs, patch_size
        first = nn.Conv2d(3, width, 2 * patch_size, patch_size, patch_size // 2)
        self.down = nn.ModuleList([first, *(nn.Conv2d(size, 2 * width, 4, 2, 1) for size in (width, 2 * width))])
        coarse_shape = count_cells(shape, PATCHES_PER_COARSE_CELL * patch_size)
        self.position = nn.Parameter(0.1 * torch.randn(1, 2 * width, *coarse_shape))
        self.coarse = nn.Sequential(*(_ResidualBlock(2 * width) for _ in range(blocks)))
        self.middle = _ResidualBlock(2 * width)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, o, 4, 2, 1) for o in (2 * width, width))
        self.last = nn.Conv2d(width, align_width(patch_size**2 * outputs), 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down[0](x)
        middle = self.down[1](F.silu(fine))
        coarse = self.coarse(self.down[2](F.silu(middle)) + self.position)
        middle = self.middle(middle + self.up[0](coarse))
        fine = fine + self.up[1](F.silu(middle))
        return unpack_blocks(self.last(F.silu(fine)), self.outputs, self.patch_size).permute(0, 3, 1, 2)


def _append_norm(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [layer, nn.GroupNorm(layer.out_channels, layer.out_channels, affine=False)]


def _make_reflect_conv(inputs: int, outputs: int, kernel: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect", bias=bias)


class _ResnetBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (_append_norm(_make_reflect_conv(channels, channels, 3)) for _ in range(2))
        super().__init__(*first, nn.ReLU(), *second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def make_resnet_generator(outputs: int, width: int, blocks: int) -> nn.Sequential:
    """Return CycleGAN's generator, with instance norm and without its output activation."""
    layers = [*_append_norm(_make_reflect_conv(3, width, 7)), nn.ReLU()]
    for channels in (width, 2 * width):
        layers += [*_append_norm(nn.Conv2d(channels, 2 * channels, 3, 2, 1, bias=False)), nn.ReLU()]
    layers += [_ResnetBlock(4 * width) for _ in range(blocks)]
    for channels in (4 * width, 2 * width):
        layers += [*_append_norm(nn.ConvTranspose2d(channels, channels // 2, 3, 2, 1, 1, bias=False)), nn.ReLU()]
    network = nn.Sequential(*layers, _make_reflect_conv(width, outputs, 7, bias=True))
    for name, parameter in network.named_parameters():
        nn.init.normal_(parameter, 0, 0.02 if name.endswith("weight") else 0)
    return network


class Denoiser(nn.Module):
    """The `form` direct generates a new image, mask scales each input value, and mask_bias also adds a grey level.

    A frame is the concatenation along W of `cameras` views, each of `image_size`. With `memory` it has a gate, which
    `RecurrentDenoiser` uses.
    """

    def __init__(
        self,
        image_size: ImageSize,
        backbone: Backbone,
        form: Form,
        width: int,
        blocks: int,
        cameras: int = 1,
        patch_size: int = 2,
        memory: bool = False,
    ) -> None:
        super().__init__()
        self.arguments = {"image_size": image_size, "backbone": backbone, "form": form, "width": width}
        self.arguments |= {"blocks": blocks, "cameras": cameras, "patch_size": patch_size, "memory": memory}
        self.camera_shape, self.cameras, self.form = to_height_width(image_size), cameras, form
        self.shape = self.camera_shape[0], cameras * self.camera_shape[1]
        self._recompute = backbone == "resnet"
        self._coarse_stride = PATCHES_PER_COARSE_CELL * patch_size
        make_unet = partial(LightUNet, self.shape, patch_size=patch_size)
        make_network = make_resnet_generator if backbone == "resnet" else make_unet
        self.network = make_network(OUTPUT_CHANNELS[form], width, blocks)
        self.gate = make_unet(1, GATE_WIDTH, 0) if memory else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.denoise_with_mask(pixels)[0]

    def denoise_with_mask(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the denoised `pixels`, and the sum of each frame's mask (0 for the form direct)."""
        frames = pixels.flatten(0, -4)
        if self._recompute and torch.is_grad_enabled():
            # The generator's activations for the paper's batch would take tens of gigabytes.
            chunk_outputs = [
                checkpoint(self._denoise_frames, chunk, use_reentrant=False, preserve_rng_state=False)
                for chunk in frames.split(RESNET_CHUNK_SIZE)
            ]
            image, mask = (torch.cat(chunks) for chunks in zip(*chunk_outputs, strict=True))
        else:
            image, mask = self._denoise_compiled(frames)
        return image.reshape(pixels.shape), mask.reshape(pixels.shape[:-3])

    @piece
    def _denoise_compiled(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return self._denoise_frames(frames)

    @piece
    def blend_prediction(self, frames: Tensor, denoised: Tensor, prediction: Tensor) -> Tensor:
        """Return `denoised`, the output for `frames`, moved towards `prediction` by the gate's weight at each pixel.

        The gate sees only the differences between the three images [N, H, W, 3], so it does not depend on colours.
        """
        assert self.gate is not None
        pairs = combinations((frames, denoised, prediction), 2)
        differences = torch.stack([reduce(torch.add, (a - b).abs().unbind(-1)) for a, b in pairs], -1)
        weight = torch.sigmoid(self._apply_network(self.gate, differences))
        return torch.lerp(denoised, prediction.clamp(-0.5, 0.5), weight)

    def _apply_network(self, network: nn.Module, images: Tensor) -> Tensor:
        raw = network(2 * pad_to_cells(images, self._coarse_stride).permute(0, 3, 1, 2))
        return crop_images(raw.permute(0, 2, 3, 1), self.shape).float()

    def _denoise_frames(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        raw = self._apply_network(self.network, frames)
        if self.form == "direct":
            return 0.5 * torch.tanh(raw), torch.zeros_like(raw[:, 0, 0, 0])
        mask = torch.sigmoid(raw[..., :3])
        bias = raw[..., 3:] if self.form == "mask_bias" else 0
        return mask * (frames + 0.5) + bias - 0.5, mask.sum((1, 2, 3))
