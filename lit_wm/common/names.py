"""Constants shared by the command-line help and the modules."""

DENOISERS = ("adapted", "warm_start", "unadapted")
"""The denoisers that an SCMA run can provide. "unadapted" means no denoiser."""
