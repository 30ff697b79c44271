"""Construction of the distractors that `data.distractors` names."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym

from lit_wm.common.errors import LitWMError
from lit_wm.common.imports import import_subclass
from lit_wm.common.seeding import derive_seed
from lit_wm.envs.config import EnvConfig, Split, select_split
from lit_wm.envs.distractors import clips, motion
from lit_wm.envs.distractors.appearance import Appearance
from lit_wm.envs.distractors.base import Distractor
from lit_wm.envs.distractors.benchmark_clips import fetch_video_hard
from lit_wm.envs.distractors.colour_and_camera import ColourAndCameraDistractor
from lit_wm.envs.distractors.fingerprints import compute_clip_fingerprint, find_same_footage
from lit_wm.envs.distractors.occlusion import Occlusion
from lit_wm.envs.distractors.shifted_agent import ShiftedAgent, SpriteCache
from lit_wm.envs.distractors.video import ColourVideo, FrameSource, GreyVideo
from lit_wm.envs.scene import PosableScene

SceneRole = Literal["task", "appearance", "twin"]
"""The uses of a simulator instance. A twin has no state between frames, so environments may share one."""
HELD_OUT_DIVISOR = 5
"""By default, one clip in this many is held out."""


def list_video_clips(config: EnvConfig) -> list[clips.Clip]:
    """Return the clips that the distractors of `config` need, downloading them if necessary."""
    if config.videos is None:
        return clips.find_clips(fetch_video_hard()) if "video_hard" in config.distractors else []
    return clips.find_clips(Path(config.videos))


def split_video_clips(config: EnvConfig) -> tuple[dict[str, clips.Clip], dict[str, clips.Clip]]:
    """Return the training clips and the held-out clips of `config`, by content id.

    Identical files count once. Another copy of some footage is a training clip if the first one is, and else unused.
    """
    clips_by_id: dict[str, clips.Clip] = {}
    for clip in list_video_clips(config):
        clips_by_id.setdefault(clips.compute_clip_id(clip), clip)
    original_ids = {key: key for key in clips_by_id} if config.is_legacy else _find_originals(clips_by_id)
    originals, held_out_count = list(dict.fromkeys(original_ids.values())), config.held_out_clips
    if held_out_count is None:
        held_out_count = max(len(originals) // HELD_OUT_DIVISOR, len(originals) > 1)
    if originals and held_out_count >= len(originals):
        raise LitWMError(f"data.held_out_clips is {held_out_count}, but there are only {len(originals)} clips.")
    held_out = {key: clips_by_id[key] for key in originals[len(originals) - held_out_count :]}
    return {key: clip for key, clip in clips_by_id.items() if original_ids[key] not in held_out}, held_out


def _find_originals(clips_by_id: dict[str, clips.Clip]) -> dict[str, str]:
    """Map each content id to that of the first clip with the same footage."""
    ids_by_fingerprint, original_ids = dict[str, str](), {}
    for key, clip in clips_by_id.items():
        fingerprint = compute_clip_fingerprint(clip)
        match = find_same_footage(fingerprint, ids_by_fingerprint)
        original_ids[key] = ids_by_fingerprint.setdefault(match or fingerprint, key)
    return original_ids


def select_clips(config: EnvConfig, split: Split) -> dict[str, clips.Clip]:
    """Return the clips that `split` shows, by content id."""
    training, held_out = (list(part.items()) for part in split_video_clips(config))
    return dict(select_split(training, held_out, split, config.is_legacy))


def _list_clips(config: EnvConfig, split: Split) -> tuple[clips.Clip, ...]:
    return tuple(select_clips(config, split).values())


def _make_frame_source(config: EnvConfig, seed: int, split: Split) -> FrameSource:
    selected = _list_clips(config, split)
    if config.video_frames is None:
        return partial(clips.stream_grey_clips, selected, config.image_size)
    return partial(clips.loop_frames, clips.load_grey_frames(selected, config.image_size, seed, config.video_frames))


@lru_cache(1)
def _get_sprite_cache(config_key: str) -> SpriteCache:
    """Return the cache that this process's simulators with the same `config_key` share."""
    return SpriteCache()


def _add_twin(env: gym.Env, twin: PosableScene, config: EnvConfig, split: Split) -> gym.Env:
    bank = motion.load_motion_bank(twin, config.motion, random_episode_count=1 if config.is_legacy else 2)
    bank = bank if config.is_legacy else bank.select_split(split)
    return ShiftedAgent(env, twin, bank, config.twin_shift, not config.is_legacy, _get_sprite_cache(repr(config)))


def add_distractors(
    env: gym.Env, config: EnvConfig, get_scene: Callable[[SceneRole], Any], seed: int, split: Split
) -> gym.Env:
    recolour, move_view = "color_hard" in config.distractors, "moving_view" in config.distractors
    if recolour or move_view:
        env = ColourAndCameraDistractor(env, get_scene("appearance"), recolour, move_view)
    if "eval_easy" in config.distractors or "eval_extreme" in config.distractors:
        env = Appearance(env, extreme="eval_extreme" in config.distractors)
    seed = derive_seed(seed, "test" if split == "test" and not config.is_legacy else split != "training")
    for name in config.distractors:
        match name:
            case "shifted_agent":
                env = _add_twin(env, get_scene("twin"), config, split)
            case "natural_video":
                env = GreyVideo(env, _make_frame_source(config, seed, split), config.blend_edges)
            case "eval_extreme" if config.videos:
                env = ColourVideo(env, _list_clips(config, split), cover_floor=True)
            case "procedural_clutter" | "eval_extreme":
                frames = clips.generate_clutter_frames(config.image_size, seed)
                env = GreyVideo(env, partial(clips.loop_frames, frames), config.blend_edges)
            case "video_easy" | "video_hard":
                env = ColourVideo(env, _list_clips(config, split), name == "video_hard", config.blend_edges)
            case "occlusion":
                env = Occlusion(env)
            case _ if "." in name:
                env = import_subclass(name, Distractor)(env)
    return env
