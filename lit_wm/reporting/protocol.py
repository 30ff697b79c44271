"""Lists the ways in which the protocol of an experiment differs from that of a published table."""

from collections.abc import Iterable

from lit_wm.envs.config import VIDEO_DISTRACTORS
from lit_wm.reporting.experiments import Experiment
from lit_wm.reporting.published import EXTENDED_SUFFIX, PUBLISHED_ENV_SETTINGS, read_published_tables
from lit_wm.settings.files import Settings, find_config, flatten_settings, read_config

SETTING_LABELS = {
    "data.action_repeat": "Action repeat",
    "data.image_size": "Frame size",
    "data.time_limit": "Time limit",
    "data.updates_per_step": "Updates per simulator step",
}
PROTOCOL_LABELS = {
    "steps": "Budget in simulator steps",
    "pretrained_steps": "Simulator steps of the clean agent",
    "seeds": "Seeds",
    "episodes": "Evaluation episodes",
}
ASSET_DIFFERENCES = {
    "natural_video": "Footage: the clips in data.videos (paper: the driving car class of Kinetics)",
    "shifted_agent": "Twin: our motions and placement (paper: motions from a replay buffer of TIA)",
    "color_hard": "Palettes: our own (paper: those of the DMControl Generalization Benchmark)",
    "moving_view": "Camera path: our own (paper: that of DMControl-View)",
    "occlusion": "Occlusion: our rectangle's shape and positions (paper: not stated)",
    "eval_easy": "Textures: our own (paper: those of RL-ViGen)",
    "eval_extreme": "Textures: our own (paper: those of RL-ViGen)",
}


def list_protocol_differences(experiment: Experiment, steps: float | None, table_name: str) -> list[str]:
    """Return a phrase for each difference between `experiment`, scored after `steps`, and the table `table_name`."""
    differences = _list_size_differences(experiment, steps, table_name) + _list_setting_differences(experiment)
    if EXTENDED_SUFFIX in experiment.setup.method:
        differences.append(f"Method: a name with {EXTENDED_SUFFIX} has other losses or networks than its paper")
    return differences + _list_scene_differences(experiment.setup.distractors, experiment.settings)


def _list_size_differences(experiment: Experiment, steps: float | None, table_name: str) -> list[str]:
    values: dict[str, set[object]] = {
        "steps": {steps and round(steps)},
        "pretrained_steps": {experiment.settings.get("pretrained.steps")},
        "seeds": {len(experiment.results)},
        "episodes": {result.config.get("evaluation.episodes") for result in experiment.results},
    }
    return [
        _format_difference(PROTOCOL_LABELS[key], values[key] - {None}, published)
        for key, published in read_published_tables()[table_name]["protocol"].items()
        if values[key] - {None, published}
    ]


def _list_setting_differences(experiment: Experiment) -> list[str]:
    # The `paper` preset describes the papers with distractors, and not the sources of the clean scores.
    preset = flatten_settings(read_config(find_config("paper"))) if experiment.setup.distractors else {}
    return [
        _format_difference(SETTING_LABELS[key], [experiment.settings[key]], published)
        for key, published in (preset | PUBLISHED_ENV_SETTINGS).items()
        if key in SETTING_LABELS and experiment.settings.get(key, published) != published
    ]


def _list_scene_differences(distractors: tuple[str, ...], settings: Settings) -> list[str]:
    has_video = any(name in VIDEO_DISTRACTORS for name in distractors)
    conditions = {
        "Footage: the clips in data.videos (paper: those of the DMControl Generalization Benchmark)": (
            "video_hard" in distractors and settings.get("data.videos")
        ),
        "Evaluation clips: held out of training (paper: none are held out)": (
            has_video and settings.get("data.held_out_clips", 0) != 0
        ),
        "Evaluation motions of the twin: held out of training (paper: not stated)": (
            "shifted_agent" in distractors and settings.get("data.env_version", 1) != 1
        ),
        "Edges of the agent: blended with the video (paper: hard)": has_video and settings.get("data.blend_edges"),
        "Rendering: data.fast_render (paper: the simulator's default quality)": settings.get("data.fast_render"),
    }
    assets = [ASSET_DIFFERENCES[name] for name in distractors if name in ASSET_DIFFERENCES]
    return assets + [text for text, applies in conditions.items() if applies]


def _format_difference(label: str, values: Iterable[object], published: object) -> str:
    return f"{label}: {' or '.join(sorted(map(_format_value, values)))} (paper: {_format_value(published)})"


def _format_value(value: object) -> str:
    return "the task's own" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
