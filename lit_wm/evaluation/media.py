"""Sends a module's image grids to TensorBoard, W&B and MLflow, as a filmstrip and a GIF with descriptions."""

import io
import logging
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from PIL import Image

from lit_wm.evaluation.image_descriptions import describe_grid
from lit_wm.evaluation.image_grids import make_filmstrip, make_video_frames
from lit_wm.evaluation.tensorboard import write_encoded_image

log = logging.getLogger("lit_wm")
MEDIA_LOGGERS = TensorBoardLogger, WandbLogger, MLFlowLogger
GIF_FRAME_MS = 80
STILL_SUMMARY = "A clip from one episode. Each column is a frame, labelled with its index in the clip."
VIDEO_SUMMARY = "Clips from the middle of the episodes, frame by frame. Each column is an episode."


class Media(NamedTuple):
    tag: str
    description: str
    format: str
    """`png` for a still image, or `gif` for a video."""
    data: bytes


def log_image_grids(loggers: Iterable[Logger], rows: dict[str, np.ndarray], step: int) -> None:
    """Log the uint8 `rows` [T, B, H, W, 3] at `step`, to each of `loggers` that is one of the `MEDIA_LOGGERS`."""
    if not rows:
        return
    still, video = _encode_png(make_filmstrip(rows)), _encode_gif(make_video_frames(rows))
    items = [
        Media("reconstruction/still", describe_grid(STILL_SUMMARY, rows), "png", still),
        Media("reconstruction/video", describe_grid(VIDEO_SUMMARY, rows), "gif", video),
    ]
    for logger in loggers:
        for media in items:
            match logger:
                case TensorBoardLogger():
                    write_encoded_image(logger.experiment, media.tag, media.data, media.description, step)
                case WandbLogger():
                    _log_to_wandb(logger, media, step)
                case MLFlowLogger():
                    _log_to_mlflow(logger, media, step)


def _encode_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _encode_gif(frames: Iterable[Image.Image]) -> bytes:
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=GIF_FRAME_MS, loop=0)
    return file.getvalue()


def _log_to_wandb(logger: WandbLogger, media: Media, step: int) -> None:
    file, captions = io.BytesIO(media.data), [media.description]
    if media.format == "png":
        logger.log_image(media.tag, [Image.open(file)], step, caption=captions)
    else:
        logger.log_video(media.tag, [file], step, caption=captions, format=[media.format])


def _log_to_mlflow(logger: MLFlowLogger, media: Media, step: int) -> None:
    """Log `media` and its description as artifacts. MLflow's image charts take only a still image."""
    client, run_id = logger.experiment, logger.run_id
    try:
        with TemporaryDirectory() as directory:
            Path(directory, f"step_{step:09d}.{media.format}").write_bytes(media.data)
            Path(directory, "description.txt").write_text(media.description)
            client.log_artifacts(run_id, directory, media.tag)
        if media.format == "png":
            client.log_image(run_id, Image.open(io.BytesIO(media.data)), key=media.tag, step=step)
    except Exception as error:  # The artifact store is separate from the metric store, and has its own error types.
        log.warning("MLflow's artifact store did not accept %s at step %d: %s", media.tag, step, error)
