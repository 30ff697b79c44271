"""The valid range of each setting. The size limits are far above normal values, and catch typos before allocation."""

import math
from fnmatch import fnmatchcase
from typing import Any

from lit_wm.common.errors import LitWMError, check_fraction, check_minimum

LIMITS = {
    **dict.fromkeys(["mlp_depth", "blocks"], 64),
    "size": 128,
    "distractor_scale": 8,
    **dict.fromkeys(["horizon", "action_repeat", "updates_per_step", "adversary_updates"], 1000),
    **dict.fromkeys(["cnn_depth", "channels", "width", "stoch_classes", "num_envs", "workers", "reference_size"], 1024),
    **dict.fromkeys(["deter_size", "stoch_size", "mlp_width", "projection_size"], 16_384),
    **dict.fromkeys(["batch_size", "sequence_length", "episodes"], 65_536),
    **dict.fromkeys(["chained_sequences", "seeds"], 10_000),
    **dict.fromkeys(["env_steps", "every", "cool_after", "replay_capacity"], 10**12),
    "time_limit": 10**7,
    "video_frames": 100_000,
    **dict.fromkeys(["prefill_steps", "cycle_steps", "updates", "warm_start_updates"], 10**8),
}
FRACTIONS = ("discount", "return_lambda", "slow_critic_rate", "still_weight", "validation_share")
MINIMUMS = {
    0: "*_weight *lr cool_after image_warm_up mask_relief warm_start_updates prefill_steps every_minutes",
    1e-9: "updates_per_step",
    1e-6: "grad_clip temperature",
    0.01: "distractor_scale",
    1: "cnn_depth deter_size stoch_size mlp_depth imagine_last reference_size sampled_pixels adversary_updates width "
    "blocks threads cycle_steps chained_sequences num_envs workers every episodes updates simulator_timeout",
    2: "horizon mlp_width stoch_classes size channels projection_size",
}
"""Maps each minimum to space-separated patterns of setting names."""
MAY_BE_INFINITE = ("grad_clip", "every_minutes")


def check_limits(section: str, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name == "iag" and isinstance(value, dict):
            check_limits(f"{section}.{name}", value)
        elif isinstance(value, float) and not (math.isfinite(value) or (value > 0 and name in MAY_BE_INFINITE)):
            raise LitWMError(f"{section}.{name} must be a finite number, not {value}.".lstrip("."))
        elif isinstance(value, int | float) and value > LIMITS.get(name, math.inf):
            raise LitWMError(f"{section}.{name} is {value:,}, and the limit is {LIMITS[name]:,}.".lstrip("."))


def check_ranges(section: str, settings: dict[str, Any]) -> None:
    """Raise LitWMError if `settings` violate `MINIMUMS` or `FRACTIONS`. Pass only settings that lit_wm defines."""
    for name, value in settings.items():
        if name in ("iag", "fast") and isinstance(value, dict):
            check_ranges(f"{section}.{name}", value)
        elif isinstance(value, int | float) and name in FRACTIONS:
            check_fraction(section, **{name: value})
        elif isinstance(value, int | float):
            for minimum in (m for m, patterns in MINIMUMS.items() for p in patterns.split() if fnmatchcase(name, p)):
                check_minimum(minimum, section, **{name: value})
