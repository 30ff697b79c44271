"""No command modifies user files, reports training data as held out, or mislabels a result."""

import csv
import json
import shutil

import dataset_writers
import numpy as np
import pytest
import yaml
from helpers import TINY, read_checkpoint, read_data_state, read_scalar_curves, write_clip
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from lit_wm.datamodules import OfflineDataModule
from lit_wm.envs import EnvConfig, make_env

DREAMER = [*TINY, "--module", "Dreamer", "--data.distractors", "[]"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_test_result(run_dir):
    return json.loads((run_dir / "test.json").read_text())


def read_report_rows(run_main, *paths):
    run_main("report", *paths, "--out", "table.csv")
    with open("table.csv") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


@pytest.mark.parametrize("pretrained_dir", ["exp/pretrained", "exp/agent", "."])
def test_fit_rejects_run_dir_that_contains_or_is_inside_input(run_main, tiny_pretrained, tmp_path, pretrained_dir):
    before = read_files(shutil.copytree(tiny_pretrained, tmp_path / pretrained_dir, dirs_exist_ok=True))
    flags = ["--module", "SCMA", "--model.pretrained", pretrained_dir, "--run_dir", "exp"]
    output = run_main("fit", *TINY, *flags, ok=False)
    assert "Choose another --run_dir" in output and read_files(tmp_path) == before


def test_fit_preserves_recordings_in_directory_named_sample(run_main, tmp_path):
    dataset_writers.write_dreamer(tmp_path / "project" / "sample", [9, 9])
    before = read_files(tmp_path)
    output = run_main("fit", *DREAMER, "--data.episodes", "project/sample", "--run_dir", "project", ok=False)
    assert "holds sample" in output and read_files(tmp_path) == before


def test_report_overwrites_only_plots_that_it_created(run_main, finished_run, tmp_path):
    Image.new("L", (4, 4)).save("paper.png")
    assert "did not create" in run_main("report", finished_run, "--out", "paper.md", ok=False)
    for _ in range(2):
        run_main("report", finished_run, "--out", "report.md")
    assert Image.open("paper.png").size == (4, 4)


def test_report_replaces_saved_result_only_with_longer_same_run(run_main, tmp_path):
    for name, steps in [("long", 200), ("long", 300), ("quick", 100)]:
        run_main("fit", *DREAMER, "--run_dir", name, "--env_steps", steps)
        run_main("report", name, "--save", "results")
    assert len(list((tmp_path / "results").iterdir())) == 2
    assert [(row["seeds"], row["steps"]) for row in read_report_rows(run_main, "results")] == [("1", "300")]


def test_test_command_scores_only_recordings_not_trained_on(run_main, tmp_path):
    dataset_writers.write_dreamer(tmp_path / "set", [9, 10, 11, 12])
    run_main("fit", *DREAMER, "--data.episodes", "set", "--run_dir", "run", "--env_steps", 100)
    run_main("test", "--run_dir", "run")
    (held_out,) = read_test_result(tmp_path / "run")["episodes"]
    training_path = min(path for path in (tmp_path / "set").rglob("*.npz") if path.name != held_out)
    shutil.copy(training_path, training_path.with_name("a_copy.npz"))
    dataset_writers.write_dreamer(tmp_path / "set" / "more", [13])
    for flags in ([], ["--data.validation_share", 1]):
        run_main("test", "--run_dir", "run", *flags)
        names = sorted(read_test_result(tmp_path / "run")["episodes"])
        assert [name.split("/")[0] for name in names] == [held_out, "more"]
    assert "data differs from the checkpoint" in run_main("fit", "--run_dir", "run", "--env_steps", 200, ok=False)


def test_clips_are_held_out_by_default_and_split_cannot_change(run_main, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for index in range(3):
        write_clip(clips / f"{index}.mp4", [60 * index + 30] * 3, size=16)
    shutil.copy(clips / "0.mp4", clips / "copy of 0.mp4")
    config = EnvConfig("synthetic_reach", ("natural_video",), str(clips), image_size=16)
    envs = [make_env(config, 0, split) for split in ("training", "test")]
    grey_levels = [{round(np.median(env.reset(seed=seed)[0]) / 30) for seed in range(10)} for env in envs]
    assert grey_levels == [{1, 3}, {5}]
    run_main("fit", *DREAMER, "--data.distractors", "natural_video", "--data.videos", clips, "--run_dir", "run")
    run_main("test", "--run_dir", "run", "--data.distractors", "[]")
    assert "1.mp4 cannot be held out" in run_main("test", "--run_dir", "run", "--data.held_out_clips", 2, ok=False)
    write_clip(clips / "3.mp4", [250] * 3, size=16)
    assert "2.mp4 was added" in run_main("fit", "--run_dir", "run", "--env_steps", 400, ok=False)


@pytest.mark.parametrize("suffix", [".mp4", ".jpg", ".png"])
def test_fit_rejects_truncated_clip(run_main, tmp_path, suffix):
    import av

    (clips := tmp_path / "clips").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)
    truncated_path = clips / f"1{suffix}"
    if suffix == ".mp4":
        with av.open(str(truncated_path), "w", options={"movflags": "faststart"}) as container:
            stream = container.add_stream("libx264", rate=10, width=64, height=64)
            for frame in [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in noise), None]:
                container.mux(stream.encode(frame))
    else:
        Image.fromarray(noise[0]).save(clips / f"0{suffix}"), Image.fromarray(noise[1]).save(truncated_path)
    truncated_path.write_bytes(truncated_path.read_bytes()[: truncated_path.stat().st_size * 3 // 4])
    output = run_main("fit", *DREAMER, "--data.distractors", "video_easy", "--data.videos", clips, ok=False)
    assert truncated_path.name in output


def test_cache_rebuilds_after_corruption_or_metadata_change(tmp_path, monkeypatch):
    import pyarrow as arrow
    import pyarrow.parquet as parquet

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    dataset_writers.write_lerobot_v3(tmp_path / "set", [10, 10])

    def read_second_episode():
        data = OfflineDataModule(tmp_path / "set", image_size=16)
        return np.array(data.open_episode(data.recordings.episodes[1])["image"])

    expected_frames = read_second_episode()
    for path in (tmp_path / "cache").rglob("*.*"):
        path.write_bytes(path.read_bytes()[: 100 if path.suffix == ".npz" else 999])
    np.testing.assert_equal(read_second_episode(), expected_frames)
    (metadata_path,) = (tmp_path / "set" / "meta" / "episodes").rglob("*.parquet")
    rows = parquet.read_table(metadata_path).to_pylist()
    rows[1][f"videos/{dataset_writers.TOP}/from_timestamp"] = 0.0
    parquet.write_table(arrow.Table.from_pylist(rows), metadata_path)
    assert not np.array_equal(read_second_episode(), expected_frames)


def test_small_recorded_actions_are_not_treated_as_normalised(run_main, tmp_path):
    action = np.array([[0, 0], [0.2, -0.2], [-0.2, 0.2], *[[0.1, 0]] * 5], np.float32)
    np.savez("set.npz", image=np.indices((8, 16, 16, 3), np.uint8)[1], action=action, reward=np.ones(8))
    run_main("fit", *DREAMER, "--data.episodes", "set.npz", "--run_dir", "run", "--env_steps", 100)
    online_flags = ["--data.episodes", "null", "--data.task", "synthetic_reach"]
    assert "have other bounds" in run_main("test", "--run_dir", "run", *online_flags, ok=False)


def test_resume_rejects_removed_env_kwarg(run_main, tmp_path):
    flags = [*DREAMER, "--data.task", "gym:CartPole-v1", "--run_dir", "#1", "--data.env_kwargs"]
    run_main("fit", *flags, '{"sutton_barto_reward": true}', "--env_steps", 100)
    assert "sutton_barto_reward from True to None" in run_main("fit", *flags, '{"render_mode": "rgb_array"}', ok=False)
    assert (tmp_path / "#1" / "config.yaml").exists()


def test_summary_reports_saved_steps_and_max_time_saves_progress(run_main, tmp_path):
    summary = run_main("fit", *DREAMER, "--run_dir", "run", "--trainer.max_steps", 2).splitlines()[-1]
    assert summary == (
        "Stopped early by max_steps. Nothing is saved. The interrupted cycle is discarded. "
        "Next: python -m lit_wm fit --run_dir run"
    )
    for steps in (100, 200):  # config.yaml supplies the settings, even before the first checkpoint.
        summary = run_main("fit", "--run_dir", "run", "--trainer.max_time", '{"milliseconds": 1}').splitlines()[-1]
        assert summary.startswith(f"Stopped early by max_time. {steps} of 300 steps are saved in run.")
    assert run_main("fit", "--run_dir", "run").splitlines()[-1].startswith("Finished. 300 of 300 steps")


def test_raising_replay_capacity_reloads_stored_episodes(run_main, tmp_path):
    run_main("fit", *DREAMER, "--run_dir", "run", "--data.replay_capacity", 60)
    assert read_data_state(tmp_path / "run")["replay"][:, 0].tolist() == [4, 5]
    run_main("fit", "--run_dir", "run", "--data.replay_capacity", 190, "--env_steps", 350)
    assert read_data_state(tmp_path / "run")["replay"][:, 0].tolist() == list(range(7))


def test_report_pools_and_compares_only_matching_settings(run_main, tmp_path):
    for seed, steps in enumerate([100, 200]):
        run_main("fit", *DREAMER, "--run_dir", f"clean/{seed}", "--env_steps", steps, "--seed_everything", seed)
        scma_flags = ["--module", "SCMA", "--model.pretrained", f"clean/{seed}", "--seed_everything", seed]
        run_main("fit", *TINY, *scma_flags, "--run_dir", f"scma/{seed}", "--env_steps", 100)
    methods = [row["method"] for row in read_report_rows(run_main, "scma")]
    assert methods == [f"SCMA+ (pretrained.steps {n})" for n in (100, 200)]
    run_main("fit", *TINY, "--module", "Dreamer", "--run_dir", "twin", "--env_steps", 100)
    run_main("fit", *DREAMER, "--run_dir", "short", "--env_steps", 100, "--data.time_limit", 20)
    rows = [read_report_rows(run_main, "twin", other)[-1] for other in ("clean", "short")]
    assert [bool(row["share_of_clean"]) for row in rows] == [True, False]


ALIAS_BOMB = "a0: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 10))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("--data.chained_sequences 1e20", "the limit is 10,000"),
        ("--env_steps 1e30", "the limit is 1,000,000,000,000"),
        ("--run_dir s3://bucket/run", "run_dir is the URL"),
        ("--data.batch_size 1e9", "the limit is 65,536"),
        ("--relabelling.batch_size 1e9", "relabelling.batch_size"),
        ("--model.deter_size 1e6", "the limit is 16,384"),
        ("--model.iag.size 1e4", "model.iag.size"),
        ("--data.updates_per_step .inf", "finite"),
        ("--model.free_nats .nan", "finite"),
        ("--module DREAMER", "Did you mean 'Dreamer'"),
        ("--module Dreamer --relabelling.every 5", "has no IAG"),
        ("--model.distractor_input none --relabelling.every 5", "has no IAG"),
        ("--data.validation_share 0.5", "data.episodes is not set"),
        pytest.param("a: " + "[" * 3000 + "]" * 3000, "nested more than", id="deep"),
        ("data: &a\n  env_kwargs: *a", "nested more than"),
        pytest.param(ALIAS_BOMB, "more than 100,000 values", id="aliases"),
    ],
)
def test_fit_rejects_out_of_range_and_inapplicable_settings(run_main, tmp_path, setting, message):
    (tmp_path / "a.yaml").write_text(setting)
    flags = setting.split() if setting.startswith("--") else ["--config", "a.yaml"]
    output = run_main("fit", *TINY, *flags, ok=False)
    assert message in output and len(output) < 400 and not (tmp_path / "runs").exists()


