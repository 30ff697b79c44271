"""The run directory: its settings, checkpoints and provenance, and loading its module."""

from lit_wm.runs.loading import list_pretrained, load_module, load_pretrained

__all__ = ["list_pretrained", "load_module", "load_pretrained"]
