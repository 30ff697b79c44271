"""A run belongs to one module: reused objects, interrupts and foreign checkpoints, through the Python API."""

import json
import sys
from contextlib import nullcontext

import lightning as L
import numpy as np
import pytest
import torch
from helpers import ROOT, clone_state_dict, read_checkpoint
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from lit_wm import SCMA, Dreamer, LitWMError, OnlineDataModule, load_settings, make_trainer
from lit_wm.callbacks import Checkpoints, Evaluation
from lit_wm.runs import load_module

TINY = ROOT / "tests" / "tiny.yaml"
SETTINGS = load_settings(TINY, module=Dreamer)
TRAINER_OPTIONS = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
    "precision": "32-true",
}
UPDATES_PER_CYCLE = 3


class InterruptAfter(L.Callback):
    def __init__(self, update_count):
        self.update_count = update_count

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.update_count:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def simulate_notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", json)


def make_data(**overrides):
    return OnlineDataModule(**SETTINGS["data"] | {"env_steps": 200, "seed": 0} | overrides)


def make_stock_trainer(directory, *callbacks):
    return L.Trainer(
        default_root_dir=directory, max_epochs=-1, callbacks=[Evaluation(200, 1), *callbacks], **TRAINER_OPTIONS
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_reused_datamodule_and_callback_give_each_module_a_complete_run(tmp_path):
    data, checkpoints, modules, run_dirs = make_data(), Checkpoints(), [], []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(Dreamer(data.spec, **SETTINGS["model"]))
        (trainer := make_stock_trainer(tmp_path, checkpoints)).fit(modules[-1], data)
        run_dirs.append(data.state.directory)
        assert trainer.global_step == 2 * UPDATES_PER_CYCLE and read_checkpoint(run_dirs[-1], "best")["trained_steps"]
    assert run_dirs[0] != run_dirs[1]
    torch.testing.assert_close(*map(clone_state_dict, modules), rtol=0, atol=0)
    trainer.test(modules[0], data, verbose=False)
    assert not list(tmp_path.rglob("test.json"))
    trainer.test(modules[1], data, verbose=False)
    assert list(tmp_path.rglob("test.json")) == [run_dirs[1] / "test.json"]
    with pytest.raises(LitWMError, match="needs a new Trainer"):
        trainer.fit(modules[0], make_data(run_dir=tmp_path / "third"))


def test_fit_repeats_interrupted_warm_start_in_full(tiny_pretrained, tmp_path):
    scma_settings = load_settings(TINY, module=SCMA, pretrained=tiny_pretrained)
    module, data = SCMA.from_run(tiny_pretrained, **scma_settings["model"] | {"warm_start_updates": 5}), make_data()
    update, calls = module.warm_start.update, []

    def update_or_interrupt(batch):
        calls.append(batch)
        if len(calls) == 3:
            raise KeyboardInterrupt
        update(batch)

    module.warm_start.update = update_or_interrupt
    with pytest.raises(SystemExit):
        make_trainer(tmp_path, callbacks=[Evaluation(200, 1)], **TRAINER_OPTIONS).fit(module, data)
    make_trainer(tmp_path, callbacks=[Evaluation(200, 1)], **TRAINER_OPTIONS).fit(module, data)
    assert len(calls) == 3 + 5 and read_checkpoint(tmp_path)["global_step"] == 2 * UPDATES_PER_CYCLE


def test_load_settings_inherits_sizes_from_pretrained_run(tiny_pretrained):
    loaded = load_settings("cpu", module=SCMA, pretrained=tiny_pretrained)
    assert (loaded["data"]["image_size"], loaded["data"]["task"]) == (16, "synthetic_reach")
    assert "pretrained" not in loaded["model"]


RUN_NAMES = st.sampled_from("ab")
FITS = st.tuples(
    RUN_NAMES, st.sampled_from(["make_trainer", "stock", "a", "b"]), st.booleans(), st.sampled_from([None, 1, 4])
)
REJECTED_THEN_RESUMED = [("a", "stock", True, 4), ("b", "make_trainer", False, 1), ("b", "stock", False, 4)]
REJECTED_THEN_RESUMED += [("a", "b", True, None), ("a", "stock", False, None), ("a", "a", False, None)]


@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(FITS, min_size=4, max_size=6))
@example(REJECTED_THEN_RESUMED)
def test_any_sequence_of_fits_trains_in_full_or_is_rejected(tmp_path_factory, fits):
    """Each of `fits` is (run name, trainer type or run name of ckpt_path, is_new_module, global_step to interrupt)."""
    root, data = tmp_path_factory.mktemp("runs"), make_data()
    module, saved_cycles = Dreamer(data.spec, **SETTINGS["model"]), {"a": 0, "b": 0}
    for name, launch, is_new_module, interrupt_at in fits:
        if saved_cycles.get(launch) == 0:
            continue
        module = Dreamer(data.spec, **SETTINGS["model"]) if is_new_module else module
        before, other_run = read_files(root), root / "ab".replace(name, "")
        is_rejected = launch == other_run.name or (launch == "stock" and saved_cycles[name] > 0)
        is_interrupted = not is_rejected and UPDATES_PER_CYCLE * saved_cycles[name] <= (interrupt_at or -1)
        data.run_dir, interrupt = root / name, InterruptAfter(interrupt_at)
        expected_error = LitWMError if is_rejected else SystemExit
        with pytest.raises(expected_error) if is_rejected or is_interrupted else nullcontext():
            if launch == "make_trainer":
                make_trainer(root / name, callbacks=[Evaluation(200, 1), interrupt], **TRAINER_OPTIONS).fit(
                    module, data
                )
            else:
                path = None if launch == "stock" else root / launch / "checkpoints" / "last.ckpt"
                make_stock_trainer(tmp_path_factory.mktemp("logs"), interrupt).fit(module, data, ckpt_path=path)
        if is_rejected:
            assert read_files(root) == before
            continue
        assert read_files(other_run) == {path: before[path] for path in before if path.is_relative_to(other_run)}
        saved_cycles[name] = interrupt_at // UPDATES_PER_CYCLE if is_interrupted else 2
        if cycles := saved_cycles[name]:
            saved = read_checkpoint(root / name)
            assert (saved["trained_steps"], saved["global_step"]) == (100 * cycles, UPDATES_PER_CYCLE * cycles)
        if not is_interrupted:
            torch.testing.assert_close(saved["state_dict"], clone_state_dict(module), rtol=0, atol=0)


def test_repeated_fit_replaces_the_agent_that_an_interrupted_attempt_copied(tmp_path):
    data = make_data(env_steps=100)
    for interrupt_at in (0, None):
        agent = Dreamer(data.spec, **SETTINGS["model"])
        episode = {"image": np.zeros((8, 16, 16, 3), np.uint8), "action": np.zeros((8, 2), np.float32)}
        trainer = make_trainer(
            tmp_path, callbacks=[Evaluation(200, 1), InterruptAfter(interrupt_at)], **TRAINER_OPTIONS
        )
        with nullcontext() if interrupt_at is None else pytest.raises(SystemExit):
            trainer.fit(SCMA(agent, [episode], width=4, warm_start_updates=1), data)
    torch.testing.assert_close(load_module(tmp_path / "pretrained").state_dict(), agent.state_dict(), rtol=0, atol=0)
    assert trainer.default_root_dir == str(tmp_path)
