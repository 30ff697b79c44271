"""The fast path and the optimiser step, written once for every module."""
