"""Seed derivation: every random stream is a function of the run's seed and the stream's name.

No generator is reused across phases, so a run resumes exactly without saving generator state.
"""

import hashlib


def derive_seed(*names: int | str) -> int:
    """Return a 63-bit seed for `names`, independent of the seed for any other tuple."""
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:8]) >> 1
