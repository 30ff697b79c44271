"""Parsing and validation of settings. These tests do not train, so they run in the pytest process."""

import re

import pytest
from helpers import ROOT, TINY, run_cli, write_clip

from lit_wm.cli.app import App
from lit_wm.cli.main import main
from lit_wm.settings.files import CONFIG_DIRECTORY, flatten_settings
from lit_wm.trainer.config import load_settings

EXPERIMENTS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))


def parse_settings(*arguments):
    return flatten_settings(App("fit", list(map(str, arguments))).get_settings())


@pytest.mark.parametrize("preset", ["smoke", "cpu", "large", "paper", "v3"])
@pytest.mark.parametrize("module", ["AD3", "Dreamer", "IAG", "TIA", "InverseDynamics"])
def test_each_preset_builds_each_module(preset, module):
    app = App("fit", [*TINY, "--config", preset, "--module", module, "--data.time_limit", "200"])
    model = app.build_module()
    app.datamodule.check_settings()
    app.datamodule.teardown("fit")
    assert type(model).__name__ == module


def test_paper_preset_reproduces_settings_of_eight_ad3_experiments():
    iag_sizes = {}
    for name in [name for name in EXPERIMENTS if re.fullmatch("ad3_(cheetah|walker|finger|hopper)_(as|nbv)", name)]:
        settings = parse_settings("--config", name, "--config", "paper")
        additions = ["inverse_dynamics_weight", "distractor_inverse_weight", "image_warm_up", "iag.independence_weight"]
        assert not any(settings[f"model.{key}"] for key in [*additions, "range_weight", "iag.antisymmetric"])
        assert (settings["model.mask_from"], settings["model.stoch_size"]) == ("both", 30)
        iag_sizes[settings["data.task"], *settings["data.distractors"]] = settings["model.iag.size"] or 4
    sizes = {"cheetah_run": 12, "walker_run": 8, "finger_spin": 10, "hopper_hop": 10}
    expected = {(task, "procedural_clutter"): size for task, size in sizes.items()}
    assert iag_sizes == {(task, "shifted_agent"): 4 for task in sizes} | expected
    assert parse_settings("--config", "ad3_cheetah_as")["model.inverse_dynamics_weight"] == 3


@pytest.mark.parametrize("module", ["AD3", "Dreamer", "IAG", "TIA", "InverseDynamics", "SCMA"])
def test_cpu_preset_changes_only_frame_size_and_budget(module):
    default, cpu = (parse_settings("--module", module, *flags) for flags in ([], ["--config", "cpu"]))
    assert {key for key in default if default[key] != cpu[key]} - {"env_steps"} == {"data.image_size"}


@pytest.mark.parametrize(
    ("flags", "expected_repeat"),
    [
        ("--config ad3_cheetah_as", 4),
        ("--config dreamer_finger_spin --config cpu", 2),
        ("--config dreamer_cartpole_swingup --config cpu", 8),
        ("--config ad3_cheetah_as --config paper", 2),
        ("--data.task gym:Pendulum-v1 --config cpu", 2),
    ],
)
def test_action_repeat_comes_from_the_tasks_config(flags, expected_repeat):
    assert parse_settings(*flags.split())["data.action_repeat"] == expected_repeat


def test_including_file_overrides_preset_in_cli_and_load_settings(tmp_path):
    (path := tmp_path / "a.yaml").write_text("include: large\nmodel: {cnn_depth: 5}")
    settings, loaded = parse_settings("--config", path), flatten_settings(load_settings(path))
    for values in (settings, loaded):
        assert (values["model.cnn_depth"], values["model.vision"], values["data.batch_size"]) == (5, "conv", 64)


@pytest.mark.parametrize(
    ("flags", "expected_millions"), [("--config enlarged", 10.0), ("--module TIA --config paper", 9.6)]
)
def test_baseline_parameter_counts_match_tia_paper(flags, expected_millions):
    app = App("fit", ["--config", "ad3_cheetah_nbv", *flags.split(), "--data.task", "synthetic_reach"])
    model = app.build_module()
    app.datamodule.teardown("fit")
    prefixes = ("task", "distractor", "solo")
    parameter_count = sum(p.numel() for name, p in model.named_parameters() if name.startswith(prefixes))
    assert parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.1)


def test_later_settings_override_by_key_and_subclass_section_overrides_base(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "only_for: {AD3: {model: {horizon: 7}}, Dreamer: {model: {horizon: 6, mlp_width: 6}}}\n"
        "model: {horizon: 5, mlp_width: 5, cnn_depth: 5, iag: {channels: 5}}"
    )
    settings = parse_settings(
        "--model.cnn_depth=4", "--config", "ad3_walker_nbv", "-c", tmp_path / "a.yaml", "--model.iag.lr", "1e-2"
    )
    keys = ["horizon", "mlp_width", "cnn_depth", "iag.channels", "iag.size", "iag.lr"]
    assert [settings[f"model.{key}"] for key in keys] == [7, 6, 5, 5, 8, 0.01]


