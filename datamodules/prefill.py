"""Checks that the recordings of `data.prefill_episodes` match the environment."""

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules.recordings import Recordings
from lit_wm.envs import EnvSpec
from lit_wm.envs.config import OTHER_TASKS, is_custom_task

SUITE_EPISODE_STEPS, USUAL_REPEATS = 1000, (1, 2, 4, 8)


def check_prefill(recordings: Recordings, path: str, spec: EnvSpec, action_range: list[list[float]] | None) -> None:
    """Raise LitWMError unless `recordings`, read from `path` and scaled by `action_range`, match `spec`."""
    subject = f"The recordings in {path}"
    if (recordings.action_size, recordings.action_classes) != (spec.action_size, spec.action_classes):
        recorded, expected = (
            f"{side.action_size} values" + f" with one-hots of {side.action_classes}" * bool(side.action_classes)
            for side in (recordings, spec)
        )
        raise LitWMError(f"{subject} have actions of {recorded}, but the task takes {expected}.")
    recorded_sizes, task_sizes = (len(recordings.keys.images), recordings.vector_size), (spec.cameras, spec.vector_size)
    if recorded_sizes != task_sizes:
        mismatch = f"(cameras, vector size) {recorded_sizes}, but the task has {task_sizes}"
        raise LitWMError(f"{subject} have {mismatch}. Select their keys with --data.camera.")
    if not recordings.has_rewards:
        raise LitWMError(f"{subject} have no rewards, which data.prefill_episodes requires.")
    if not recordings.fits_unit_range(action_range):
        raise LitWMError(f"{subject} have actions outside {action_range or [-1, 1]}. Pass --data.action_range.")
    for repeat in {episode.metadata.action_repeat for episode in recordings.episodes} - {0, spec.action_repeat}:
        raise LitWMError(f"{subject} have an action repeat of {repeat}, but data.action_repeat={spec.action_repeat}.")
    step_counts = {len(episode) - 1 for episode in recordings.episodes if not episode.metadata.action_repeat}
    is_suite_task = not (is_custom_task(spec.task) or spec.task in OTHER_TASKS)
    if is_suite_task and len(step_counts) == 1:
        (step_count,) = step_counts
        implied, episode_steps = SUITE_EPISODE_STEPS / step_count, step_count * spec.action_repeat
        if implied in USUAL_REPEATS and episode_steps not in (SUITE_EPISODE_STEPS, spec.time_limit):
            raise LitWMError(
                f"{subject} have {step_count} steps each, which implies an action repeat of {implied:.0f}, but "
                f"data.action_repeat={spec.action_repeat}. Change it, or state each row's repeat in a sim_steps array."
            )
