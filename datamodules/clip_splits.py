"""Keeps a module's held-out clips apart from those that it was trained or selected on."""

from lit_wm.common.errors import LitWMError
from lit_wm.envs.config import EnvConfig, Split
from lit_wm.envs.distractors.catalogue import select_clips, split_video_clips
from lit_wm.envs.distractors.clips import Clip
from lit_wm.envs.distractors.fingerprints import compute_clip_fingerprint, find_same_footage

SELECTED_PREFIX = "selected on "
"""Marks, among a module's `trained_on` ids, a clip that evaluation may still show and `test` may not."""


def get_clip_name(clip: Clip) -> str:
    return (clip[0] if len(clip) == 1 else clip[0].parent).name


def get_held_out_clips(config: EnvConfig, split: Split) -> dict[str, Clip]:
    """Return the held-out clips that `split` shows, by content id."""
    held_out = split_video_clips(config)[1]
    return {key: clip for key, clip in select_clips(config, split).items() if key in held_out}


def _list_clip_ids(clips: dict[str, Clip]) -> list[str]:
    return [*clips, *map(compute_clip_fingerprint, clips.values())]


def list_training_ids(config: EnvConfig) -> list[str]:
    return _list_clip_ids(select_clips(config, "training"))


def list_selection_ids(config: EnvConfig) -> list[str]:
    """Return the ids to add to `trained_on` if evaluation selects among a module's variants."""
    clips = {} if config.is_legacy else get_held_out_clips(config, "validation")
    return [SELECTED_PREFIX + key for key in _list_clip_ids(clips)]


def check_clips_held_out(config: EnvConfig, split: Split, trained_ids: set[str]) -> None:
    ids = {key.removeprefix(SELECTED_PREFIX) for key in trained_ids} if split == "test" else trained_ids
    for key, clip in get_held_out_clips(config, split).items():
        if key in ids or (not config.is_legacy and find_same_footage(compute_clip_fingerprint(clip), ids)):
            use = "was trained or selected" if split == "test" else "was trained"
            raise LitWMError(f"The clip {get_clip_name(clip)} cannot be held out, because the module {use} on it.")
