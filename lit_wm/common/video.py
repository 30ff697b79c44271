"""Reading and writing of video files."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from lit_wm.common.hdr import HDR_TRANSFERS, hdr_to_srgb
from lit_wm.common.outputs import open_output_file

if TYPE_CHECKING:
    from av.video.frame import VideoFrame
    from av.video.reformatter import VideoReformatter

FPS, DURATION_TOLERANCE_SECONDS = 25, 1.0
BT709, UNSPECIFIED = 1, 2
"""Codes of ITU-T H.273, which are the same for the matrix, the primaries and the transfer."""
RGB48_WHITE = 255 * 256
"""The value that FFmpeg's scaler gives to a YUV frame's white in rgb48."""


def convert_frame(
    scaler: VideoReformatter,
    frame: VideoFrame,
    shape: tuple[int, int] | None = None,
    pixel_format: str = "rgb24",
    interpolation: str = "BILINEAR",
) -> np.ndarray:
    """Return `frame` in `pixel_format` (rgb24 or gray), at `shape` (height, width) if it is given.

    `scaler` applies the frame's matrix and range, or BT.601 if it has no tags. An HDR frame is converted to sRGB.
    """
    height, width = shape or (None, None)
    if frame.color_trc not in HDR_TRANSFERS:
        return scaler.reformat(frame, width, height, pixel_format, interpolation=interpolation).to_ndarray()
    matrix = "BT2020" if frame.colorspace == UNSPECIFIED else None
    codes = scaler.reformat(frame, width, height, "rgb48le", matrix, interpolation=interpolation).to_ndarray()
    image = hdr_to_srgb(codes / np.float32(RGB48_WHITE), frame.color_trc, frame.color_primaries)
    return np.asarray(Image.fromarray(image).convert("L")) if pixel_format == "gray" else image


def decode_video(path: Path, shape: tuple[int, int] | None = None, pixel_format: str = "rgb24") -> Iterator[np.ndarray]:
    """Yield the frames of `path` in `pixel_format`, rotated upright, at `shape` (height, width) if it is given."""
    import av  # Imported lazily: it is slow to import, and most runs use no video.

    scaler = av.video.reformatter.VideoReformatter()  # Reused, because creating it costs more than using it.
    with path.open("rb") as file, av.open(file, "r") as container:
        for frame in container.decode(video=0):
            quarter_turns = round(frame.rotation / 90)  # Phones store portrait clips rotated.
            stored_shape = shape[::-1] if shape and quarter_turns % 2 else shape
            yield np.rot90(convert_frame(scaler, frame, stored_shape, pixel_format), quarter_turns)


def check_video_complete(path: Path) -> None:
    """Raise OSError if `path` has a corrupt packet, or ends before the duration in its header. It decodes nothing."""
    import av

    end_seconds = 0.0
    with path.open("rb") as file, av.open(file, "r") as container:
        for packet in container.demux():
            if packet.is_corrupt and packet.stream in container.streams.video:
                raise OSError("the file is truncated")
            if (start := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
                end_seconds = max(end_seconds, float((start + (packet.duration or 0)) * packet.time_base))
        declared_seconds = (container.duration or 0) / av.time_base
    if declared_seconds - end_seconds > DURATION_TOLERANCE_SECONDS:
        raise OSError(f"the file is truncated: it ends at {end_seconds:.1f} of {declared_seconds:.1f} seconds")


def write_video(path: Path, frames: Iterable[np.ndarray], rate: float = FPS) -> None:
    """Write the RGB `frames` to `path` at the size of the first, as H.264 that is tagged as limited-range BT.709."""
    import av
    from av.video.reformatter import ColorRange, VideoReformatter

    scaler = VideoReformatter()
    with open_output_file(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(rate).limit_denominator(1001))
        codec = stream.cctx
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        for index, image in enumerate(frames):
            if not index:
                height, width = codec.height, codec.width = image.shape[:2]
                pixel_format = codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
            rgb = av.VideoFrame.from_ndarray(image, "rgb24")
            yuv = scaler.reformat(rgb, width, height, pixel_format, dst_colorspace="ITU709", dst_color_range="MPEG")
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())
