"""Composable wrappers that add distractors to a scene's frames."""
