"""Every path argument of every command, given an existing file, a directory, a `$NAME` and a non-ASCII name."""

import shutil
from pathlib import Path

import av
import dataset_writers
import numpy as np
import pytest
from helpers import TINY, read_scalar_curves, write_clip
from PIL import Image

FIT = [*TINY, "--module", "Dreamer", "--env_steps", 100, "--evaluation.episodes", 1]
SCMA = [*TINY, "--module", "SCMA", "--env_steps", 100, "--evaluation.episodes", 1]
ARGUMENTS = {  # The command, in which PATH is the argument under test; its suffix; and the input that it expects.
    "fit --run_dir": (["fit", *FIT, "--run_dir", "PATH"], "", None),
    "fit --config": (["fit", "--config", "PATH", "--env_steps", 100], ".yaml", "config"),
    "fit --init_from": (["fit", *FIT, "--init_from", "PATH"], "", "agent"),
    "fit --model.pretrained": (["fit", *SCMA, "--model.pretrained", "PATH"], "", "agent"),
    "fit --data.motion": (["fit", *FIT, "--data.motion", "PATH"], "", "agent"),
    "fit --data.episodes": (["fit", *FIT, "--data.episodes", "PATH"], "", "agent"),
    "fit --data.prefill_episodes": (["fit", *FIT, "--data.prefill_episodes", "PATH"], "", "agent"),
    "fit --data.videos": (["fit", *FIT, "--data.distractors", "video_easy", "--data.videos", "PATH"], "", "clips"),
    "test --run_dir": (["test", "--run_dir", "PATH"], "", "agent"),
    "test --denoiser": (["test", "--run_dir", "agent", "--data.episodes", "new", "--denoiser", "PATH"], "", "scma"),
    "sweep --out": (["sweep", "--configs", TINY[1], "--seeds", 1, "--env_steps", 100, "--out", "PATH"], "", None),
    "report paths": (["report", "PATH"], "", "agent"),
    "report --out": (["report", "agent", "--out", "PATH"], ".md", None),
    "report --save": (["report", "agent", "--save", "PATH"], "", None),
    "export --run_dir": (["export", "--run_dir", "PATH", "--out", "policy.pt2"], "", "agent"),
    "export --out": (["export", "--run_dir", "agent", "--out", "PATH"], ".pt2", None),
    "denoise --run_dir": (["denoise", "--run_dir", "PATH", "clips/0.mp4", "frames"], "", "scma"),
    "denoise IN": (["denoise", "--run_dir", "scma", "PATH", "frames"], ".mp4", "clips/0.mp4"),
    "denoise OUT video": (["denoise", "--run_dir", "scma", "clips/0.mp4", "PATH"], ".mp4", None),
    "denoise OUT frames": (["denoise", "--run_dir", "scma", "clips/0.mp4", "PATH"], "", None),
}
ACCEPT_A_DIRECTORY = {"fit --run_dir", "sweep --out", "report --save"}


@pytest.fixture
def run_with_path(run_main, tiny_pretrained, tiny_scma, tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "expanded")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("signal.signal", lambda *arguments: None)  # sweep would keep its handlers in this process.
    shutil.copytree(tiny_pretrained, "agent"), shutil.copytree(tiny_scma, "scma"), shutil.copy(TINY[1], "config")
    Path("clips").mkdir(), write_clip("clips/0.mp4", [10, 20, 30])
    dataset_writers.write_dreamer(tmp_path / "new", [9, 9])
    return lambda name, path, ok: run_main(*(path if a == "PATH" else a for a in ARGUMENTS[name][0]), ok=ok)


@pytest.mark.parametrize("is_directory", [False, True], ids=["file", "directory"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_path_argument_keeps_an_unrelated_file_and_names_it_in_any_error(run_with_path, name, is_directory):
    path = Path(f"thesis{ARGUMENTS[name][1]}")
    file = path / "notes.txt" if is_directory else path
    file.parent.mkdir(exist_ok=True)
    file.write_text("my work")
    is_accepted = is_directory and name in ACCEPT_A_DIRECTORY
    output = run_with_path(name, path, ok=is_accepted)
    assert file.read_text() == "my work" and "Traceback" not in output
    assert is_accepted or "thesis" in output.rpartition("error:")[2]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_path_argument_takes_dollar_and_non_ascii_names_literally(run_with_path, name):
    _, suffix, source = ARGUMENTS[name]
    path = Path(f"résultat 結果 $NAME{suffix}")
    if source:
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, path)
    run_with_path(name, path, ok=True)
    assert path.exists() and not list(Path().glob("*expanded*"))
    if name == "fit --run_dir":
        assert read_scalar_curves(path)["eval/return"]


def test_report_replaces_its_own_table_until_the_user_edits_it(run_main, finished_run):
    run_main("report", finished_run, "--out", "table.md"), run_main("report", finished_run, "--out", "table.md")
    Path("table.md").write_text(edited := Path("table.md").read_text() + "My conclusion.")
    assert "did not create" in run_main("report", finished_run, "--out", "table.md", ok=False)
    assert Path("table.md").read_text() == edited


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("b.mkv", "libx264"), ("c.webm", "libvpx")])
def test_denoise_takes_a_whole_video_and_refuses_half_of_it(run_main, tiny_scma, name, codec):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=10, width=32, height=32)
        images = np.random.default_rng(0).integers(256, size=(80, 32, 32, 3), dtype=np.uint8)
        for frame in [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in images), None]:
            container.mux(stream.encode(frame))
    run_main("denoise", "--run_dir", tiny_scma, name, "whole")
    assert len(list(Path("whole").iterdir())) == 80
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    assert "truncated" in run_main("denoise", "--run_dir", tiny_scma, name, "half", ok=False)
    assert not Path("half").exists()


def test_denoise_includes_tiff_frames(run_main, tiny_scma):
    Path("frames").mkdir()
    for name in ("0.png", "1.tif"):
        Image.new("RGB", (16, 16), "red").save(Path("frames", name))
    run_main("denoise", "--run_dir", tiny_scma, "frames", "denoised")
    assert sorted(path.name for path in Path("denoised").iterdir()) == ["0.png", "1.png"]
