"""Migrates settings saved in earlier format versions."""

from typing import Any

ADDED_IN_VERSION_2: dict[str, dict[str, Any]] = {
    "data.num_envs": {"data.cycle_steps": None, "data.chained_sequences": 1, "data.overlap": False},
    "data.fast_render": {"data.blend_edges": False, "data.twin_shift": None},
    "model.fast.graph": {"model.fast.threads": None},
    "model.iag.bottleneck": {"model.iag.networks": "residual"},
    "model.mask_from": {"model.still_weight": 1.0, "model.distractor_scale": 1.0, "model.mask_relief": 0.0},
    "data.camera": {"data.swap_red_blue": None},
    "model.anchor_weight": {
        **dict.fromkeys(["model.transplant_weight", "model.embedding_weight"], 0.0),
        **dict.fromkeys(["model.choose_by", "model.policy"]),
        "model.random_prefill": True,
    },
    "model.return_lambda": {
        "model.cool_after": None,
        "model.reference_size": None,
        "model.vision": "conv",
        "model.imagine_last": None,
        "model.learn_at_start": False,
        "model.subtract_baseline": False,
        "model.target_entropy": None,
        **dict.fromkeys(["model.encoder", "model.dynamics", "model.decoder"]),
        "model.inverse_dynamics_weight": 0.0,
    },
}
"""Maps a key that identifies a class to that class's new settings, with the values that reproduce version 1."""
ADDED_IN_VERSION_3: dict[str, dict[str, Any]] = {
    "data.fast_render": {"data.video_frames": 1000, "data.env_version": 1},
    "model.mask_from": {"model.barlow_weight": 0.0},
    "data.validation_share": {"data.reader_version": 1},
    "model.warm_start_updates": {"model.memory": False, "model.patch_size": 2},
    "model.return_lambda": {"model.normalise_rewards": False, "model.sampled_pixels": None},
}
RESIDUAL_IAG_DEFAULTS: dict[str, Any] = {
    **{"bottleneck": "categorical", "agent_action": True, "antisymmetric": True, "augment": False, "temperature": 0.1},
    **{"channels": 64, "projection_size": 512, "cycle_weight": 1.0, "difference_weight": 1.0, "image_weight": 1.0},
}
"""The `model.iag` settings that only the residual networks have. In version 2, a change to one selected them."""
RECORDED_TIME_LIMIT = 1000


def find_missing_settings(flat: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the settings that format `version` lacked. `flat` may include the prefixed keys of a pretrained run."""
    missing = _find_missing_from_version_1(flat) if version < 2 else {}
    return missing | (_find_additions(flat, ADDED_IN_VERSION_3) | _resolve_iag_networks(flat) if version < 3 else {})


def _resolve_iag_networks(flat: dict[str, Any]) -> dict[str, str]:
    prefixes = [key.removesuffix("networks") for key in flat if key.endswith("model.iag.networks") and not flat[key]]
    defaults = RESIDUAL_IAG_DEFAULTS.items()
    return {
        f"{prefix}networks": "coarse" if all(flat.get(prefix + name, v) == v for name, v in defaults) else "residual"
        for prefix in prefixes
    }


def _find_additions(flat: dict[str, Any], additions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        key.removesuffix(marker_key) + name: value
        for marker_key, added in additions.items()
        for key in flat
        if key.endswith(marker_key)
        for name, value in added.items()
        if key.removesuffix(marker_key) + name not in flat
    }


def _find_missing_from_version_1(flat: dict[str, Any]) -> dict[str, Any]:
    missing = _find_additions(flat, ADDED_IN_VERSION_2)
    if flat.get("data.episodes") and "data.cycle_steps" in missing:  # Recordings no longer have these two settings.
        missing["data.cycle_steps"] = flat["data.num_envs"] * (flat.get("data.time_limit") or RECORDED_TIME_LIMIT)
    if flat.get("data.episodes") and flat.get("data.observation_key"):  # Recordings ignored it.
        missing["data.observation_key"] = None
    return missing
