"""Videos are decoded with their own matrix, range and transfer, and are written as tagged BT.709."""

import av
import numpy as np
import pytest

from lit_wm.common.video import decode_video, write_video
from lit_wm.datamodules.recordings.lerobot import _iterate_video_frames

BT709, UNSPECIFIED, BT601, BT2020, P3, PQ, HLG = 1, 2, 6, 9, 12, 16, 18
LIMITED, FULL = 1, 2
LUMA_WEIGHTS = {BT601: (0.299, 0.114), BT709: (0.2126, 0.0722), BT2020: (0.2627, 0.0593)}
GREEN = np.array([30, 200, 30])


def to_yuv_codes(signal, matrix, colour_range, bits):
    (red, green, blue), (red_weight, blue_weight) = signal, LUMA_WEIGHTS[matrix]
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    yuv = np.array([luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    if colour_range == FULL:
        return np.rint(yuv * (2**bits - 1) + np.array([0, 1, 1]) * 2 ** (bits - 1))
    return np.rint((yuv * [219, 224, 224] + [16, 128, 128]) * 2 ** (bits - 8))


def write_flat_video(path, signal, matrix, tags, colour_range=LIMITED, bits=8):
    """Write one lossless frame of the RGB `signal`. `tags` are the declared matrix, primaries and transfer."""
    pixel_format, dtype = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    frame = av.VideoFrame(48, 32, pixel_format)
    for plane, code in zip(frame.planes, to_yuv_codes(signal, matrix, colour_range, bits), strict=True):
        plane.update(np.full(plane.buffer_size // dtype().itemsize, code, dtype).tobytes())
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0"})
        codec = stream.cctx
        codec.width, codec.height, codec.pix_fmt, codec.color_range = 48, 32, pixel_format, colour_range
        codec.colorspace, codec.color_primaries, codec.color_trc = tags
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def assert_decoded_colour(path, expected, tolerance):
    """Check the colour of `path` at its own size, resized, in grey, and through the LeRobot reader."""
    lerobot_frames = _iterate_video_frames(path, np.zeros(1), 10, "16x24")
    for frames, shape, colour in [
        (decode_video(path), (32, 48, 3), expected),
        (decode_video(path, (16, 20)), (16, 20, 3), expected),
        (decode_video(path, (16, 20), "gray"), (16, 20), np.dot(expected, [0.299, 0.587, 0.114])),
        (lerobot_frames, (16, 24, 3), expected),
    ]:
        (frame,) = frames
        assert frame.dtype == np.uint8
        np.testing.assert_allclose(frame, np.broadcast_to(colour, shape), atol=tolerance)


# GREEN is (0.0130, 0.5776, 0.0130) in linear BT.709. With white at 203 nits, that is (40.38, 108.01, 12.72) nits in
# BT.2020, and (22.99, 113.45, 10.93) nits in P3. 18% grey is 36.5 nits, and 118 in sRGB.
@pytest.mark.parametrize(
    ("transfer", "primaries", "signal", "expected"),
    [
        (HLG, BT2020, [0.75] * 3, [255] * 3),
        (HLG, BT2020, [0.4362] * 3, [118] * 3),
        (HLG, BT2020, [0] * 3, [0] * 3),
        (HLG, BT2020, [0.4276, 0.6522, 0.2400], GREEN),
        (PQ, BT2020, [0.5807] * 3, [255] * 3),
        (PQ, BT2020, [0.4106] * 3, [118] * 3),
        (PQ, BT2020, [0] * 3, [0] * 3),
        (PQ, BT2020, [1] * 3, [255] * 3),
        (PQ, BT2020, [0.4200, 0.5158, 0.3190], GREEN),
        (PQ, P3, [0.3690, 0.5208, 0.3068], GREEN),
    ],
)
@pytest.mark.parametrize("colour_range", [LIMITED, FULL])
def test_hdr_is_decoded_to_srgb(tmp_path, transfer, primaries, signal, expected, colour_range):
    path = write_flat_video(tmp_path / "hdr.mov", signal, BT2020, (BT2020, primaries, transfer), colour_range, 10)
    assert_decoded_colour(path, expected, tolerance=3)


def test_hdr_without_matrix_and_primaries_is_read_as_bt2020(tmp_path):
    tags = UNSPECIFIED, UNSPECIFIED, HLG
    path = write_flat_video(tmp_path / "hdr.mov", [0.4276, 0.6522, 0.2400], BT2020, tags, bits=10)
    assert_decoded_colour(path, GREEN, tolerance=3)


@pytest.mark.parametrize("matrix", [BT601, BT709])
@pytest.mark.parametrize("colour_range", [LIMITED, FULL])
def test_sdr_is_decoded_with_its_matrix_and_range(tmp_path, matrix, colour_range):
    path = write_flat_video(tmp_path / "sdr.mp4", GREEN / 255, matrix, [matrix] * 3, colour_range)
    assert_decoded_colour(path, GREEN, tolerance=4)


def test_untagged_video_is_decoded_as_bt601(tmp_path):
    path = write_flat_video(tmp_path / "untagged.mp4", GREEN / 255, BT601, [UNSPECIFIED] * 3)
    assert_decoded_colour(path, GREEN, tolerance=4)


@pytest.mark.parametrize("shape", [(32, 48), (33, 47)])
def test_written_video_is_tagged_bt709(tmp_path, monkeypatch, shape):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_video(tmp_path / "out.mp4", [np.full((*size, 3), GREEN, np.uint8) for size in (shape, (20, 20))])
    with av.open(tmp_path / "out.mp4") as container:
        frames = list(container.decode(video=0))
    assert [(frame.height, frame.width) for frame in frames] == [shape, shape]
    for frame in frames:
        assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (BT709, BT709, BT709)
        assert frame.color_range == LIMITED
        # BT.601 would give (127, 79, 65).
        np.testing.assert_allclose([bytes(plane)[0] for plane in frame.planes], [146, 70, 60], atol=1)
