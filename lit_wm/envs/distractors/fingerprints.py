"""Fingerprints that identify a clip's footage after it is re-encoded, resized, made grey or exported as frames.

A fingerprint holds small grey thumbnails of the frames at fixed indices. So it does not match a copy that is cropped,
trimmed at its start or resampled to another frame rate, and it may match another clip of the same static view.
"""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import get_cache_directory, open_atomic_file
from lit_wm.envs.distractors.clips import MAX_FRAMES, Clip, compute_clip_id, iterate_grey_samples

VERSION = "footage1"
"""The prefix of a fingerprint, and the name of its cache. Change it if the sampling or the format changes."""
FRAME_INDICES, MIN_SAMPLE_COUNT = (0, 8, 24, 64, 160, 400, MAX_FRAMES - 1), 4
THUMBNAIL_SIDE, CELL_SIDE = 8, 8
THUMBNAILS_PATTERN = re.compile(rf"{VERSION}(?::[A-Za-z0-9+/]{{86}}==)+")
"""Each thumbnail is 64 bytes in Base64."""
MIN_CONTRAST = 5.0
"""The standard deviation, in grey levels, below which a centred thumbnail has no texture."""
MAX_DISTANCE = 0.4
"""The largest root mean square difference between normalised thumbnails of the same frame."""


def compute_clip_fingerprint(clip: Clip) -> str:
    """Return the fingerprint of `clip`. If `clip` has no texture, it matches only a clip with the same content id."""
    return _load_fingerprint(clip, compute_clip_id(clip))


def find_same_footage(fingerprint: str, ids: Iterable[str]) -> str | None:
    """Return the first of `ids` that is a fingerprint of the same footage as `fingerprint`. Other ids are ignored."""
    fingerprints = (other for other in ids if other.startswith(f"{VERSION}:"))
    return next((other for other in fingerprints if _is_same_footage(fingerprint, other)), None)


def _is_same_footage(first: str, second: str) -> bool:
    pairs = list(zip(_parse_thumbnails(first), _parse_thumbnails(second), strict=False))
    return all(_is_same_frame(*pair) for pair in pairs) if pairs else first == second


def _is_same_frame(first: np.ndarray, second: np.ndarray) -> bool:
    difference = first - second
    return bool(np.vdot(difference, difference) <= difference.size * MAX_DISTANCE**2)


@cache
def _parse_thumbnails(fingerprint: str) -> list[np.ndarray]:
    """Return the normalised thumbnails of `fingerprint`, which are none if its clip has no texture."""
    if not THUMBNAILS_PATTERN.fullmatch(fingerprint):
        return []
    arrays = (np.frombuffer(base64.b64decode(text), np.uint8) for text in fingerprint.split(":")[1:])
    return [_normalise_thumbnail(array.reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE)) for array in arrays]


def _centre_thumbnail(thumbnail: np.ndarray) -> np.ndarray:
    """Subtract the row and column means, which hold what unrelated clips share: black borders and the horizon."""
    centred = thumbnail - thumbnail.mean(0)
    return centred - centred.mean(1, keepdims=True)


def _normalise_thumbnail(thumbnail: np.ndarray) -> np.ndarray:
    centred = _centre_thumbnail(thumbnail)
    return centred / max(centred.std(), MIN_CONTRAST)


@cache
def _load_fingerprint(clip: Clip, clip_id: str) -> str:
    """Return the fingerprint of `clip` from the disk cache, or compute it. An unusable cache is not an error."""
    no_texture = f"{VERSION}:no-texture-{clip_id}"
    with suppress(LitWMError, OSError, UnicodeError):
        stored = (get_cache_directory(VERSION) / clip_id).read_text("ascii")
        if stored == no_texture or THUMBNAILS_PATTERN.fullmatch(stored):
            return stored
    encoded = [base64.b64encode(thumbnail.tobytes()).decode() for thumbnail in _sample_thumbnails(clip)]
    fingerprint = ":".join([VERSION, *encoded]) if encoded else no_texture
    with suppress(LitWMError), open_atomic_file(get_cache_directory(VERSION) / clip_id) as file:
        file.write(fingerprint.encode())
    return fingerprint


def _sample_thumbnails(clip: Clip) -> list[np.ndarray]:
    """Return the thumbnails of `clip` at FRAME_INDICES, or none if they all lack texture.

    Sampling continues past MIN_SAMPLE_COUNT until two textured thumbnails differ, to get past black or title frames.
    """
    thumbnails, textured = [], []
    for frame in iterate_grey_samples(clip, THUMBNAIL_SIDE * CELL_SIDE, FRAME_INDICES):
        cell_means = frame.reshape(THUMBNAIL_SIDE, CELL_SIDE, THUMBNAIL_SIDE, CELL_SIDE).mean((1, 3))
        thumbnails.append(thumbnail := np.rint(cell_means).astype(np.uint8))
        if _centre_thumbnail(thumbnail).std() >= MIN_CONTRAST:
            textured.append(_normalise_thumbnail(thumbnail))
        if len(thumbnails) >= MIN_SAMPLE_COUNT and not all(_is_same_frame(textured[0], other) for other in textured):
            break
    return thumbnails if textured else []
