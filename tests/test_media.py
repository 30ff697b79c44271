"""The logged images and videos: their labels, and their delivery to TensorBoard, W&B and MLflow."""

import io
import json

import numpy as np
import pytest
import torch
from helpers import make_batch, make_module, read_events, run_fit
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from test_lightning import get_run_dir, make_model_and_data, make_stock_trainer

from lit_wm.evaluation.image_descriptions import PREDICTION_STARTS, ROW_DESCRIPTIONS, describe_grid
from lit_wm.evaluation.image_grids import draw_image_rows, make_filmstrip, make_video_frames
from lit_wm.evaluation.media import log_image_grids
from lit_wm.evaluation.video import compose_video_frames

MAGENTA, GREY = (255, 80, 255), (7, 7, 7)
CLEAN_DESCRIPTION = "- clean: the frame without distractors"


@pytest.fixture
def offline_environment(tmp_path, monkeypatch):
    """Environment variables that keep W&B and MLflow inside `tmp_path`, without telemetry or error reports."""
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / name.lower()) for name in ("CACHE", "CONFIG", "DATA")}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return variables


def make_rows(*names, length=50, episode_count=2):
    return {name: np.full((length, episode_count, 64, 64, 3), GREY, np.uint8) for name in names}


def make_episode(length=60):
    """Return an episode whose frame t has the grey level t, and whose clean frame has the level 100 + t."""
    episode = {key: rows[:, 0].numpy() for key, rows in make_batch(length, 1).items()}
    image = np.arange(length, dtype=np.uint8)[:, None, None, None] + np.zeros((16, 16, 3), np.uint8)
    return episode | {"image": image, "clean": image + 100}


def find_bordered_cells(image, row_count, column_count):
    """Return whether each 64-pixel cell of `image` has a border. The first cell must be GREY, without one."""
    pixels = np.asarray(image)
    is_grey = (pixels == GREY).all(-1)
    top, left = (np.flatnonzero(is_grey.sum(axis) >= 58)[0] for axis in (1, 0))
    return (pixels[top::64, left::64][:row_count, :column_count] == MAGENTA).all(-1).tolist()


def test_borders_mark_exactly_the_predicted_frames():
    rows = make_rows("truth", "open loop", length=8)
    assert find_bordered_cells(make_filmstrip(rows), 2, 8) == [[False] * 8, [False] * 5 + [True] * 3]
    borders = [find_bordered_cells(frame, 2, 2) for frame in make_video_frames(rows)]
    assert borders == [[[False, False], [index >= 5] * 2] for index in range(8)]
    assert (rows["open loop"] == GREY).all()


def test_marked_prediction_start_is_the_first_frame_that_the_model_does_not_observe():
    module, start = make_module("Dreamer"), PREDICTION_STARTS["open loop"]

    def draw_open_loop(first_black_index):
        batch = make_batch(8)
        batch["image"][first_black_index:] = 0
        torch.manual_seed(0)
        return module.draw(batch)["open loop"]

    assert torch.equal(draw_open_loop(start), draw_open_loop(8))
    assert not torch.equal(draw_open_loop(start - 1), draw_open_loop(8))


@pytest.mark.parametrize("row_count", [1, 3, 7])
def test_labels_are_legible_in_a_default_tensorboard_card(row_count):
    rows = make_rows(*["distractor", "open loop", "clean", "truth", "joint", "task", "mask"][:row_count])
    for image in (make_filmstrip(rows), next(make_video_frames(rows))):
        pixels = np.asarray(image.convert("L"))
        header = pixels[: np.flatnonzero((pixels == GREY[0]).sum(1) >= 58)[0]]
        text_height = (header > 128).any(1).sum()
        assert text_height * min(303 / image.width, 215 / image.height) >= 7.5  # The smallest card is 303 x 215.


@pytest.mark.parametrize("name", ["Dreamer", "AD3", "IAG"])
def test_clean_row_is_aligned_and_each_row_has_a_description(name):
    module, episode = make_module(name), make_episode()
    rows = draw_image_rows(module, [episode])
    assert list(rows)[:2] == ["clean", "truth"] and set(rows) <= set(ROW_DESCRIPTIONS)
    assert rows["truth"][:, 0, 0, 0, 0].tolist() == list(range(5, 55))
    assert rows["clean"][:, 0, 0, 0, 0].tolist() == list(range(105, 155))
    del episode["clean"]
    assert list(draw_image_rows(module, [episode])) == list(rows)[1:]


