"""Writes recordings with the libraries and layouts of each format's reference tools.

In frame t of episode e, red is 20 t, green is 40 e and blue is 30. The action sent after it is (t, 10 e + 5).
"""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS, TOP = 10, "observation.images.top"


def make_frames(episode, length, shape=(48, 64)):
    return np.stack([np.full((*shape, 3), (20 * t % 256, 40 * episode, 30), np.uint8) for t in range(length)])


def make_actions(episode, length):
    return np.array([[t, 10 * episode + 5] for t in range(length)], np.float32)


def write_dreamer(directory, lengths):
    directory.mkdir(parents=True, exist_ok=True)
    for episode, length in enumerate(lengths):
        action = np.concatenate([np.zeros((1, 2)), make_actions(episode, length - 1)]).astype(np.float16)
        discount, reward = np.r_[np.ones(length - 1), 0], np.arange(length, dtype=np.float16)
        path = directory / f"20200101T00000{episode}-abc-{length}.npz"
        np.savez_compressed(path, image=make_frames(episode, length), action=action, reward=reward, discount=discount)


def write_aloha(directory, lengths, compress=False, cameras=("top",)):
    directory.mkdir(parents=True, exist_ok=True)
    for episode, length in enumerate(lengths):
        with h5py.File(directory / f"episode_{9 + episode}.hdf5", "w") as file:
            for camera in cameras:
                rows = make_frames(episode, length) * (camera == "top")
                if compress:
                    jpegs = [cv2.imencode(".jpg", row, [cv2.IMWRITE_JPEG_QUALITY, 95])[1] for row in rows]
                    rows = np.stack([np.pad(jpeg, (0, 2000 - len(jpeg))) for jpeg in jpegs])
                file.create_dataset(f"observations/images/{camera}", data=rows, chunks=(1, *rows.shape[1:]))
            file["action"], file["base_action"] = make_actions(episode, length), np.full((length, 1), 7.0)
            file["observations/qpos"] = np.zeros((length, 14))


def write_robomimic(directory, lengths, has_next_obs=True):
    """Write demos whose last two steps succeed, with a reward of 1 each. Their actions are divided by 64."""
    directory.mkdir(parents=True, exist_ok=True)
    with h5py.File(directory / "image.hdf5", "w") as file:
        for episode, length in enumerate(lengths):
            demo = file.create_group(f"data/demo_{episode}")
            arrays = {"agentview_image": make_frames(episode, length + 1), "time": np.arange(length + 1.0)[:, None]}
            for key, rows in arrays.items():
                demo[f"obs/{key}"] = rows[:-1]
                if has_next_obs:
                    demo[f"next_obs/{key}"] = rows[1:]
            demo["actions"], demo["rewards"] = make_actions(episode, length) / 64, np.arange(length) >= length - 2


def write_dreamerv3(directory, lengths, chunk_rows=8):
    """Write the episodes as a chain of chunks. The reward of frame t is t, and the actions are divided by 8."""
    directory.mkdir(parents=True, exist_ok=True)
    time = np.concatenate([np.arange(length) for length in lengths])
    arrays = {"reward": time.astype(np.float32), "is_first": time == 0, "stepid": np.zeros((len(time), 20), np.uint8)}
    arrays["image"] = np.concatenate([make_frames(episode, length) for episode, length in enumerate(lengths)])
    arrays["action"] = np.concatenate([make_actions(episode, length) / 8 for episode, length in enumerate(lengths)])
    for index, start in enumerate(range(0, len(time), chunk_rows)):
        chunk = {key: rows[start : start + chunk_rows] for key, rows in arrays.items()}
        np.savez(directory / f"20250101T00000{index}F0-id{index}-id{index + 1}-{len(chunk['reward'])}.npz", **chunk)


def write_video(*arguments, **settings):
    """Encode on a temporary thread, because as root SVT-AV1 permanently gives its caller real-time priority."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(_encode_video, *arguments, **settings).result()


def _encode_video(path, images, codec="libsvtav1", fps=FPS, options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, options=options or {"g": "4", "crf": "10"})
        for index, image in enumerate(images):
            if not index:
                stream.cctx.height, stream.cctx.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def make_table(episode, length, fps=FPS, images=False):
    columns = {
        "action": pa.array(make_actions(episode, length).tolist(), pa.list_(pa.float32(), 2)),
        "next.reward": np.arange(1, length + 1, dtype=np.float32),
        "timestamp": (np.arange(length) / fps).astype(np.float32),
        "frame_index": np.arange(length),
        "episode_index": np.full(length, episode),
    }
    if images:
        files = [io.BytesIO() for _ in range(length)]
        for file, frame in zip(files, make_frames(episode, length), strict=True):
            Image.fromarray(frame).save(file, "PNG")
        columns[TOP] = [{"bytes": file.getvalue(), "path": "frame.png"} for file in files]
    return pa.table(columns)


def write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_info(directory, version, episode_count, dtype="video", fps=FPS, **templates):
    features = {TOP: {"dtype": dtype}, "action": {"dtype": "float32"}, "next.reward": {"dtype": "float32"}}
    info = {"codebase_version": version, "fps": fps, "total_episodes": episode_count}
    info |= {"chunks_size": 2, "features": features}
    (directory / "meta").mkdir(parents=True, exist_ok=True)
    (directory / "meta/info.json").write_text(json.dumps(info | templates))


V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def write_lerobot_v2(directory, lengths, images=False):
    dtype, video_path = ("image", None) if images else ("video", V2_VIDEO)
    write_info(directory, "v2.1", len(lengths), dtype, data_path=V2_DATA, video_path=video_path)
    lines = [json.dumps({"episode_index": e, "tasks": ["a"], "length": length}) for e, length in enumerate(lengths)]
    (directory / "meta/episodes.jsonl").write_text("\n".join(lines) + "\n")
    for episode, length in enumerate(lengths):
        fields = {"episode_chunk": episode // 2, "episode_index": episode, "video_key": TOP}
        write_parquet(directory / V2_DATA.format(**fields), make_table(episode, length, images=images))
        if not images:
            write_video(directory / V2_VIDEO.format(**fields), make_frames(episode, length, (64, 64)))


V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def write_v3_tables(directory, lengths, video_files, fps=FPS):
    """Write the metadata and one data file for all rows. `video_files` gives each episode's video file index."""
    write_info(directory, "v3.0", len(lengths), fps=fps, data_path=V3_DATA, video_path=V3_VIDEO)
    rows = pa.concat_tables(make_table(episode, length, fps) for episode, length in enumerate(lengths))
    write_parquet(directory / V3_DATA.format(chunk_index=0, file_index=0), rows)
    entries = []
    for episode, (length, file) in enumerate(zip(lengths, video_files, strict=True)):
        start_frame = sum(n for n, f in zip(lengths[:episode], video_files, strict=False) if f == file)
        video = {
            "chunk_index": 0,
            "file_index": file,
            "from_timestamp": start_frame / fps,
            "to_timestamp": (start_frame + length) / fps,
        }
        entry = {"episode_index": episode, "length": length, "data/chunk_index": 0, "data/file_index": 0}
        entries.append(entry | {f"videos/{TOP}/{key}": value for key, value in video.items()})
    write_parquet(directory / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(entries))


def write_lerobot_v3(directory, lengths):
    files = [episode // 2 for episode in range(len(lengths))]
    write_v3_tables(directory, lengths, files)
    for file in set(files):
        images = np.concatenate([make_frames(e, n, (64, 64)) for e, n in enumerate(lengths) if files[e] == file])
        write_video(directory / V3_VIDEO.format(video_key=TOP, chunk_index=0, file_index=file), images)
