"""A clip's fingerprint matches copies of its footage, and no other clip."""

import shutil

import av
import numpy as np
import pytest
from PIL import Image

from lit_wm.common.errors import LitWMError
from lit_wm.envs.distractors import fingerprints
from lit_wm.envs.distractors.clips import compute_clip_id
from lit_wm.envs.distractors.fingerprints import compute_clip_fingerprint, find_same_footage


@pytest.fixture(autouse=True)
def empty_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def make_footage(seed, frame_count=70):
    """Return 64x64 frames that pan across a smooth random image, by one pixel a frame."""
    colours = np.random.default_rng(seed).integers(256, size=(6, 24, 3), dtype=np.uint8)
    image = np.asarray(Image.fromarray(colours).resize((256, 64), Image.Resampling.BICUBIC))
    return np.stack([image[:, index : index + 64] for index in range(frame_count)])


def write_frames(path, frames, codec="libx264", size=None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options)
        stream.cctx.height, stream.cctx.width = size or frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return (path,)


def export_frames(directory, frames):
    paths = tuple(directory / f"{index}.jpg" for index in range(len(frames)))
    for path, frame in zip(paths, frames, strict=True):
        Image.fromarray(frame).save(path, quality=30)
    return paths


def to_grey(frames):
    return (frames @ [0.299, 0.587, 0.114]).astype(np.uint8)[..., None].repeat(3, -1)


def is_same_footage(first_clip, second_clip):
    return find_same_footage(compute_clip_fingerprint(first_clip), [compute_clip_fingerprint(second_clip)]) is not None


COPY_WRITERS = {
    "low quality": lambda directory, frames: write_frames(directory / "copy.mp4", frames, crf="35"),
    "other codec": lambda directory, frames: write_frames(directory / "copy.avi", frames, "mpeg4", qmin="15"),
    "other aspect": lambda directory, frames: write_frames(directory / "copy.mp4", frames, size=(36, 100)),
    "grey": lambda directory, frames: write_frames(directory / "copy.mp4", to_grey(frames)),
    "JPEG frames": export_frames,
    "shorter": lambda directory, frames: write_frames(directory / "copy.mp4", frames[:30]),
}


@pytest.mark.parametrize("name", COPY_WRITERS)
def test_copy_matches_only_its_original(tmp_path, name):
    ids = [compute_clip_fingerprint(write_frames(tmp_path / f"{seed}.mp4", make_footage(seed))) for seed in range(3)]
    fingerprint = compute_clip_fingerprint(COPY_WRITERS[name](tmp_path, make_footage(1)))
    assert [find_same_footage(fingerprint, [other]) for other in ids] == [None, ids[1], None]
    assert find_same_footage(fingerprint, iter([*ids, fingerprint])) == ids[1]


@pytest.mark.parametrize("opening", ["black", "title"])
def test_clips_with_same_opening_match_only_their_copies(tmp_path, opening):
    opening_frames = make_footage(9, 1).repeat(100, 0) * (opening == "title")
    first_frames, second_frames = (np.concatenate([opening_frames, make_footage(seed)]) for seed in range(2))
    clip = write_frames(tmp_path / "first.mp4", first_frames)
    assert not is_same_footage(clip, write_frames(tmp_path / "second.mp4", second_frames))
    assert is_same_footage(clip, export_frames(tmp_path, first_frames))


def test_clips_with_same_black_borders_do_not_match(tmp_path):
    bordered = (np.pad(make_footage(seed), [(0, 0), (0, 0), (64, 64), (0, 0)]) for seed in range(2))
    assert not is_same_footage(*(write_frames(tmp_path / f"{i}.mp4", frames) for i, frames in enumerate(bordered)))


def test_clip_without_texture_matches_only_identical_file(tmp_path):
    clips = [write_frames(tmp_path / f"{grey}.mp4", np.full((9, 32, 32, 3), grey, np.uint8)) for grey in (0, 50, 52)]
    clips.append(write_frames(tmp_path / "textured.mp4", make_footage(0)))
    copy = (shutil.copy(clips[1][0], tmp_path / "copy.mp4"),)
    assert [is_same_footage(copy, clip) for clip in clips] == [False, True, False, False]


def test_format_is_stable_and_other_ids_are_ignored(tmp_path):
    image = np.zeros((64, 64), np.uint8)
    image[:8, :24] = 255  # The first three bytes of the thumbnail, which are //// in Base64.
    for path in (clip := (tmp_path / "0.bmp", tmp_path / "1.bmp")):
        Image.fromarray(image).save(path)
    fingerprint = compute_clip_fingerprint(clip)
    assert fingerprint == "footage1:////" + "A" * 82 + "=="
    assert find_same_footage(fingerprint, [compute_clip_id(clip), "", fingerprint[9:], fingerprint[:-5]]) is None


def test_cache_is_keyed_by_content(tmp_path, monkeypatch):
    fingerprint = compute_clip_fingerprint(clip := write_frames(tmp_path / "clip.mp4", make_footage(0)))
    copy = (shutil.copy(clip[0], tmp_path / "copy.mp4"),)
    assert compute_clip_fingerprint(write_frames(clip[0], make_footage(1))) != fingerprint
    monkeypatch.delattr(fingerprints, "iterate_grey_samples")
    assert compute_clip_fingerprint(copy) == fingerprint


def test_corrupt_or_unwritable_cache_is_ignored(tmp_path, monkeypatch):
    fingerprint = compute_clip_fingerprint(clip := write_frames(tmp_path / "clip.mp4", make_footage(0)))
    (entry,) = (tmp_path / "cache").glob("lit_wm/*/*")
    entry.write_text(fingerprint[:50])
    assert compute_clip_fingerprint((shutil.copy(clip[0], tmp_path / "first.mp4"),)) == fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", str(clip[0]))
    assert compute_clip_fingerprint((shutil.copy(clip[0], tmp_path / "second.mp4"),)) == fingerprint


def test_unreadable_clip_is_named_in_error(tmp_path):
    (path := tmp_path / "corrupt.mp4").write_bytes(b"not a video")
    with pytest.raises(LitWMError, match=r"cannot read .*corrupt\.mp4"):
        compute_clip_fingerprint((path,))
