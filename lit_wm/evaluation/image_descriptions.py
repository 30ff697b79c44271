"""What each row of an image grid shows, by its name in a module's `draw`."""

from collections.abc import Collection

OPEN_LOOP_CONTEXT = 5
"""The number of frames that the row `open loop` observes before it predicts."""
PREDICTION_STARTS = {"open loop": OPEN_LOOP_CONTEXT, "own codes": 1, "swapped": 1}
"""The index of the first predicted frame, for each row that is a prediction."""
ROW_DESCRIPTIONS = {
    "clean": "the frame without distractors, which the model does not receive",
    "truth": "the frame that the model receives",
    "joint": "the model's reconstruction of that frame",
    "task": "the task branch's part of the reconstruction, which should contain the agent",
    "distractor": "the distractor branch's part of the reconstruction",
    "mask": "white where the task branch is used, and black where the distractor branch is",
    "open loop": f"the model observes {OPEN_LOOP_CONTEXT} frames, and predicts the rest from actions",
    "own codes": "a prediction from the first frame, the actions and the episode's own implicit actions",
    "swapped": "the same prediction with another episode's implicit actions, which should change only the distractor",
    "cluttered": "the frame that the denoiser receives",
    "denoised": "the denoiser's output, which the agent receives",
    "re-noised": "the noisy model's reconstruction of the cluttered frame from the denoised one",
    "prior": "the world model's prediction of the denoised frame, from the preceding frames and actions",
    "posterior": "the world model's reconstruction of the denoised frame",
}


def describe_grid(summary: str, row_names: Collection[str]) -> str:
    """Return Markdown that also reads as plain text: `summary`, and a list of `row_names` with their descriptions."""
    legend = " A magenta border marks a predicted frame." if PREDICTION_STARTS.keys() & row_names else ""
    items = [f"- {name}: {ROW_DESCRIPTIONS[name]}." if name in ROW_DESCRIPTIONS else f"- {name}" for name in row_names]
    return "\n".join([f"{summary}{legend} The rows are:", "", *items])
