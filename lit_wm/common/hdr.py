"""Conversion of HDR signals to sRGB, with the transfer functions of ITU-R BT.2100.

FFmpeg's own conversion is not used, because it takes seconds to build a lookup table for each scaler.
"""

import numpy as np

REFERENCE_WHITE_NITS = 203
"""The luminance that becomes sRGB white (ITU-R BT.2408). Higher values are clipped."""
PQ_PEAK_NITS, HLG_PEAK_NITS, HLG_SYSTEM_GAMMA = 10_000, 1000, 1.2
BT2020_LUMINANCE_WEIGHTS = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
P3_TO_BT709 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32)


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return PQ_PEAK_NITS * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return HLG_PEAK_NITS * scene * (scene @ BT2020_LUMINANCE_WEIGHTS)[..., None] ** (HLG_SYSTEM_GAMMA - 1)


# The keys are the codes of ITU-T H.273, which a frame has as color_trc and color_primaries.
HDR_TRANSFERS = {16: _pq_to_nits, 18: _hlg_to_nits}
PRIMARIES_TO_BT709 = {1: np.eye(3, dtype=np.float32), 9: BT2020_TO_BT709, 12: P3_TO_BT709}


def hdr_to_srgb(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Return the RGB `signal`, with values in [0, 1], as 8-bit sRGB. Unknown `primaries` are read as BT.2020."""
    nits = HDR_TRANSFERS[transfer](signal) @ PRIMARIES_TO_BT709.get(primaries, BT2020_TO_BT709).T
    linear = np.clip(nits / REFERENCE_WHITE_NITS, 0, 1)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)
