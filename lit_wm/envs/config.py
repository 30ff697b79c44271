"""An environment's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from lit_wm.common.errors import LitWMError, check_minimum, make_unknown_name_error
from lit_wm.envs.distractors.benchmark_clips import DATA_URL
from lit_wm.envs.frames import LARGEST_SIDE, ImageSize, parse_image_size

ENV_VERSION = 2
"""In version 1 the twin starts at the first frame of a motion, none of its motions is held out, and `fast_render`
draws spheres as double cones. Evaluation and `test` share their clips, and the codecs use their `legacy` rules."""
Split = Literal["training", "validation", "test"]
"""Which clips and twin motions an environment shows."""
VECTOR_PREFIX = "vector:"
RECORDINGS = "recordings"
"""The task of a run that has no simulator."""
ROBOSUITE_TASKS = {
    "robosuite_door": ("Door", 1),
    "robosuite_lift": ("Lift", 1),
    "robosuite_two_arm_peg_in_hole": ("TwoArmPegInHole", 2),
}
"""Maps each task to its robosuite name and its number of arms."""
OTHER_TASKS = ("synthetic_reach", "jaco_reach_top_left", "car_racing", *ROBOSUITE_TASKS)

VIDEO_DISTRACTORS = ("natural_video", "video_easy", "video_hard", "eval_extreme")
BACKGROUND_DISTRACTORS = ("natural_video", "video_easy", "video_hard", "procedural_clutter")
POSABLE_SCENE_DISTRACTORS = ("shifted_agent", "color_hard", "moving_view")
APPEARANCE_DISTRACTORS = ("eval_easy", "eval_extreme")
DISTRACTORS = (*BACKGROUND_DISTRACTORS, *POSABLE_SCENE_DISTRACTORS, *APPEARANCE_DISTRACTORS, "occlusion")
DISTRACTORS_BY_SETTING = {
    "videos": VIDEO_DISTRACTORS,
    "held_out_clips": VIDEO_DISTRACTORS,
    "motion": ("shifted_agent",),
    "twin_shift": ("shifted_agent",),
}


def is_custom_task(task: str) -> bool:
    """Return whether `task` is a Gymnasium id or a class path rather than a built-in task."""
    return ":" in task or "." in task


def list_possible_distractors(task: str) -> tuple[str, ...]:
    """Return the built-in distractors that `task` supports. All but occlusion need masks or access to the scene."""
    if is_custom_task(task):
        return ("occlusion",)
    if task in ROBOSUITE_TASKS:
        return (*BACKGROUND_DISTRACTORS, *APPEARANCE_DISTRACTORS, "occlusion")
    by_task = {"jaco_reach_top_left": ("shifted_agent",), "car_racing": ()}
    return (*BACKGROUND_DISTRACTORS, *by_task.get(task, POSABLE_SCENE_DISTRACTORS), "occlusion")


def select_split[T](training: Sequence[T], held_out: Sequence[T], split: Split, legacy: bool) -> Sequence[T]:
    """Return the items of `split`: `test` and `validation` alternate in `held_out`, and if empty use `training`.

    They are disjoint, because validation selects checkpoints and denoisers.
    """
    halves = {"training": training, "test": held_out[::2], "validation": held_out[1::2]}
    return (held_out if legacy and split != "training" else halves[split]) or training


@dataclass(frozen=True)
class EnvConfig:
    """Environment settings. `OnlineDataModule` documents each field."""

    largest_side: ClassVar[int] = LARGEST_SIDE

    task: str = "cheetah_run"
    distractors: tuple[str, ...] = ()
    videos: str | None = None
    motion: str | None = None
    image_size: ImageSize = 64
    action_repeat: int = 2
    time_limit: int | None = None
    fast_render: bool = True
    held_out_clips: int | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    observation_key: str | None = None
    blend_edges: bool = True
    twin_shift: list[float] | None = None
    video_frames: int | None = None
    env_version: int = ENV_VERSION
    action_range: list[list[float]] | None = None

    def __post_init__(self) -> None:
        check_minimum(1, "data", action_repeat=self.action_repeat, time_limit=self.time_limit)
        check_minimum(0, "data", held_out_clips=self.held_out_clips)
        check_minimum(1, "data", video_frames=self.video_frames)
        if self.env_version not in range(1, ENV_VERSION + 1):
            raise LitWMError(f"data.env_version must be from 1 to {ENV_VERSION}, not {self.env_version}.")
        object.__setattr__(self, "image_size", parse_image_size(self.image_size, self.largest_side))
        if self.twin_shift is not None and (len(self.twin_shift) != 2 or not all(abs(s) < 1 for s in self.twin_shift)):
            raise LitWMError(f"data.twin_shift must be [down, right], each between -1 and 1, not {self.twin_shift}.")
        for name in self.distractors:
            if name not in DISTRACTORS and "." not in name:
                raise make_unknown_name_error("distractor", name, DISTRACTORS)
        for setting, names in DISTRACTORS_BY_SETTING.items():
            if getattr(self, setting) and not set(names) & set(self.distractors):
                raise LitWMError(f"data.{setting} is set, but data.distractors does not include {' or '.join(names)}.")
        if self.videos is None and "natural_video" in self.distractors:
            raise LitWMError("natural_video needs data.videos. Set it, or use procedural_clutter, which needs none.")
        if self.videos is None and "video_easy" in self.distractors:
            raise LitWMError(f"video_easy needs data.videos. The benchmark's ten clips are at {DATA_URL}/video_easy")
        if self.env_kwargs and not (self.is_custom or self.task == "car_racing"):
            raise LitWMError(f"data.env_kwargs is for Gymnasium tasks, not {self.task}.")
        if self.is_vector and self.distractors:
            raise LitWMError(f"data.distractors must be empty for the vector environment {self.task}.")
        if self.is_vector and "num_envs" in self.env_kwargs:
            raise LitWMError("Set the size of a vector environment with data.num_envs, not in data.env_kwargs.")
        supported = list_possible_distractors(self.task)
        for name in set(self.distractors) & set(DISTRACTORS) - set(supported):
            raise LitWMError(f"{self.task} does not support {name}. Supported: {', '.join(supported)}.")

    @property
    def is_custom(self) -> bool:
        return is_custom_task(self.task)

    @property
    def is_vector(self) -> bool:
        return self.task.startswith(VECTOR_PREFIX)

    @property
    def is_legacy(self) -> bool:
        return self.env_version == 1
