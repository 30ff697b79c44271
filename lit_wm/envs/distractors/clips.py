"""Background frames, decoded from the user's video clips or generated procedurally."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from lit_wm.common.errors import LitWMError
from lit_wm.common.files import check_not_lfs_pointer, compute_content_id, to_natural_sort_key
from lit_wm.common.video import check_video_complete, decode_video
from lit_wm.envs.frames import ImageSize, to_height_width

MAX_FRAMES, MAX_MASK_COLOURS = 1000, 16
CACHED_CLIPS, CACHED_GREY_CLIPS, SAMPLED_FRAMES = 16, 48, 10
VIDEO_SUFFIXES = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}

Clip = tuple[Path, ...]
"""One video file, or the images of one directory."""


def find_clips(root: Path) -> list[Clip]:
    """Return the clips at any depth under `root`. Hidden files and other file types are skipped."""
    if not root.exists():
        raise LitWMError(f"data.videos: {root} does not exist.")
    if root.suffix.lower() in VIDEO_SUFFIXES and root.is_file():
        return [(root,)]
    clips = list(_iterate_clips(root)) if root.is_dir() else []
    if not clips:
        suffixes = " ".join(sorted(VIDEO_SUFFIXES | IMAGE_SUFFIXES))
        raise LitWMError(f"data.videos: {root} contains no clips or frames ({suffixes}).")
    return clips


def _iterate_clips(directory: Path) -> Iterator[Clip]:
    entries = sorted((path for path in directory.iterdir() if not path.name.startswith(".")), key=to_natural_sort_key)
    files = [path for path in entries if not path.is_dir()]
    videos = [(path,) for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    yield from videos
    # A single image, or images next to videos, are thumbnails.
    if len(images) > 1 and not videos and not _is_mask(images[0]):
        yield tuple(images)
    for path in entries:
        if path.is_dir():
            yield from _iterate_clips(path)


def _is_mask(path: Path) -> bool:
    """Return whether `path` is a PNG with a small palette or only black and white, like the masks of DAVIS."""
    if path.suffix.lower() != ".png":
        return False
    with _wrap_read_errors(path), Image.open(path) as image:
        if image.mode in ("L", "LA"):
            return set(np.unique(np.asarray(image))) == {0, 255}
        return image.mode in ("P", "1") and image.getcolors(MAX_MASK_COLOURS) is not None


def compute_clip_id(clip: Clip) -> str:
    """Return a content hash of `clip`. For a directory of frames, it covers about ten frames and the frame count."""
    try:
        return f"{compute_content_id(clip[:: max(1, len(clip) // SAMPLED_FRAMES)])}-{len(clip)}"
    except OSError as error:
        raise LitWMError(f"data.videos: cannot read {error.filename} ({error.strerror}).") from error


def check_clips(clips: Iterable[Clip]) -> None:
    """Raise LitWMError if any of `clips` is corrupt or truncated, so that a run fails at its start for any seed."""
    for clip in clips:
        next(_decode_frames(clip[0], 16, grey=True))
        for path in clip:
            with _wrap_read_errors(path):
                _check_file_complete(path)


def _check_file_complete(path: Path) -> None:
    """Read `path` to its end with minimal decoding, and raise an error if it is truncated."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        with Image.open(path) as image:
            image.draft("L", (1, 1))
            image.verify() if image.format == "PNG" else image.load()
        return
    check_video_complete(path)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, IndexError, OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a bad PNG.
        check_not_lfs_pointer(path)
        raise LitWMError(f"data.videos: cannot read {path} ({error}).") from error


@cache
def load_grey_frames(clips: tuple[Clip, ...], size: ImageSize, seed: int, frame_count: int) -> np.ndarray:
    """Return the first `frame_count` frames of `clips`, shuffled with `seed` and concatenated."""
    paths = (path for index in np.random.default_rng(seed).permutation(len(clips)) for path in clips[index])
    return _read_frames(paths, size, frame_count, grey=True)


def loop_frames(frames: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Return an infinite iterator over `frames`, starting at a random index."""
    return (frames[index % len(frames)] for index in count(int(rng.integers(len(frames)))))


def stream_grey_clips(clips: Sequence[Clip], size: ImageSize, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the frames of random `clips` indefinitely, beginning at a random frame of the first."""
    for index in count():
        frames = _read_grey_clip(clips[int(rng.integers(len(clips)))], size)
        yield from frames[0 if index else int(rng.integers(len(frames))) :]


@lru_cache(CACHED_GREY_CLIPS)
def _read_grey_clip(clip: Clip, size: ImageSize) -> np.ndarray:
    return _read_frames(clip, size, MAX_FRAMES, grey=True)


@lru_cache(CACHED_CLIPS)
def load_colour_frames(clip: Clip, size: ImageSize, max_frames: int) -> np.ndarray:
    return _read_frames(clip, size, max_frames, grey=False)


def iterate_grey_samples(clip: Clip, size: ImageSize, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the frames of `clip` at the ascending `indices`, until `clip` ends. Other image files are not read."""
    if len(clip) > 1:
        return (next(_decode_frames(clip[index], size, grey=True)) for index in indices if index < len(clip))
    frames = islice(_decode_frames(clip[0], size, grey=True), indices[-1] + 1)
    return (frame for index, frame in enumerate(frames) if index in indices)


def _read_frames(paths: Iterable[Path], size: ImageSize, max_frames: int, grey: bool) -> np.ndarray:
    return np.stack(list(islice(chain.from_iterable(_decode_frames(path, size, grey) for path in paths), max_frames)))


def _decode_frames(path: Path, size: ImageSize, grey: bool) -> Iterator[np.ndarray]:
    frame, (height, width) = None, to_height_width(size)
    with _wrap_read_errors(path):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image).convert("L" if grey else "RGB")
                yield np.asarray(upright.resize((width, height), Image.Resampling.BILINEAR))
            return
        for frame in decode_video(path, (height, width), "gray" if grey else "rgb24"):
            yield frame
    if frame is None:
        raise LitWMError(f"data.videos: {path} has no frames.")


@cache
def generate_clutter_frames(size: ImageSize, seed: int, scene_count: int = 10, shape_count: int = 24) -> np.ndarray:
    """Return grey frames of moving shapes. They substitute for video clips, and are not the papers' benchmark."""
    rng, (height, width) = np.random.default_rng(seed), to_height_width(size)
    frames = []
    for _ in range(scene_count):
        start, velocity = rng.uniform(0, 1.4, (shape_count, 2)), rng.normal(0, 0.015, (shape_count, 2))
        radius, greys = rng.uniform(0.03, 0.2, (shape_count, 2)), rng.integers(256, size=shape_count + 1).tolist()
        for time in range(MAX_FRAMES // scene_count):
            centre = (start + time * velocity) % 1.4 - 0.2  # Shapes wrap around outside the frame.
            image = Image.new("L", (width, height), greys[-1])
            canvas = ImageDraw.Draw(image)
            for index, box in enumerate(np.hstack([centre - radius, centre + radius]) * ([width, height] * 2)):
                (canvas.ellipse if index % 2 else canvas.rectangle)(box.tolist(), fill=greys[index])
            frames.append(np.asarray(image))
    return np.stack(frames)
