"""The default implicit action generator, and the settings that select it."""

import pytest
import torch
from helpers import make_batch, make_module
from hypothesis import given
from hypothesis import strategies as st

from lit_wm import IAG, LitWMError
from lit_wm.envs import EnvSpec
from lit_wm.evaluation.separation import score_linear_probe
from lit_wm.modules import IAGSettings
from lit_wm.networks.bottlenecks import FiniteScalarQuantiser
from lit_wm.networks.coarse_iag import FIAD, LOSS_GAIN, compute_change_loss
from lit_wm.settings.files import read_config


def make_two_blob_batch(batch_size):
    """Return three frames of two identical blobs, of which the actions move one, and the other's displacements."""
    displacements = torch.rand(3, batch_size, 2, 2) * 2 - 1
    positions = torch.tensor([[4.0, 8.0], [12.0, 8.0]]) + torch.randn(batch_size, 2, 2) + 0.7 * displacements.cumsum(0)
    pixels = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0)).view(16, 16, 1, 2)
    brightness = (-((pixels - positions[:, :, None, None]) ** 2).sum(-1) / 4).exp().amax(-1, keepdim=True)
    batch = {"image": (255 * brightness).byte().expand(-1, -1, -1, -1, 3), "action": displacements[:, :, 0]}
    return batch | {"is_first": torch.zeros(3, batch_size, dtype=torch.bool)}, displacements[:, :, 1]


def test_iag_codes_encode_uncontrolled_motion_and_not_actions():
    torch.manual_seed(0)
    iag = IAG(EnvSpec(16, 2))
    iag.configure_optimizers()
    for _ in range(200):
        iag.update(make_two_blob_batch(64)[0])
    batch, distractor_displacements = make_two_blob_batch(200)
    codes = list(iag.label_batch(batch)[1:])
    assert score_linear_probe(codes, list(distractor_displacements[1:])) > 0.7
    assert score_linear_probe(codes, list(batch["action"][1:])) < 0.1


def make_panning_batch(batch_size):
    """Return sequences of random textures that each translate at random, and their displacements."""
    displacements = torch.rand(3, batch_size, 2) - 0.5
    pixels = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
    frequencies, phases = 0.5 * torch.randn(batch_size, 2, 9), 7 * torch.rand(batch_size, 1, 9)
    angles = (pixels - displacements.cumsum(0)[:, :, None]) @ frequencies + phases
    brightness = angles.sin().view(3, batch_size, 16, 16, 3, 3).mean(-1)
    batch = {"image": (127 + 127 * brightness).byte(), "action": torch.rand(3, batch_size, 2)}
    return batch | {"is_first": torch.zeros(3, batch_size, dtype=torch.bool)}, displacements


def test_iag_codes_encode_camera_motion_in_unseen_video():
    torch.manual_seed(0)
    iag = IAG(EnvSpec(16, 2))
    iag.configure_optimizers()
    for _ in range(60):
        iag.update(make_panning_batch(64)[0])
    batch, displacements = make_panning_batch(200)
    assert score_linear_probe(list(iag.label_batch(batch)[1:]), list(displacements[1:])) > 0.85


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("side", [16, 64])
def test_fiad_flow_shifts_ramp_by_same_fraction_at_any_frame_size(side, training):
    fiad, positions = FIAD(1).train(training), (torch.arange(side) + 0.5) / side
    with torch.no_grad():
        fiad.change.weight.zero_(), fiad.change.bias.zero_()
        fiad.flow.bias.copy_(torch.tensor([1.0, -2.0]).repeat_interleave(4))  # 1/32 right and 2/32 up.
        ramp = (positions + 10 * positions[:, None]).expand(2, 3, -1, -1)
        change = (fiad(ramp, torch.zeros(2, 1)) - ramp)[..., 4:-4, 4:-4]
    torch.testing.assert_close(change, torch.full_like(change, (-1 + 20) / 32))


