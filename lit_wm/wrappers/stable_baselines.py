"""The denoiser for Stable-Baselines3, whose vector environments are not Gymnasium's."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from lit_wm.wrappers.denoising import DenoiserSource, FrameDenoiser


class VecDenoise(VecEnvWrapper):
    """Denoises the frames of all environments in one batch. `options` are passed to `FrameDenoiser`."""

    def __init__(self, venv: VecEnv, source: DenoiserSource, **options: Any) -> None:
        super().__init__(venv)
        if venv.has_attr("action_repeat"):
            options.setdefault("action_repeat", venv.get_attr("action_repeat")[0])
        self.frame_denoiser = FrameDenoiser(venv.observation_space, source, action_space=venv.action_space, **options)

    def reset(self) -> Any:
        return self.frame_denoiser.start_episodes(self.venv.reset())

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)
        self.frame_denoiser.advance_step(actions)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index, info in enumerate(infos):
            if (observation := info.get("terminal_observation")) is not None:
                info["terminal_observation"] = self.frame_denoiser.denoise_current(observation, slice(index, index + 1))
        return self.frame_denoiser.start_episodes(observations, dones), rewards, dones, infos
