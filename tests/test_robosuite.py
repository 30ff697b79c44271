"""robosuite needs a separate virtual environment, which `make test-slow` creates."""

import numpy as np
import pytest
from helpers import read_final_scalars, run_cli

from lit_wm.envs import EnvConfig, make_env

pytestmark = pytest.mark.robosuite


def test_two_environments_in_one_process_render_independently():
    with make_env(EnvConfig("robosuite_lift")) as lift:
        lift_frame = lift.reset(seed=0)[0]
        with make_env(EnvConfig("robosuite_door")) as door:
            door_frame = door.reset(seed=0)[0]
            stepped_frame = [lift.step(np.ones(7))[0] for _ in range(3)][-1]
            np.testing.assert_allclose(lift.reset(seed=0)[0], lift_frame, atol=1)
        np.testing.assert_allclose(lift.render(), lift_frame, atol=1)
    assert np.abs(lift_frame.astype(int) - door_frame).mean() > 20 and (stepped_frame != lift_frame).any()
    assert lift_frame[-10:].mean() > 180  # In an upright frame, the white table is at the bottom.


@pytest.mark.parametrize("appearance", ["eval_easy", "eval_extreme"])
def test_consecutive_seeds_cover_ten_scenes_and_preserve_clean_frame(appearance):
    with (
        make_env(EnvConfig("robosuite_lift", (appearance,))) as env,
        make_env(EnvConfig("robosuite_lift")) as clean_env,
    ):
        resets = [env.reset(seed=seed) for seed in range(95, 106)]
        np.testing.assert_allclose(resets[-1][1]["clean"], clean_env.reset(seed=105)[0], atol=1)
    assert sorted(info["scene"] for _, info in resets[:10]) == list(range(10))
    table_crops = np.array([image[-20:].astype(float) for image, _ in resets])
    distances = np.abs(table_crops[:10] - table_crops[10]).mean((1, 2, 3))
    assert distances.argmin() == 0 and distances[0] > 0  # The same textures, in other colours.
    assert resets[0][1]["distractor_mask"].any() == (appearance == "eval_extreme")


@pytest.mark.parametrize(
    ("task", "appearance"), [("door", "eval_easy"), ("lift", "eval_extreme"), ("two_arm_peg_in_hole", "eval_easy")]
)
def test_dreamer_and_scma_train_on_robosuite(tmp_path, task, appearance):
    short_flags = ["--config", "smoke", "--data.time_limit", 16, "--env_steps", 64]
    short_flags += ["--data.prefill_steps", 32, "--data.workers", 1]
    run_cli("fit", "--config", f"dreamer_robosuite_{task}", *short_flags, "--run_dir", tmp_path / "clean")
    flags = ["--model.pretrained", tmp_path / "clean", "--run_dir", tmp_path / "adapted"]
    process = run_cli("fit", "--config", f"scma_robosuite_{task}_{appearance}", *short_flags, *flags)
    scores = read_final_scalars(tmp_path / "adapted")
    assert scores["denoising/error_unadapted"] > 10 and scores["eval/return"] > 0
    assert scores["train/skipped_updates"] == 0
    assert "warn" not in process.stderr.lower() and "Traceback" not in process.stderr