def test_finite_scalar_quantiser_rounds_and_passes_gradients():
    raw = (1.5 * torch.tensor([[-0.9, 0.2, 0.6]]).atanh()).requires_grad_()
    code = FiniteScalarQuantiser(3).eval()(raw, torch.zeros(1, 3))
    assert code.value.tolist() == [[-1, 0, 1]]
    code.value.sum().backward()
    assert raw.grad[0].tolist() == pytest.approx([0.19 / 1.5, 0.96 / 1.5, 0.64 / 1.5], rel=1e-3)


@given(st.floats(0.01, 1))
def test_change_loss_is_relative_and_ignores_invalid_transitions(contrast):
    before, after = torch.zeros(3, 2), contrast * torch.tensor([[1.0, 1], [1, 1], [9, 9]])
    predicted, valid = contrast * torch.tensor([[1.0, 1], [0, 0], [0, 0]]), torch.tensor([True, True, False])
    expected = LOSS_GAIN * (0.1**0.5 + (1.5 + 0.1) ** 0.5) / 3
    assert float(compute_change_loss(predicted, before, after, valid)) == pytest.approx(expected, rel=1e-3)


def test_change_loss_downweights_controllable_pixels():
    iag, batch = IAG(EnvSpec(16, 2)), make_two_blob_batch(4)[0]
    states = torch.zeros(3, 4, 3, 16, 16)
    states[1, ..., :4], states[1, ..., -4:] = 1, 1  # A stripe at each edge, in frame 1 only.
    iag.reach.covariance[:, :, :8] = 1

    def compute_loss(predicted_columns):
        predicted = states[:-1].clone()
        predicted[..., predicted_columns] = states[1:, ..., predicted_columns]
        iag.fiad.forward = lambda *_: predicted.flatten(0, 1)
        return iag._compute_change_loss(batch, states.flatten(0, 1), None, torch.ones(12))

    # Controllability is about 2/3 in the left half, so that half has a tenth of the weighted squared change.
    assert float(compute_loss(slice(8, 16))) == pytest.approx(LOSS_GAIN * (0.1 + 0.1) ** 0.5, rel=0.02)
    assert float(compute_loss(slice(0, 8))) == pytest.approx(LOSS_GAIN * (0.9 + 0.1) ** 0.5, rel=0.02)


def test_imagine_adds_predicted_change_to_first_frame():
    iag, batch = make_module("IAG coarse"), make_batch(length=3, size=2)
    with torch.no_grad():
        iag.fiad.change.weight.zero_()
        iag.fiad.change.bias.fill_(1)
    frames = iag.imagine(batch["image"][0], batch["action"][1:], iag.label_batch(batch)[1:])
    expected = batch["image"][0] / 255 + 0.02 * torch.arange(3).view(3, 1, 1, 1, 1)
    torch.testing.assert_close(frames, expected.clamp(max=1))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("coarse", 12, 3e-3)),
        ({"size": 8, "lr": 0.0}, ("coarse", 8, 0)),
        ({"networks": "residual"}, ("residual", 4, 6e-4)),
    ],
)
def test_resolve_defaults_gives_each_architecture_its_size_and_rate(settings, expected):
    config = IAGSettings(**settings).resolve_defaults()
    assert (config.networks, config.size, config.lr) == expected


def test_resolve_defaults_rejects_residual_only_setting_for_coarse_networks():
    with pytest.raises(LitWMError, match="augment is True, but only the residual networks"):
        IAGSettings(augment=True).resolve_defaults()


def test_config_of_version_1_keeps_residual_networks(tmp_path):
    (tmp_path / "config.yaml").write_text("format_version: 1\nmodel: {iag: {size: 4, bottleneck: categorical}}")
    settings = read_config(tmp_path / "config.yaml")["model"]["iag"]
    assert IAGSettings(**settings).resolve_defaults().networks == "residual"


@pytest.mark.parametrize(("channels", "expected"), [(64, "coarse"), (16, "residual")])
def test_config_of_version_2_keeps_the_networks_that_its_settings_implied(tmp_path, channels, expected):
    (tmp_path / "config.yaml").write_text(
        f"format_version: 2\nmodel: {{iag: {{networks: null, channels: {channels}}}}}"
    )
    assert read_config(tmp_path / "config.yaml")["model"]["iag"]["networks"] == expected
