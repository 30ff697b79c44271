"""Lightning's contracts, under a stock Trainer. They also cover all of `engine/lightning_internals.py`."""

import csv
import sys
from datetime import timedelta

import lightning as L
import numpy as np
import pytest
import torch
import yaml
from helpers import (
    ROOT,
    assert_same_run,
    clone_state_dict,
    make_batch,
    make_module,
    mark_slow,
    read_checkpoint,
    read_episodes,
    read_scalar_curves,
    run_cli,
)
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lit_wm import AD3, SCMA, Dreamer, LitWMError, OfflineDataModule, OnlineDataModule, load_settings
from lit_wm.callbacks import Evaluation, Relabelling
from lit_wm.envs import EnvSpec
from lit_wm.modules import IAGSettings
from lit_wm.networks.latent import GaussianLatent
from lit_wm.networks.rssm import RSSM

TINY = ROOT / "tests" / "tiny.yaml"


def make_model_and_data(module_class=Dreamer, **data_settings):
    settings = load_settings(TINY, module=module_class)
    datamodule = OnlineDataModule(**settings["data"] | {"distractors": [], "seed": 0} | data_settings)
    torch.manual_seed(0)
    return module_class(datamodule.spec, **settings["model"]), datamodule


def make_stock_trainer(root_dir, *callbacks, every=200, **settings):
    defaults = {"max_epochs": -1, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return L.Trainer(default_root_dir=root_dir, callbacks=[Evaluation(every, 2), *callbacks], **defaults | settings)


def get_run_dir(trainer):
    return trainer.datamodule.state.directory


class PeakScoreDreamer(Dreamer):
    """Logs a score that peaks at the second validation, and halves its learning rates after each update."""

    def on_validation_epoch_end(self):
        self.log("score", -abs(self.trained_steps - 200.0))

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.log("update_count", float(self.global_step))

    def configure_optimizers(self):
        (optimizer,) = super().configure_optimizers()
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.5), "interval": "step"}]


