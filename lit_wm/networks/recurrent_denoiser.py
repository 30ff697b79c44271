"""A denoiser with memory: the frozen world model predicts each frame, and a gate weights that prediction."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lit_wm.networks.branch import Branch
from lit_wm.networks.conv import to_pixels, to_uint8_image
from lit_wm.networks.denoisers import Denoiser
from lit_wm.networks.detail import resize_views, restore_views

PREDICTION_HORIZONS = (1, 1, 1, 2, 2, 3, 5)
"""The open-loop steps of the gate's training predictions. Longer ones imitate filtering on imperfect frames."""
UNRELATED_PREDICTION_PERIOD = 16
FILTER_LENGTH, FRAMES_PER_CHUNK = 128, 256


class RecurrentDenoiser(nn.Module):
    """Its state is the policy's: the last feature [B, F] of `branch`, and the last action [B, A].

    A zero feature starts an episode. There is no prediction then, so the output is that of `denoiser` alone.
    """

    def __init__(self, denoiser: Denoiser, branch: Branch) -> None:
        super().__init__()
        self.denoiser, self.branch = denoiser, branch

    def get_initial_state(self, episode_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        sizes = self.branch.feature_size, self.branch.rssm.input_sizes[0]
        feature, action = (torch.zeros(episode_count, size, device=device) for size in sizes)
        return feature, action

    def denoise_frames(self, pixels: Tensor, feature: Tensor, action: Tensor) -> Tensor:
        """Return `pixels` [B, H, W, 3] denoised, at the size of training."""
        denoised, rssm = self.denoiser(pixels), self.branch.rssm
        zero_noise = feature.new_zeros(feature.shape[0], *rssm.latent.shape)
        prediction = self.branch.decode_image(rssm.imagine_step(feature, action, zero_noise))
        has_history = (feature != 0).any(-1)[:, None, None, None]
        return torch.where(has_history, self.denoiser.blend_prediction(pixels, denoised, prediction), denoised)

    def denoise_views(self, views: list[Tensor], feature: Tensor, action: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each camera's `views` [B, H, W, 3] denoised at their own sizes, and the next feature."""
        resized = resize_views(views, self.denoiser.camera_shape)
        denoised = self.denoise_frames(resized, feature, action)
        feature = self.branch.rssm.filter_step(feature, action, self.branch.encoder(denoised), noise=None)
        return restore_views(views, resized, denoised), feature

    def forward(self, image: Tensor, feature: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the uint8 `image` [B, H, W, 3] of any size denoised, and the next feature. This method is exported."""
        views, feature = self.denoise_views(list(to_pixels(image).chunk(self.denoiser.cameras, 2)), feature, action)
        return to_uint8_image(torch.cat(views, 2)), feature

    def iterate_denoised(self, images: Tensor, actions: Tensor) -> Iterator[Tensor]:
        """Yield each step of the episodes `images` [T, B, H, W, 3] denoised. `actions[t]` precedes `images[t]`."""
        device = next(self.parameters()).device
        feature, _ = self.get_initial_state(images.shape[1], device)
        for image, action in zip(images, actions, strict=True):
            denoised, feature = self(image.to(device), feature, action.to(device))
            yield denoised


@torch.no_grad()
def compute_predicted_features(branch: Branch, image: Tensor, action: Tensor, is_first: Tensor) -> Tensor:
    """Return, for each row of concatenated episodes, a feature [N, F] that `branch` predicts from earlier rows.

    The horizons cycle through `PREDICTION_HORIZONS`. Some rows get a distant row's feature, so that the gate also
    learns to reject a wrong prediction.
    """
    indices = torch.arange(row_count := len(image), device=image.device)
    embedding = torch.cat([branch.embed_observation(chunk[None])[0] for chunk in image.split(FRAMES_PER_CHUNK)])
    rows = nn.utils.rnn.pad_sequence(list(indices.split(FILTER_LENGTH)))
    feature, _ = branch.rssm.observe(embedding[rows], action[rows], is_first[rows], sample=False)
    predicted = feature = feature.transpose(0, 1).flatten(0, 1)[:row_count]
    horizons = indices.new_tensor(PREDICTION_HORIZONS)[indices % len(PREDICTION_HORIZONS), None]
    for horizon in range(1, max(PREDICTION_HORIZONS) + 1):
        feature = branch.rssm.predict_features(feature.roll(1, 0), action[None], sample=False)[0]
        predicted = torch.where(horizons == horizon, feature, predicted)
    is_unrelated = indices[:, None] % UNRELATED_PREDICTION_PERIOD == 0
    return torch.where(is_unrelated, predicted.roll(row_count // 3, 0), predicted)
