import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from einops import rearrange
from hypothesis import given
from hypothesis import strategies as st

from lit_wm.common.errors import LitWMError
from lit_wm.envs import EnvConfig, make_env
from lit_wm.networks.denoisers import Denoiser
from lit_wm.wrappers import Denoise, FrameDenoiser, VectorDenoise


class RedChannelDenoiser(Denoiser):
    def __init__(self):
        super().__init__(16, "light", "direct", 4, 1)

    def forward(self, pixels):
        assert pixels.shape[1:] == (16, 16, 3)
        return torch.where(torch.tensor([True, False, False]), pixels, -0.5)


@given(
    st.sampled_from(["k h w c", "k c h w", "h w (k c)", "(k c) h w"]),
    st.integers(1, 4),
    st.sampled_from([(16, 16), (84, 84), (48, 64)]),
    st.sampled_from([(np.uint8, 0, 255), (np.float32, 0, 1), (np.float32, -1, 1)]),
    st.booleans(),
)
def test_frame_denoiser_supports_any_size_stacking_dtype_and_channel_order(
    layout, frame_count, size, value_format, bgr
):
    dtype, low, high = value_format
    colours = np.random.default_rng(frame_count).integers(256, size=(frame_count, 1, 1, 3))

    def make_observation(rgb):
        frames = np.broadcast_to(rgb[..., ::-1] if bgr else rgb, (frame_count, *size, 3))
        return rearrange(low + frames * (high - low) / 255, f"k h w c -> {layout}").astype(dtype)

    observation = make_observation(colours)
    space = gym.spaces.Box(low, high, observation.shape, dtype)
    denoised = FrameDenoiser(space, RedChannelDenoiser(), bgr=bgr)(observation)
    assert denoised.dtype == dtype
    np.testing.assert_allclose(denoised, make_observation(colours * [1, 0, 0]), atol=1e-5)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_wrappers_support_vector_envs_and_dict_observations(mode):
    def make_dict_env():
        env = make_env(EnvConfig("synthetic_reach", image_size=32, time_limit=2))
        return gym.wrappers.TransformObservation(
            env, lambda o: {"pixels": o}, gym.spaces.Dict(pixels=env.observation_space)
        )

    envs = VectorDenoise(
        gym.vector.SyncVectorEnv([make_dict_env] * 2, autoreset_mode=mode), RedChannelDenoiser(), key="pixels"
    )
    single_env = Denoise(make_dict_env(), RedChannelDenoiser(), key="pixels")
    np.testing.assert_array_equal(envs.reset(seed=5)[0]["pixels"][0], single_env.reset(seed=5)[0]["pixels"])
    observations, *_, info = envs.step(np.ones((2, 2)))
    last_frame = info["final_obs"][0]["pixels"] if mode == "SameStep" else observations["pixels"][0]
    np.testing.assert_array_equal(last_frame, single_env.step(np.ones(2))[0]["pixels"])


def test_frame_denoiser_rejects_greyscale_space_and_run_without_denoiser(finished_run):
    with pytest.raises(LitWMError, match="Cannot find red, green and blue"):
        FrameDenoiser(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), RedChannelDenoiser())
    with pytest.raises(LitWMError, match="has no denoiser"):
        FrameDenoiser(gym.spaces.Box(0, 255, (84, 84, 3), np.uint8), finished_run)


def test_frame_denoiser_leaves_the_zero_padding_of_a_frame_stack(tiny_scma):
    stack = np.zeros((16, 16, 6), np.uint8)
    stack[..., 3:] = 100
    denoised = FrameDenoiser(gym.spaces.Box(0, 255, stack.shape, np.uint8), tiny_scma, denoiser="adapted")(stack)
    assert not denoised[..., :3].any() and (denoised[..., 3:] != 100).any()


@pytest.mark.parametrize(
    ("dtype", "high", "scale"), [(np.uint8, 1, 1), (np.float32, np.inf, 1), (np.float32, 255, 1 / 255)]
)
def test_frame_denoiser_ignores_untrue_bounds(dtype, high, scale):
    observation = (np.full((9, 20, 20), 200) * scale).astype(dtype)
    denoiser = RedChannelDenoiser()
    denoiser.forward = lambda pixels: -pixels  # It inverts the colours, so it depends on the range.
    denoised = FrameDenoiser(gym.spaces.Box(0, high, observation.shape, dtype), denoiser)(observation)
    np.testing.assert_allclose(denoised, 55 * scale, rtol=1e-4)


def test_frame_denoiser_keeps_tensors_and_tuples():
    space = gym.spaces.Tuple([gym.spaces.Box(0, 255, (1, 16, 16, 3), np.uint8), gym.spaces.Discrete(3)])
    image, choice = FrameDenoiser(space, RedChannelDenoiser(), key="0")((torch.full(space[0].shape, 9).byte(), 2))
    assert image.dtype == torch.uint8 and image[0, 0, 0].tolist() == [9, 0, 0] and choice == 2


@pytest.mark.parametrize(("name", "absent"), [("Record", "torch"), ("Denoise", "lightning")])
def test_wrapper_imports_without_training_stack(name, absent):
    code = f"import sys; sys.modules['{absent}'] = None; from lit_wm.wrappers import {name}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