def test_fit_rejects_uneven_slurm_nodes_except_in_shell(run_main, monkeypatch):
    layout = {"JOB_ID": 7, "STEP_NUM_TASKS": 4, "NTASKS": 4, "STEP_NUM_NODES": 2, "STEP_TASKS_PER_NODE": "3,1"}
    for name, value in layout.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "--ntasks-per-node" in run_main("fit", *DREAMER, "--run_dir", "run", ok=False)
    monkeypatch.setenv("SLURM_JOB_NAME", "bash")
    assert "1 x cpu" in run_main("fit", *DREAMER, "--run_dir", "run", "--env_steps", 100)


OPERATIONS = st.one_of(
    st.tuples(st.just("fit"), st.sampled_from([0.01, 0.02]), st.sampled_from([None, None, 1, 4])),
    st.tuples(st.sampled_from(["test", "report", "resize", "add_files"]), st.none(), st.none()),
)
USER_FILES = [
    "notes.txt",
    "episodes/20240310-2.npz",
    "episodes/.user.partial",
    "checkpoints/user.txt",
    "tests/0002.json",
]


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(OPERATIONS, min_size=5, max_size=7))
def test_command_sequences_preserve_user_files_and_result_labels(run_main, tmp_path_factory, operations):
    run_dir = tmp_path_factory.mktemp("run")
    (run_dir / "user.txt").write_text("user data")
    user_files, test_results = read_files(run_dir), []
    rates = []  # The learning rate of each saved cycle.
    for operation, rate, updates in [("fit", 0.01, None), *operations, ("report", None, None)]:
        if operation == "fit":
            limit = ["--trainer.max_steps", 3 * len(rates) + updates] if updates else []
            flags = ["--model.model_lr", rate, "--env_steps", 100 * len(rates) + 200, *limit]
            run_main("fit", *DREAMER, "--run_dir", run_dir, *flags)
            rates += [rate] * {None: 2, 1: 0, 4: 1}[updates]
            assert yaml.safe_load((run_dir / "config.yaml").read_text())["model"]["model_lr"] == rate
        elif operation == "resize":
            assert "cannot change" in run_main("fit", "--run_dir", run_dir, "--model.deter_size", 8, ok=False)
        elif operation == "add_files":
            for path in (run_dir / name for name in USER_FILES if not (run_dir / name).exists()):
                path.parent.mkdir(exist_ok=True)
                path.write_text("user data")
                user_files[path] = b"user data"
        elif operation == "test":
            run_main("test", "--run_dir", run_dir, "--evaluation.episodes", len(test_results) + 1)
            test_results.append((run_dir / "test.json").read_bytes())
            assert read_test_result(run_dir)["trained_steps"] == 100 * len(rates)
        else:
            results_dir = tmp_path_factory.mktemp("results")
            (row,) = read_report_rows(run_main, run_dir, "--save", results_dir)
            phases = [
                f"{r} from step {100 * i}" if i else str(r) for i, r in enumerate(rates) if not i or r != rates[i - 1]
            ]
            config = json.loads(next(results_dir.iterdir()).read_text())["config"]
            assert str(config["model.model_lr"]) == ", then ".join(phases)
            assert ("then" in row["method"]) == (len(phases) > 1) and int(row["steps"]) <= 100 * len(rates)
            returns = dict(read_scalar_curves(run_dir)["eval/return"])
            assert float(row["mean"]) == pytest.approx(returns[int(row["steps"])])
        current_files = read_files(run_dir)
        assert user_files.items() <= current_files.items() and set(test_results) <= set(current_files.values())
        assert read_checkpoint(run_dir)["trained_steps"] == 100 * len(rates)
