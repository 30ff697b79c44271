"""The `denoise` command: applies a trained denoiser to a video or a directory of frames, in batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, groupby
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from lit_wm.cli.options import make_parser
from lit_wm.common.errors import LitWMError
from lit_wm.common.files import check_not_lfs_pointer, open_atomic_file, to_natural_sort_key
from lit_wm.common.outputs import check_replaceable
from lit_wm.common.video import FPS, check_video_complete, decode_video, write_video
from lit_wm.engine.allocator import reuse_freed_memory
from lit_wm.envs.distractors.clips import IMAGE_SUFFIXES
from lit_wm.envs.frames import to_frame
from lit_wm.evaluation.frame_denoiser import ObservationDenoiser
from lit_wm.networks.denoisers import Denoiser
from lit_wm.wrappers.sources import load_denoiser

PIXELS_PER_BATCH = 2**19


def run_command(argv: list[str]) -> int:
    options = make_parser("denoise").parse_args(argv)
    input_path, output_path = options.source.expanduser().resolve(), options.out.expanduser().resolve()
    if not input_path.exists():
        raise LitWMError(f"{options.source} does not exist.")
    if output_path.is_relative_to(input_path) or input_path.is_relative_to(output_path):
        raise LitWMError(f"IN {options.source} and OUT {options.out} overlap. Choose another OUT.")
    is_video_output = output_path.suffix.lower() == ".mp4"
    is_file_path = output_path.is_file() or (output_path.suffix and not output_path.is_dir())
    if not is_video_output and (is_file_path or any(output_path.glob("*"))):
        raise LitWMError(f"OUT must be NAME.mp4, or a new or empty directory, not {options.out}.")
    if is_video_output:
        check_replaceable(output_path)
    denoiser = load_denoiser(options.run_dir, options.denoiser).denoiser
    if denoiser and denoiser.cameras > 1:
        raise LitWMError(f"This denoiser takes {denoiser.cameras} cameras together. Use lit_wm.wrappers.FrameDenoiser.")
    reuse_freed_memory()
    denoiser = denoiser and denoiser.to("cuda" if torch.cuda.is_available() else "cpu")
    open_input = _open_directory if input_path.is_dir() else _open_video
    frames, frame_count, frame_rate, get_frame_name = open_input(input_path)
    denoised = tqdm(_denoise_frames(denoiser, frames), "denoising", frame_count, unit=" frames")
    if is_video_output:
        write_video(output_path, denoised, frame_rate)
    else:
        for index, frame in enumerate(denoised):
            with open_atomic_file(output_path / f"{get_frame_name(index)}.png") as file:
                Image.fromarray(frame).save(file, "PNG", compress_level=1)
    print(f"Wrote {options.out}.")
    return 0


FrameSource = tuple[Iterator[np.ndarray], int | None, float, Callable[[int], str]]
"""The frames, the frame count (None if unknown), the frame rate, and a function from frame index to file stem."""


def _open_directory(directory: Path) -> FrameSource:
    paths = sorted((p for p in directory.glob("[!.]*") if p.suffix.lower() in IMAGE_SUFFIXES), key=to_natural_sort_key)
    if not paths:
        raise LitWMError(f"{directory} contains no image files ({' '.join(sorted(IMAGE_SUFFIXES))}).")
    names = [path.stem for path in paths]
    names = names if len(set(names)) == len(names) else [path.name for path in paths]
    return map(_read_image, paths), len(paths), FPS, names.__getitem__


@contextmanager
def _wrap_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = (OSError, *error_types)
    try:
        yield
    except caught as error:
        check_not_lfs_pointer(path)
        raise LitWMError(f"Cannot read {path} ({error}).") from error


def _read_image(path: Path) -> np.ndarray:
    with _wrap_read_errors(path, SyntaxError), Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        return to_frame(upright, f"{upright.height}x{upright.width}")


def _open_video(path: Path) -> FrameSource:
    import av

    def iterate_frames() -> Iterator[np.ndarray]:
        with _wrap_read_errors(path, av.FFmpegError):
            yield from decode_video(path)

    with _wrap_read_errors(path, av.FFmpegError, IndexError), path.open("rb") as file, av.open(file, "r") as container:
        check_video_complete(path)
        stream = container.streams.video[0]
        return iterate_frames(), stream.frames or None, float(stream.average_rate or FPS), "{:06d}".format


def _denoise_frames(denoiser: Denoiser | None, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for shape, group in groupby(frames, np.shape):
        denoise = ObservationDenoiser(gym.spaces.Box(0, 255, shape, np.uint8), denoiser, channels="last")
        for batch in batched(group, 1 + PIXELS_PER_BATCH // (shape[0] * shape[1]), strict=False):
            yield from denoise(np.stack(batch))
