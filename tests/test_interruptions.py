"""Hung simulators, signals under a stock Trainer, SLURM's requeue, loggers, and train and eval modes."""

import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from helpers import ENVIRONMENT, LIT_WM, TINY, assert_same_run, clone_state_dict, read_checkpoint, wait_until
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints

from lit_wm import Dreamer, LitWMError, OnlineDataModule, load_settings
from lit_wm.callbacks import Evaluation

SETTINGS = load_settings(TINY[1], module=Dreamer)
HANGING = [*TINY, "--module", "Dreamer", "--data.task", "fake_envs.HangingEnv", "--data.distractors", "[]"]
HANGING += ["--data.time_limit", "50", "--trainer.callbacks+=spy_callbacks.HangInThirdCycle", "--run_dir", "run"]
STOCK_SCRIPT = """
import spy_callbacks, test_interruptions as t
data = {"task": "fake_envs.HangingEnv", "distractors": [], "time_limit": 50, "run_dir": "run"}
t.fit_stock(spy_callbacks.HangInThirdCycle(), data=data)
"""


def fit_stock(*callbacks, model=None, data=None, **settings):
    datamodule = OnlineDataModule(**SETTINGS["data"] | {"seed": 0} | (data or {}))
    torch.manual_seed(0)
    quiet = {"max_epochs": -1, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = L.Trainer(callbacks=[Evaluation(200, 1), *callbacks], **quiet | settings)
    trainer.fit(model or Dreamer(datamodule.spec, **SETTINGS["model"]), datamodule)
    return datamodule.state.directory


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("command", "signal_number", "status", "message"),
    [
        ([*LIT_WM, "fit", *HANGING, "--data.simulator_timeout", "15"], None, 1, "did not finish step within"),
        ([*LIT_WM, "fit", *HANGING], signal.SIGINT, 130, "Stopped by SIGINT"),
        ([sys.executable, "-c", STOCK_SCRIPT], signal.SIGINT, 1, "Stopped by SIGINT"),
        ([sys.executable, "-c", STOCK_SCRIPT], signal.SIGTERM, 143, "Stopped by SIGTERM"),
    ],
    ids=["timeout", "interrupt", "stock interrupt", "stock terminate"],
)
def test_hung_simulator_ends_with_a_checkpoint_and_no_process_left(tmp_path, command, signal_number, status, message):
    marker, log = tmp_path / "hang", tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=ENVIRONMENT, cwd=tmp_path, stderr=file, preexec_fn=restore_sigint)
    try:
        wait_until(lambda: process.poll() is not None or (marker.exists() and marker.read_text()))
        if signal_number:
            process.send_signal(signal_number)
        assert process.wait(60) == status, log.read_text()
    finally:
        process.kill()
    assert message in log.read_text() and "200 of 300 steps are saved" in log.read_text().splitlines()[-1]
    assert signal_number or f"process {marker.read_text()}" in log.read_text()
    assert read_checkpoint(tmp_path / "run")["trained_steps"] == 200
    wait_until(lambda: has_ended(int(marker.read_text())))


def restore_sigint():
    """A test runner that was started in the background ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_requeued_slurm_job_resumes_exactly_and_leaves_its_directory_usable(tmp_path, monkeypatch):
    class Requeue(L.Callback):
        def on_train_batch_end(self, trainer, *arguments):
            if trainer.current_epoch == 1:
                trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
                raise InterruptedError

    monkeypatch.chdir(tmp_path)
    for name, value in {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(InterruptedError):
        fit_stock(Requeue(), data={"run_dir": "requeued"})
    assert_same_run(fit_stock(data={"run_dir": "requeued"}), fit_stock(data={"run_dir": "next job"}))


def test_logger_is_told_of_each_checkpoint_and_can_find_its_files(tmp_path):
    uploads = set()

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, callback):
            uploads.update(Path(path).name for _, path, *_ in _scan_checkpoints(callback, {}))

    fit_stock(logger=Uploader(tmp_path))
    assert uploads == {"last.ckpt", "best.ckpt"}


def test_remote_log_directory_is_refused_unless_run_dir_is_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LitWMError, match="log_dir is the URL memory://"):
        fit_stock(logger=CSVLogger("memory://bucket"))
    assert not list(tmp_path.iterdir())
    assert read_checkpoint(fit_stock(logger=CSVLogger("memory://bucket"), data={"run_dir": "run"}))["epoch"] == 2


def test_resumed_run_keeps_its_logger(run_main):
    logger = ["--trainer.logger", "lightning.pytorch.loggers.CSVLogger", "--trainer.logger.save_dir", "csv"]
    run_main("fit", *TINY, *logger, "--module", "Dreamer", "--env_steps", 100, "--run_dir", "run")
    run_main("fit", "--run_dir", "run", "--env_steps", 200)
    assert len(list(Path("csv").rglob("metrics.csv"))) == 2


@pytest.mark.parametrize("is_whole_model_in_eval", [False, True])
def test_fit_keeps_a_frozen_encoder_in_eval_mode_and_trains_all_running_state(tmp_path, is_whole_model_in_eval):
    encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 8), torch.nn.BatchNorm1d(8))
    spec = OnlineDataModule(**SETTINGS["data"]).spec
    model = Dreamer(spec, encoder=encoder.requires_grad_(False).eval(), **SETTINGS["model"])
    frozen, scale = clone_state_dict(encoder), clone_state_dict(model.behaviour.return_scale)
    fit_stock(model=model.eval() if is_whole_model_in_eval else model, default_root_dir=tmp_path)
    torch.testing.assert_close(clone_state_dict(encoder), frozen, rtol=0, atol=0)
    assert not encoder.training and repr(clone_state_dict(model.behaviour.return_scale)) != repr(scale)