@pytest.mark.parametrize("text", ["model:\n  # horizon: 3\ndata:\n", "model:\n  iag:\n", "model: {}"])
def test_empty_section_changes_no_setting(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    assert parse_settings(*TINY, "--config", tmp_path / "a.yaml") == parse_settings(*TINY)


@pytest.mark.parametrize("number", ["1e6", "1_000_000", "1.0E+6", "1000000"])
def test_numbers_parse_in_scientific_and_underscore_notation(tmp_path, number):
    (tmp_path / "a.yaml").write_text(f"data:\n  replay_capacity: {number}\nmodel:\n  grad_clip: {number}\n")
    settings = parse_settings("--config", tmp_path / "a.yaml", "--env_steps", number)
    assert settings["env_steps"] == settings["data.replay_capacity"] == settings["model.grad_clip"] == 1_000_000


@pytest.mark.parametrize("name", ["1e6", "2027_01", "007", "no", "a: b", "é #1"])
def test_run_dir_is_parsed_as_literal_string(name):
    assert str(App("fit", ["--run_dir", name]).run_dir) == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_reads_with_windows_encodings_and_line_endings(tmp_path, encoding):
    text = f"# réglages\r\ndata:\r\n  distractors: natural_video\r\n  videos: {tmp_path}/mes vidéos\r\n"
    (tmp_path / "mes réglages.yaml").write_bytes(text.encode(encoding))
    assert parse_settings("--config", tmp_path / "mes réglages.yaml")["data.videos"] == f"{tmp_path}/mes vidéos"


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("empty", "corrupt", "foreign/checkpoints"):
        (tmp_path / directory).mkdir(parents=True)
    write_clip(tmp_path / "corrupt" / "valid.mp4", [0] * 1200, size=16)
    (tmp_path / "corrupt" / "truncated.mp4").write_bytes((tmp_path / "corrupt" / "valid.mp4").read_bytes()[:500])
    (tmp_path / "typo.yaml").write_text("model:\n  iag:\n    temprature: 1\n")
    (tmp_path / "twice.yaml").write_text("data:\n  task: a\ndata:\n  num_envs: 2\n")
    (tmp_path / "tabs.yaml").write_text("data:\n\ttask: a\n")
    (tmp_path / "code.yaml").write_text("env_steps: !!python/object/apply:os.getpid []")
    (tmp_path / "blank.yaml").write_text("data:\n  batch_size:\n")
    (tmp_path / "include.yaml").write_text("include: [large]")
    (tmp_path / "list.yaml").write_text("only_for: [AD3]")


VIDEO = "--data.distractors natural_video --data.videos"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.horizn 3", "Did you mean 'model.horizon'"),
        ("--data.batch 3", "Did you mean 'data.batch_size'"),
        ("--config typo.yaml", "Did you mean 'model.iag.temperature'"),
        ("--config ad3_cheeta_as", "Did you mean 'ad3_cheetah_as'"),
        ("--config twice.yaml", "'data' is given twice"),
        ("--config tabs.yaml", "line 2"),
        ("--config code.yaml", "Cannot read code.yaml"),
        ("--config blank.yaml", "data.batch_size"),
        ("--config list.yaml", "only_for"),
        ("--config include.yaml", "include must name one preset"),
        ("--data.env_version 3", "env_version must be from 1 to 2"),
        ("--module Dreemer", "Did you mean 'Dreamer'"),
        ("--data.task walker_rn", "Did you mean 'walker_run'"),
        ("--data.distractors shifted", "Did you mean 'shifted_agent'"),
        (f"{VIDEO} absent", "absent does not exist"),
        (f"{VIDEO} empty", "contains no clips"),
        (f"{VIDEO} corrupt", "truncated.mp4"),
        ("--data.videos empty", "does not include natural_video"),
        ("--data.motion empty", "contains no episodes"),
        ("--data.sequence_length 27", "an episode has 26 frames"),
        ("--relabelling.sequence_length 27", "relabelling.sequence_length is 27"),
        ("--trainer.devices 2 --data.batch_size 1", "each of the 2 ranks"),
        ("--trainer.precision 16-mixed", "32-true or bf16-mixed"),
        ("--trainer.gradient_clip_val 1", "use model.grad_clip"),
        ("--trainer.strategy fsdp", "auto or ddp"),
        ("--trainer.accelerator tpu", "accelerator"),
        ("--env_steps 2.5", "env_steps"),
        ("--env_steps 0", "env_steps must be at least 1"),
        ("--data.image_size 840", "from 16 to 128"),
        ("--model.discount 99", "[0, 1]"),
        ("--env_steps 1e12 --data.replay_capacity 1e12", "The replay needs"),
        ("--data.task gym:CartPole-v1", "does not support shifted_agent. Supported: occlusion"),
        ("--data.distractors eval_easy", "does not support eval_easy"),
        ("--data.env_kwargs.size 3", "is for Gymnasium tasks"),
        ("--data.task robosuite_dor", "Did you mean 'robosuite_door'"),
        ("--data.distractors occlusion --model.distractor_input ground_truth", "need the shifted_agent"),
        ("--data.episodes absent", "do not exist"),
        ("--data.episodes empty", "holds no .npz"),
        ("--model.pretrained empty", "is not a run directory"),
        ("--ckpt_path last", "--run_dir"),
        ("--run_dir foreign", "no config.yaml of a lit_wm run"),
    ],
)
def test_invalid_setting_prints_short_message_and_creates_no_run(input_files, tmp_path, capfd, flags, message):
    assert main(["fit", *TINY, *flags.split()]) == 1
    error = capfd.readouterr().err
    assert message in error and len(error.splitlines()) <= 6, error
    assert not (tmp_path / "runs").exists()


def test_missing_opengl_prints_install_command(tmp_path):
    env = {"__EGL_VENDOR_LIBRARY_DIRS": "/none", "MUJOCO_GL": "egl"}
    error = run_cli("fit", "--config", "ad3_cheetah_as", "--run_dir", tmp_path / "run", env=env, ok=False).stderr
    assert "apt-get install" in error and len(error.splitlines()) == 2, error


def test_smoke_preset_has_a_whole_sequence_in_an_episode_of_every_shipped_config():
    for path in CONFIG_DIRECTORY.glob("*.yaml"):
        data = load_settings(path, "smoke")["data"]
        assert data["sequence_length"] <= data["time_limit"] / data.get("action_repeat", 2) + 1, path.name
