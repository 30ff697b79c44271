"""The TensorBoard log of a run directory."""

import io
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_BLOB_SEQUENCE, Summary
from tensorboard.plugins.image.metadata import create_summary_metadata
from torch.utils.tensorboard import SummaryWriter


class RunLogger(TensorBoardLogger):
    """Writes directly into `run_dir`. The base class would expand any `$NAME` in that path."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__(run_dir, name="", version="", default_hp_metric=False)

    @property
    def log_dir(self) -> str:
        return self.save_dir


def write_encoded_image(writer: SummaryWriter, tag: str, data: bytes, description: str, step: int) -> None:
    """Write the PNG or GIF `data`. `add_image` takes no description, and `add_video` requires an old moviepy."""
    width, height = Image.open(io.BytesIO(data)).size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=data)
    metadata = create_summary_metadata(tag, description)
    metadata.data_class = DATA_CLASS_BLOB_SEQUENCE  # Without it, TensorBoard's data server replaces the metadata.
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image, metadata=metadata)]), step)
    writer.add_text(f"{tag}/description", description, step)  # The Time Series tab does not show `metadata`.


def purge_events_from(writer: SummaryWriter, step: int) -> None:
    """Make TensorBoard discard the events that an interrupted launch logged at `step` or later."""
    events = writer._get_file_writer()
    events.add_event(Event(file_version="brain.Event:2"), step)
    events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)