def test_monitors_get_each_validation_once_and_loggers_use_simulator_steps(tmp_path):
    best = ModelCheckpoint(monitor="score", mode="max")
    callbacks = [EarlyStopping("score", mode="max", patience=2), best, LearningRateMonitor("step")]
    trainer = make_stock_trainer(tmp_path, *callbacks, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    model, data = make_model_and_data(PeakScoreDreamer, env_steps=5000, overlap=False)
    trainer.fit(model, data)
    curves = read_scalar_curves(get_run_dir(trainer))
    assert curves["score"] == [(100, -100), (200, 0), (400, -200), (600, -400)]
    assert [step for step, _ in curves["eval/return"]] == [100, 200, 400, 600]
    assert curves["update_count"][:4] == [(100, 1), (100, 2), (100, 3), (200, 4)]
    learning_rates = [rate for _, rate in curves["lr-Adam/model"]]
    assert learning_rates[:4] == pytest.approx([model.model_lr / 2**update for update in range(4)])
    with (get_run_dir(trainer) / "metrics.csv").open() as file:
        assert {int(row["step"]) for row in csv.DictReader(file)} == set(range(100, 700, 100))
    assert trainer.checkpoint_callback is best
    assert PeakScoreDreamer.load_from_checkpoint(best.best_model_path).trained_steps == 200
    assert yaml.safe_load((get_run_dir(trainer) / "hparams.yaml").read_text())["deter_size"] == 12


def test_validation_checkpoint_resumes_exactly_with_scheduler(tmp_path):
    uninterrupted, best = make_stock_trainer(tmp_path), ModelCheckpoint(monitor="score", mode="max")
    uninterrupted.fit(*make_model_and_data(PeakScoreDreamer, env_steps=400))
    (resumed := make_stock_trainer(tmp_path, best)).fit(*make_model_and_data(PeakScoreDreamer, env_steps=300))
    trainer = make_stock_trainer(tmp_path)
    trainer.fit(*make_model_and_data(PeakScoreDreamer, env_steps=400), ckpt_path=best.best_model_path)
    assert_same_run(get_run_dir(uninterrupted), get_run_dir(resumed))


def test_validate_and_test_return_scores_and_second_fit_resumes(tmp_path):
    model, data = make_model_and_data(env_steps=300)
    (trainer := make_stock_trainer(tmp_path, max_epochs=2)).fit(model, data)
    (validated,) = make_stock_trainer(tmp_path).validate(model, data, verbose=False)
    assert validated["eval/return"] == pytest.approx(read_scalar_curves(get_run_dir(trainer))["eval/return"][-1][1])
    assert "test/return" in trainer.test(model, data, verbose=False)[0]
    run_dir = get_run_dir(trainer)
    make_stock_trainer(tmp_path).fit(model, data, ckpt_path=run_dir / "checkpoints" / "last.ckpt")
    assert len(read_episodes(run_dir)) == 6 and read_checkpoint(run_dir)["trained_steps"] == 300
    with pytest.raises(LitWMError, match="holds a run"):
        make_stock_trainer(tmp_path).fit(*make_model_and_data(run_dir=run_dir))


def test_load_from_checkpoint_rebuilds_scma_on_ad3_without_run_directory(tmp_path):
    agent, data = make_model_and_data(AD3, env_steps=100)
    make_stock_trainer(tmp_path, Relabelling(200, 1, 4, 3)).fit(agent, data)
    scma = SCMA(agent, list(read_episodes(data.state.directory).values()), width=4, blocks=1, warm_start_updates=1)
    trainer = make_stock_trainer(tmp_path)
    trainer.fit(scma, make_model_and_data(distractors=["occlusion"], env_steps=100)[1])
    checkpoint_path = (get_run_dir(trainer) / "checkpoints" / "last.ckpt").rename(tmp_path / "moved.ckpt")
    loaded = SCMA.load_from_checkpoint(checkpoint_path)
    torch.testing.assert_close(clone_state_dict(loaded), clone_state_dict(scma), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in agent.task.parameters())
    with pytest.raises(LitWMError, match="holds SCMA, not Dreamer"):
        Dreamer.load_from_checkpoint(checkpoint_path)


def test_load_settings_applies_presets_to_recordings(finished_run):
    settings = load_settings("ad3_cheetah_as", "cpu", episodes=finished_run)
    data = OfflineDataModule(**settings["data"])
    assert (data.env_steps, data.spec.image_size) == (450_000, 32)
    assert AD3(data.spec, **settings["model"]).task.rssm.sizes == (32, 128)


class PlateauDreamer(Dreamer):
    def configure_optimizers(self):
        (optimizer,) = super().configure_optimizers()
        return [optimizer], [ReduceLROnPlateau(optimizer)]


@pytest.mark.parametrize(
    ("module_class", "callbacks", "settings", "message"),
    [
        (Dreamer, [], {"limit_train_batches": 1}, "limit_train_batches"),
        (Dreamer, [], {"check_val_every_n_epoch": 3}, "check_val_every_n_epoch"),
        (Dreamer, [], {"min_epochs": 3}, "min_epochs"),
        (Dreamer, [Relabelling()], {}, "Relabelling"),
        (Dreamer, [ModelCheckpoint(train_time_interval=timedelta(1))], {}, "train_time_interval"),
        (PlateauDreamer, [], {}, "ReduceLROnPlateau"),
    ],
)
def test_unsupported_trainer_features_raise_named_errors(tmp_path, module_class, callbacks, settings, message):
    with pytest.raises(LitWMError, match=message):
        make_stock_trainer(tmp_path, *callbacks, **settings).fit(*make_model_and_data(module_class))


TWO_RANK_SCRIPT = """
import sys, torch, test_lightning as t, lit_wm
model, data = t.make_model_and_data()
if sys.argv[1] == "stock":
    trainer = t.make_stock_trainer(".", devices=2)
else:
    trainer = lit_wm.make_trainer("run", devices=2, callbacks=[t.Evaluation(200, 2)])
trainer.fit(model, data)
torch.save(model.state_dict(), f"{trainer.global_rank}.pt")
"""


@pytest.mark.parametrize("trainer_type", ["stock", mark_slow("lit_wm")])
def test_two_ranks_from_script_have_equal_weights(tmp_path, trainer_type):
    (tmp_path / "script.py").write_text(TWO_RANK_SCRIPT)
    run_cli("script.py", trainer_type, launcher=[sys.executable], cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), rtol=0, atol=0)
    (last_checkpoint,) = tmp_path.rglob("last.ckpt")
    assert read_checkpoint(last_checkpoint.parents[1])["trained_steps"] == 300


