from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lit_wm.common.errors import LitWMError, SimulationDiverged
from lit_wm.envs import EnvConfig, gl, make_env_spec
from lit_wm.envs.dmc import DMC, list_tasks
from lit_wm.envs.make import make_env
from lit_wm.envs.pool import SimulatorPool


def select_zero_actions(images):
    return np.zeros((len(images), 1), np.float32)


@pytest.mark.filterwarnings("ignore:.*(not having a spec|different from the unwrapped)")
@pytest.mark.parametrize("task", ["cheetah_run", "synthetic_reach"])
@pytest.mark.parametrize(
    "distractors",
    [
        (),
        ("shifted_agent",),
        ("procedural_clutter",),
        ("procedural_clutter", "shifted_agent"),
        ("occlusion", "color_hard", "moving_view"),
    ],
)
def test_make_env_passes_gymnasium_env_checker(task, distractors):
    with make_env(EnvConfig(task, distractors, image_size=32)) as env:
        check_env(env)


@pytest.mark.parametrize("size", [32, 64, 128])
def test_frame_shape_follows_image_size(size):
    with make_env(EnvConfig("ball_in_cup_catch", image_size=size)) as env:
        image, _ = env.reset(seed=0)
    assert image.shape == (size, size, 3) and image.std() > 5


def test_action_repeat_sums_rewards_in_every_episode():
    with DMC("walker_stand", 16, action_repeat=3) as repeated, DMC("walker_stand", 16, action_repeat=1) as single:
        repeated.time_limit = single.time_limit = 8
        for seed in range(3):
            repeated.reset(seed=seed), single.reset(seed=seed)
            for expected_steps in (3, 3, 2):
                action = np.full(6, 0.3 * seed, np.float32)
                _, reward, terminated, truncated, info = repeated.step(action)
                assert reward == pytest.approx(sum(single.step(action)[1] for _ in range(expected_steps)))
                assert (info["sim_steps"], terminated, truncated) == (expected_steps, False, expected_steps == 2)


def test_dmc_time_limit_truncates_and_does_not_terminate():
    with DMC("cartpole_swingup", 16, action_repeat=500) as env:
        env.reset(seed=0)
        assert [env.step(np.zeros(1))[2:4] for _ in range(2)] == [(False, False), (False, True)]


def test_actions_span_actuator_control_range():
    with DMC("quadruped_walk", 16) as env:
        env.reset(seed=0)
        for action, bound in zip((-1, 1), env.physics.model.actuator_ctrlrange.T, strict=True):
            env.step(np.full(12, action))
            np.testing.assert_allclose(env.physics.data.ctrl, bound)


@pytest.mark.parametrize("task", ["cheetah_run", "walker_walk"])
def test_fast_render_approximates_default_render(task):
    with DMC(task) as fast, DMC(task, fast_render=False) as default:
        fast_frame, default_frame = fast.reset(seed=0)[0], default.reset(seed=0)[0]
        np.testing.assert_allclose(default_frame, default.physics.render(64, 64, 0), atol=1)
    assert 0 < np.abs(fast_frame.astype(int) - default_frame).mean() < 1.5


def test_unstable_physics_is_reported_as_divergence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with DMC("cheetah_run", 16) as env:
        env.reset(seed=0)
        env.physics.data.qvel[:] = 1e12
        with pytest.raises(SimulationDiverged):
            env.step(np.zeros(6))
        env.reset(seed=1)
        assert np.isfinite(env.step(np.zeros(6))[1])


@pytest.mark.slow
def test_every_suite_task_runs_with_distractors():
    for task in list_tasks():
        config = EnvConfig(task, ("shifted_agent", "procedural_clutter", "color_hard", "moving_view"), time_limit=6)
        with make_env(config) as env:
            first, _ = env.reset(seed=0)
            _, reward, _, _, info = env.step(np.zeros(make_env_spec(env).action_size, np.float32))
            assert np.isfinite(reward) and info["agent_mask"].any(), task
            np.testing.assert_allclose(env.reset(seed=0)[0], first, atol=1, err_msg=task)


def test_episodes_do_not_depend_on_the_number_of_workers():
    results = []
    for worker_count in (1, 3):
        pool = SimulatorPool(EnvConfig("gym:fake_envs:Ending-v0", image_size=16), worker_count)
        results.append(pool.run_episodes(range(5), select_zero_actions))
        pool.close()
    np.testing.assert_equal(*results)
    assert len({len(episode["action"]) for episode in results[0]}) > 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Crashing", "injected simulator error"),
        ("Dying", "died with exit code -9"),
        ("Endless", "max_episode_steps"),
        ("Absent", "Could not make"),
    ],
)
def test_pool_reports_cause_of_simulator_failure(name, message):
    pool = SimulatorPool(EnvConfig(f"gym:fake_envs:{name}-v0", image_size=16), workers=2)
    with pytest.raises(LitWMError, match=message):
        pool.run_episodes([0, 1], select_zero_actions)
    pool.close()


class TestBackend:
    @pytest.fixture(autouse=True)
    def clean_environment(self, monkeypatch):
        monkeypatch.setattr(gl, "os", SimpleNamespace(environ={}))

    def test_choose_backend_selects_egl_device_of_cuda_index(self, monkeypatch):
        monkeypatch.setattr(gl, "list_egl_devices", lambda: [1, None, 0])
        monkeypatch.setattr(gl, "cuda_index", 0)
        gl.choose_backend()
        assert gl.os.environ == {"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "2"}

    @pytest.mark.parametrize("variables", [{"MUJOCO_GL": "osmesa"}, {"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "1"}])
    def test_choose_backend_keeps_existing_environment_variables(self, monkeypatch, variables):
        monkeypatch.setattr(gl, "list_egl_devices", lambda: [0, 1])
        monkeypatch.setattr(gl, "cuda_index", 0)
        gl.os.environ.update(variables)
        gl.choose_backend()
        assert gl.os.environ == variables

    def test_choose_backend_falls_back_to_osmesa_or_raises(self, monkeypatch):
        monkeypatch.setattr(gl, "list_egl_devices", list)
        monkeypatch.setattr(gl.ctypes.util, "find_library", lambda name: None)
        with pytest.raises(LitWMError, match="apt-get install"):
            gl.choose_backend()
        monkeypatch.setattr(gl.ctypes.util, "find_library", lambda name: "libOSMesa.so.8")
        gl.choose_backend()
        assert gl.os.environ == {"MUJOCO_GL": "osmesa"}
