"""LeRobot data sets, v2 and v3. Action t is sent after frame t, and `next.reward` follows it."""

import io
import json
import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lit_wm.common.errors import LitWMError
from lit_wm.common.video import convert_frame
from lit_wm.datamodules.recordings.source import (
    Contents,
    CorruptEpisodeError,
    EpisodeMetadata,
    EpisodeSource,
    Selection,
    align_steps,
    concatenate_columns,
    to_actions,
)
from lit_wm.envs.frames import ImageSize, InvalidImageError, to_frame, to_height_width
from lit_wm.envs.keys import Keys

INFO = Path("meta/info.json")
REWARD = "next.reward"
INDEX_KEYS = ("timestamp", "index", "frame_index", "episode_index", "task_index")
NON_OBSERVATION_PREFIXES = ("action", "next.", "annotation.", *INDEX_KEYS)
IMAGES_PER_READ = 32


class Video(NamedTuple):
    path: Path
    start: float = 0.0


class Entry(NamedTuple):
    """The location of an episode. A camera without a video stores its images in `table`."""

    episode: int
    length: int
    table: Path
    videos: dict[str, Video]


def list_sources(root: Path, selection: Selection) -> list[EpisodeSource]:
    try:
        info = _parse_json((root / INFO).read_bytes(), INFO.name)
        features = {key: feature["dtype"] for key, feature in info["features"].items()}
        cameras = [key for key, dtype in features.items() if dtype in ("video", "image")]
        numeric_keys = [key for key, dtype in features.items() if key not in cameras and dtype != "string"]
        vectors = [key for key in numeric_keys if not key.startswith(NON_OBSERVATION_PREFIXES)]
        keys = selection.select_observation_keys(cameras, vectors, root)
        action_keys = selection.select_action_keys(numeric_keys, root)
        version = str(info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise LitWMError(f"{root} is a LeRobot data set of version {version}. lit_wm reads v2 and v3.")
        iterate_entries = _iterate_v2_entries if version.startswith("v2.") else _iterate_v3_entries
        video_keys = [key for key in keys.images if features[key] == "video"]
        entries = sorted(iterate_entries(root, info, video_keys), key=lambda entry: entry.episode)
        fps, total = _get_number(info, "fps"), max(int(_get_number(info, "total_episodes")), len(entries))
        if (count := len({entry.episode for entry in entries})) < total:
            raise LitWMError(f"{root} has total_episodes={total}, but lists {count} episodes.")
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise LitWMError(f"Cannot read the metadata in {root / INFO.parent}: {cause}") from error
    sources = []
    for entry in entries:
        read = partial(_read_episode, keys, action_keys, REWARD in features, fps, selection, entry)
        files = [entry.table, *(video.path for video in entry.videos.values())]
        sources.append(EpisodeSource(f"episode {entry.episode}", files, read, (*read.args[:-1], *entry)))
    return sources


def _parse_json(text: bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{name} is not JSON ({error})") from error


def _get_number(fields: dict[str, Any], name: str) -> float:
    if not (isinstance(fields[name], int | float) and math.isfinite(fields[name])):
        raise ValueError(f"{name} must be a number, not {fields[name]!r}")
    return fields[name]


def _iterate_v2_entries(root: Path, info: dict[str, Any], video_keys: list[str]) -> Iterator[Entry]:
    lines = enumerate((root / "meta/episodes.jsonl").read_bytes().splitlines(), 1)
    for episode in (_parse_json(line, f"line {number} of episodes.jsonl") for number, line in lines if line.strip()):
        index, length = (int(_get_number(episode, name)) for name in ("episode_index", "length"))
        fields = {"episode_index": index, "episode_chunk": index // int(_get_number(info, "chunks_size"))}
        videos = {key: Video(root / info["video_path"].format(video_key=key, **fields)) for key in video_keys}
        yield Entry(index, length, root / info["data_path"].format(**fields), videos)


def _iterate_v3_entries(root: Path, info: dict[str, Any], video_keys: list[str]) -> Iterator[Entry]:
    import pyarrow.parquet as parquet

    def format_path(template: str, episode: dict[str, Any], prefix: str, key: str | None = None) -> Path:
        fields = {name: episode[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        return root / info[template].format(video_key=key, **fields)

    for metadata_path in root.glob("meta/episodes/*/[!.]*.parquet"):
        columns = [name for name in parquet.read_schema(metadata_path).names if not name.startswith("stats/")]
        for episode in parquet.read_table(metadata_path, columns=columns).to_pylist():
            paths = {key: format_path("video_path", episode, f"videos/{key}", key) for key in video_keys}
            videos = {key: Video(path, episode[f"videos/{key}/from_timestamp"]) for key, path in paths.items()}
            yield Entry(episode["episode_index"], episode["length"], format_path("data_path", episode, "data"), videos)


def _read_episode(
    keys: Keys, action_keys: list[str], has_reward: bool, fps: float, selection: Selection, entry: Entry
) -> Contents:
    import pyarrow.dataset as arrow

    table, size = arrow.dataset(entry.table), selection.image_size
    scan = partial(table.scanner, filter=arrow.field("episode_index") == entry.episode)
    index_columns = {"frame_index"} & set(table.schema.names)  # GR00T's sets have only the timestamps.
    names = {*index_columns, "timestamp", *action_keys, *keys.vectors, *([REWARD] if has_reward else [])}
    rows = {name: np.array(values) for name, values in scan(columns=list(names)).to_table().to_pydict().items()}
    times = rows["timestamp"].ravel()
    frame_indices = rows["frame_index"].ravel() if index_columns else np.round((times - times[:1]) * fps)
    if not np.array_equal(frame_indices, np.arange(entry.length)):
        raise CorruptEpisodeError(f"its {len(frame_indices)} rows are not frames 0 to {entry.length - 1} in order")

    def iterate_frames(key: str) -> Iterator[np.ndarray]:
        if video := entry.videos.get(key):
            return _iterate_video_frames(video.path, video.start + times, fps, size, selection.is_legacy)
        batches = scan(columns=[key], batch_size=IMAGES_PER_READ, batch_readahead=1).to_batches()
        images = (image["bytes"] for batch in batches for image in batch[key].to_pylist())
        return (to_frame(Image.open(io.BytesIO(image), formats=["PNG", "JPEG"]), size) for image in images)

    action, reward = to_actions([rows[key] for key in action_keys]), rows[REWARD] if has_reward else None
    action, reward, legacy = align_steps(action, reward, selection.is_legacy)
    frames, vector = (
        [iterate_frames(key) for key in keys.images],
        concatenate_columns(rows[key] for key in keys.vectors),
    )
    return Contents(frames, action, reward, vector, EpisodeMetadata(keys), [legacy])


def _iterate_video_frames(
    path: Path, times: np.ndarray, fps: float, size: ImageSize, is_legacy: bool = False
) -> Iterator[np.ndarray]:
    """Yield the frame at each of `times`. A missing frame is an error, and is never replaced by its neighbour."""
    import av

    scaler, tolerance = av.video.reformatter.VideoReformatter(), 0.4 / fps
    with path.open("rb") as file, av.open(file, "r") as container:
        decoded = _decode_from_time(container, times[0] + tolerance)
        for time in times:
            frame = next((frame for frame in decoded if frame.time > time - tolerance), None)
            if frame is None or frame.time > time + tolerance or frame.is_corrupt:
                raise CorruptEpisodeError(f"{path} has no frame at {time:.3f} s")
            if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
                raise InvalidImageError(f"{path} is grey with more than 8 bits (a depth map?). Select a colour camera.")
            if is_legacy:  # HDR is not converted to sRGB.
                yield scaler.reformat(frame, *to_height_width(size)[::-1], "rgb24", interpolation="AREA").to_ndarray()
            else:
                yield convert_frame(scaler, frame, to_height_width(size), interpolation="AREA")


def _decode_from_time(container: Any, time: float) -> Iterator[Any]:
    """Return an iterator of frames that starts at or before `time`.

    The key frame that a seek finds may be displayed after the B-frames that follow it, so the seek is retried earlier.
    """
    stream, margin = container.streams.video[0], 0.0
    while True:
        container.seek(int(max(time - margin, 0) / stream.time_base), stream=stream)
        first_frames = list(islice(decoded := container.decode(stream), 1))
        if margin >= time or (first_frames and first_frames[0].time <= time):
            return chain(first_frames, decoded)
        margin = 2 * margin or 0.25