def test_episode_video_shows_the_clean_frame_below_the_camera():
    episode = make_episode(8)
    frame = list(compose_video_frames(make_module("Dreamer"), episode, episode["image"]))[3]
    assert frame.shape == (256, 512, 3) and (frame[10, 300, 0], frame[138, 300, 0]) == (3, 103)


def test_description_lists_only_the_given_rows():
    expected = "A clip. The rows are:\n\n- truth: the frame that the model receives.\n- depth"
    assert describe_grid("A clip.", ["truth", "depth"]) == expected


def test_module_without_images_logs_nothing(tmp_path):
    module, logger = make_module("Dreamer"), TensorBoardLogger(tmp_path)
    module.draw = lambda batch: {}
    log_image_grids([logger], draw_image_rows(module, [make_episode()]), 0)
    assert not list(tmp_path.iterdir())


def read_tensorboard_media(run_dir):
    """Return the last encoded still and video of `run_dir`, after checking their steps and descriptions."""
    events, encoded = read_events(run_dir), []
    for tag in ("reconstruction/still", "reconstruction/video"):
        assert [image.step for image in events.Images(tag)] == [100, 200]
        assert CLEAN_DESCRIPTION in events.SummaryMetadata(tag).summary_description
        encoded.append(events.Images(tag)[-1].encoded_image_string)
    assert Image.open(io.BytesIO(encoded[1])).n_frames > 5
    return encoded


def assert_wandb_has_media(save_dir, still, video):
    (wandb_dir,) = save_dir.glob("wandb/offline-run-*")
    stills = [Image.open(path).tobytes() for path in wandb_dir.glob("files/media/images/reconstruction/still_*.png")]
    videos = [path.read_bytes() for path in wandb_dir.glob("files/media/videos/reconstruction/video_*.gif")]
    assert len(stills) == len(videos) == 2 and Image.open(io.BytesIO(still)).tobytes() in stills and video in videos
    assert CLEAN_DESCRIPTION.encode() in next(wandb_dir.glob("*.wandb")).read_bytes()


def assert_mlflow_has_media(artifact_dir, still, video):
    (artifacts,) = artifact_dir.glob("*/artifacts")
    assert (artifacts / "reconstruction/still/step_000000200.png").read_bytes() == still
    assert (artifacts / "reconstruction/video/step_000000200.gif").read_bytes() == video
    assert CLEAN_DESCRIPTION in (artifacts / "reconstruction/video/description.txt").read_text()
    assert len(list(artifacts.glob("images/reconstruction*still*step*.png"))) == 2


def test_stock_trainer_sends_media_to_wandb_and_mlflow(offline_environment, tmp_path):
    import wandb

    tracking_uri, artifact_dir = offline_environment["MLFLOW_TRACKING_URI"], tmp_path / "artifacts"
    loggers = [
        WandbLogger(save_dir=tmp_path, offline=True),
        MLFlowLogger(tracking_uri=tracking_uri, artifact_location=str(artifact_dir)),
    ]
    trainer = make_stock_trainer(tmp_path, logger=loggers)
    try:
        trainer.fit(*make_model_and_data(env_steps=200, distractors=["shifted_agent"]))
    finally:
        wandb.teardown()
    media = read_tensorboard_media(get_run_dir(trainer))
    assert_wandb_has_media(tmp_path, *media)
    assert_mlflow_has_media(artifact_dir, *media)


def test_command_line_sends_media_to_wandb_and_mlflow(offline_environment, tmp_path):
    tracking_uri, artifact_dir = offline_environment["MLFLOW_TRACKING_URI"], tmp_path / "artifacts"
    arguments = {
        "WandbLogger": {"save_dir": str(tmp_path), "offline": True},
        "MLFlowLogger": {"tracking_uri": tracking_uri, "artifact_location": str(artifact_dir)},
    }
    loggers = [{"class_path": f"lightning.pytorch.loggers.{name}", "init_args": v} for name, v in arguments.items()]
    flags = ["--env_steps", 200, "--trainer.logger", json.dumps(loggers)]
    run_fit(tmp_path / "run", *flags, env=offline_environment, cwd=tmp_path)
    media = read_tensorboard_media(tmp_path / "run")
    assert_wandb_has_media(tmp_path, *media)
    assert_mlflow_has_media(artifact_dir, *media)


def test_unwritable_mlflow_artifact_store_is_a_warning(offline_environment, tmp_path, caplog):
    (tmp_path / "file").touch()
    tracking_uri = offline_environment["MLFLOW_TRACKING_URI"]
    logger = MLFlowLogger(tracking_uri=tracking_uri, artifact_location=str(tmp_path / "file"))
    log_image_grids([logger], make_rows("truth", length=2), 7)
    assert "did not accept reconstruction/video at step 7" in caplog.text