def test_mismatched_loss_weights_and_ungrouped_parameters_raise():
    module = make_module("AD3")
    module.extra_terms = lambda posteriors, batch: {"unweighted": torch.ones(())}
    with pytest.raises(LitWMError, match="no weight for unweighted"):
        module.losses(make_batch())
    module.loss_weights |= {"unweighted": 1, "missing_term": 2}
    with pytest.raises(LitWMError, match="weight for missing_term, but no such term"):
        module.losses(make_batch())
    module.head = torch.nn.Linear(1, 1)
    with pytest.raises(LitWMError, match=r"No optimiser would train head\.weight"):
        module.configure_optimizers()


def test_disabled_heads_are_not_built_and_other_parameters_keep_optimizer_state():
    iag = IAGSettings(networks="residual", size=3, channels=8, projection_size=16, cycle_weight=0)
    full, reduced = make_module("AD3"), make_module("AD3", iag=iag, distractor_inverse_weight=0)
    assert reduced.iag.projection is None and reduced.distractor_inverse is None
    before, after = full.configure_optimizers(), reduced.configure_optimizers()
    full.update(make_batch()), full.iag.update(make_batch())
    reduced.load_state_dict(full.state_dict())
    for old, new in zip(before, after, strict=True):
        new.load_state_dict(old.state_dict())
        for name, parameter in reduced.named_parameters():
            assert repr(new.state.get(parameter)) == repr(old.state.get(full.get_parameter(name)))


def test_custom_networks_are_trained_and_shape_mismatch_raises():
    nn, networks = torch.nn, {"dynamics": RSSM(2, 8, 6, GaussianLatent(3))}
    networks["encoder"] = nn.Sequential(nn.Flatten(), nn.LazyLinear(8))
    networks["decoder"] = nn.Sequential(nn.LazyLinear(768), nn.Unflatten(1, (16, 16, 3)))
    module = make_module("Dreamer", **networks)
    module.configure_optimizers()
    before = {name: clone_state_dict(network) for name, network in networks.items()}
    module.update(make_batch())
    for name, network in networks.items():
        assert not any(torch.equal(before[name][key], value) for key, value in network.state_dict().items())
    with pytest.raises(LitWMError, match=r"decoder must turn \[N, 9\] into \[N, 16, 16, 6\], not \[N, 16, 16, 3\]"):
        make_module("AD3", **networks)


def test_inference_is_deterministic_and_uses_environment_units():
    module = Dreamer(EnvSpec(16, 2, action_range=[[10, 0], [20, 1]]), cnn_depth=4, deter_size=8, mlp_width=8)
    images, memory, actions = np.random.default_rng(0).integers(256, size=(4, 30, 40, 3), dtype=np.uint8), None, []
    for image in images:
        action, memory = module.act(image, memory)
        actions.append(action)
    assert all(10 <= first <= 20 and 0 <= second <= 1 for first, second in actions)
    np.testing.assert_allclose(module.encode(images, actions)[-1], memory[0][0], atol=1e-5)
    as_floats = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    np.testing.assert_equal(module.reconstruct(as_floats, actions), module.reconstruct(images, actions[:3]))
    np.testing.assert_equal(module.predict(images[:2], actions), prediction := module.predict(images[:2], actions))
    assert prediction["joint"].shape == (3, 16, 16, 3)
    assert (module.act(images, sample=True)[0] != module.act(images)[0]).any()
    with pytest.raises(LitWMError, match="4 images need the 3 actions between them, not 2"):
        module.encode(images, actions[:2])
    with pytest.raises(LitWMError, match=r"must lie in \[0, 1\]"):
        module.act(images[0].astype(float))


def test_init_from_logs_skipped_layers_and_is_not_repeated_on_resume(tiny_pretrained, tmp_path):
    flags = ["--module", "Dreamer", "--data.task", "gym:CartPole-v1", "--data.distractors", "[]"]
    flags += ["--data.action_repeat", 1, "--model.model_lr", 0, "--init_from", tiny_pretrained, "--run_dir", tmp_path]
    log = run_cli("fit", "--config", TINY, *flags, "--env_steps", 100).stderr
    old, new = read_checkpoint(tiny_pretrained)["state_dict"], read_checkpoint(tmp_path)["state_dict"]
    assert "tensors from" in log and "Layers not loaded: continuation" in log
    assert all(torch.equal(old[key], new[key]) for key in old if ".rssm." in key)
    assert "tensors from" not in run_cli("fit", "--run_dir", tmp_path, "--env_steps", 200).stderr
