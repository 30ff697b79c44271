"""The planar and sampled pixel losses equal their formulas on whole images."""

import pytest
import torch
from helpers import make_batch
from hypothesis import given
from hypothesis import strategies as st

from lit_wm import AD3, Dreamer
from lit_wm.envs import EnvSpec
from lit_wm.networks.controllability import RATE, ControllabilityMap
from lit_wm.networks.conv import to_pixels
from lit_wm.networks.patches import PatchEncoder
from lit_wm.networks.planes import PlaneLayout

SIZES = {"cnn_depth": 4, "deter_size": 8, "stoch_size": 4, "mlp_width": 8}
image_sizes = st.sampled_from([(16, 16), (16, 20), (19, 33), (32, 32)])


def make_inputs(module, length=3, batch_size=2):
    features = [3 * torch.randn(length, batch_size, branch.feature_size) for branch in (module.task, module.distractor)]
    return *features, torch.randint(256, (length, batch_size, *module.env.frame_shape, 3), dtype=torch.uint8)


def compute_reference_errors(module, task_feature, distractor_feature, image):
    task, task_channels = module.task.decode_image(task_feature).chunk(2, -1)
    distractor, distractor_channels = module.distractor.decode_image(distractor_feature).chunk(2, -1)
    mask = module.mixer(torch.cat([task_channels, distractor_channels * (module.mask_from == "both")], -1)).sigmoid()
    error = mask * task + (1 - mask) * distractor - (image / 255 - 0.5)
    joint, out_of_range, still = (
        0.5 * values.square().sum((-3, -2, -1)).mean() for values in (error, (task.abs() - 0.5).relu(), error.mean(0))
    )
    return joint, out_of_range, mask.mean((0, 1))[..., 0], still


@given(image_sizes, st.sampled_from(["patches", "conv"]), st.sampled_from(["task", "both"]), st.integers(0, 999))
def test_pixel_errors_and_gradients_match_reference(image_size, vision, mask_from, seed):
    torch.manual_seed(seed)
    env = EnvSpec("{}x{}".format(*image_size), 2)
    module = AD3(env, **SIZES, vision=vision, mask_from=mask_from, sampled_pixels=None)
    parameters = [p for network in module.get_model_groups()["decoders"].networks for p in network.parameters()]
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)
    inputs, weights, results = make_inputs(module), torch.randn(4), []
    for errors in (module.compute_pixel_errors(*inputs), compute_reference_errors(module, *inputs)):
        total = sum(weight * error.sum() for weight, error in zip(weights, errors, strict=True))
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(total, parameters)])
        results.append([*errors, gradient / gradient.norm(), gradient.norm()])
    assert results[1][1] > 0
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("vision", ["patches", "conv"])
def test_sampled_pixel_errors_are_unbiased_and_validation_uses_all_pixels(vision):
    torch.manual_seed(0)
    module = AD3(EnvSpec(32, 2), **SIZES, vision=vision, sampled_pixels=256).requires_grad_(False)
    inputs = make_inputs(module)
    expected = compute_reference_errors(module, *inputs)
    samples = [module.compute_pixel_errors(*inputs) for _ in range(200)]
    assert len({float(sample.joint) for sample in samples}) > 100
    means = [torch.stack(values).mean(0).sum() for values in zip(*samples, strict=True)]
    torch.testing.assert_close(means, [error.sum() for error in expected], rtol=0.03, atol=0.01)
    torch.testing.assert_close(tuple(module.eval().compute_pixel_errors(*inputs)), expected, rtol=1e-4, atol=1e-5)


def test_sampled_image_loss_has_scale_of_full_frame():
    torch.manual_seed(0)
    module, batch = Dreamer(EnvSpec(64, 2), **SIZES), make_batch(image_size=64)
    assert module.sample_loss_layout(module.device).to_planes(batch["image"]).shape == (4, 5, 64, 3, 16)
    sampled_loss = module.losses(batch).metrics["image_loss"].item()
    assert sampled_loss == pytest.approx(module.evaluate_losses(batch)["image_loss"], 0.05)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20))
def test_layout_samples_one_pixel_per_stride(height, width, stride):
    layout = PlaneLayout((2 * height, width), (height, width)).sample_pixels(stride, torch.device("cpu"))
    image = torch.arange(2 * height * width).view(2 * height, width, 1)
    assert layout.stride <= stride
    assert torch.equal(layout.to_images(layout.to_planes(image)) // layout.stride, image // layout.stride)


@given(image_sizes)
def test_patch_encoder_gives_equal_embeddings_for_uint8_and_float(shape):
    results = []
    for convert in (to_pixels, torch.clone):
        torch.manual_seed(0)
        encoder, image = PatchEncoder(shape, 4), torch.randint(256, (5, *shape, 3), dtype=torch.uint8)
        results.append(encoder(convert(image)))
        torch.testing.assert_close(encoder.mean_frame, to_pixels(image).mean(0))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_controllability_map_accumulates_covariance_of_actions_and_pixel_changes():
    controllability, batch = ControllabilityMap((16, 16), 2), make_batch()
    batch["is_first"][2, 1] = True
    controllability.update_covariance(batch["image"], batch["action"], batch["is_first"])
    actions = (batch["action"][1:] - batch["action"][1:].mean((0, 1))) * ~batch["is_first"][1:, :, None]
    expected = torch.einsum("tba,tbhwc->ahwc", actions, to_pixels(batch["image"]).diff(dim=0)) / 15
    torch.testing.assert_close(controllability.covariance / RATE, expected, rtol=1e-4, atol=1e-5)
