"""Gymnasium environments and distractors. They need neither Lightning nor PyTorch."""

from lit_wm.envs.config import EnvConfig
from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.make import make_env, make_env_spec
from lit_wm.envs.registration import register_envs
from lit_wm.envs.spec import EnvSpec

__all__ = ["Distractor", "EnvConfig", "EnvSpec", "make_env", "make_env_spec"]

register_envs()
