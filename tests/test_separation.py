import numpy as np
import pytest
import torch

from lit_wm.engine.protocols import Reconstruction
from lit_wm.envs import EnvConfig
from lit_wm.envs.pool import SimulatorPool
from lit_wm.evaluation.codes import compute_code_scores
from lit_wm.evaluation.separation import compute_separation_scores, score_linear_probe


def test_linear_probe_scores_zero_for_memorised_episodes():
    torch.manual_seed(0)
    poses = [torch.randn(1, 2) + 0.1 * torch.randn(30, 2) for _ in range(8)]
    assert score_linear_probe([torch.eye(8)[index].expand(30, -1) for index in range(8)], poses) < 0.05
    assert score_linear_probe([3 * pose + 1 for pose in poses], poses) > 0.99


class OracleWorldModel:
    """Reconstructs successive `episodes` as `get_image(episode)`, with `episode[feature_key]` as the features."""

    device, privileged = torch.device("cpu"), ()

    def __init__(self, episodes, get_image, feature_key):
        self.episodes, self.get_image, self.feature_key = iter(episodes), get_image, feature_key

    def reconstruct_batch(self, batch, context=None):
        episode = {key: torch.from_numpy(value)[:, None] for key, value in next(self.episodes).items()}
        return Reconstruction({"joint": self.get_image(episode) / 255}, {"task": episode[self.feature_key]})


@pytest.fixture(scope="module", params=["shifted_agent", "procedural_clutter"])
def episodes(request):
    pool = SimulatorPool(EnvConfig("synthetic_reach", (request.param,), image_size=16), 1)
    rng = np.random.default_rng(0)
    yield pool.run_episodes(range(10), lambda images: rng.uniform(-1, 1, (10, 2)), split="test")
    pool.close()


@pytest.mark.parametrize(
    ("get_image", "expected_agent", "expected_distractor"),
    [
        (lambda episode: episode["clean"], 1, 0),
        (lambda episode: episode["image"], 1, 1),
        (lambda episode: 0 * episode["image"] + 200, 0, 0),
    ],
    ids=["clean", "everything", "nothing"],
)
def test_pixel_scores_reach_their_extremes(episodes, get_image, expected_agent, expected_distractor):
    scores = compute_separation_scores(OracleWorldModel(episodes, get_image, "pose"), episodes)
    assert scores["task_draws_distractor"] == pytest.approx(expected_distractor, abs=0.02)
    if expected_distractor and "twin_pose" not in episodes[0]:
        assert 0.5 < scores["task_draws_agent"] < 1  # The agent has less contrast against video than against blue.
    else:
        assert scores["task_draws_agent"] == pytest.approx(expected_agent, abs=0.02)
    assert scores["task_to_agent_r2"] > 0.99 and scores.get("task_to_twin_r2", 0) < 0.1


class OracleLabeller:
    """Labels each row with the change in `pose_key` and the row index, and predicts by looking up that row's frame."""

    def __init__(self, episodes, pose_key):
        self.episodes, self.pose_key = iter(episodes), pose_key

    def label_episode(self, rows, seed):
        pose, self.frames = torch.from_numpy(next(self.episodes)[self.pose_key]), rows["image"] / 255
        return torch.cat([pose.diff(dim=0, prepend=pose[:1]), torch.arange(len(pose))[:, None]], 1)

    def imagine(self, image, action, label):
        return torch.stack([image / 255, self.frames[label[0, :, -1].long()] + 0.01])


@pytest.mark.parametrize(
    ("pose_key", "encoded_body", "other_body"), [("pose", "agent", "twin"), ("twin_pose", "twin", "agent")]
)
def test_code_scores_reach_their_extremes(episodes, pose_key, encoded_body, other_body):
    if "twin_pose" not in episodes[0]:
        assert "codes_to_twin_motion_r2" not in compute_code_scores(OracleLabeller(episodes, "pose"), episodes)
        return
    scores = compute_code_scores(OracleLabeller(episodes, pose_key), episodes)
    assert scores[f"codes_to_{encoded_body}_motion_r2"] > 0.99 and scores[f"codes_to_{other_body}_motion_r2"] < 0.05
    assert scores["shuffled_codes_error_ratio"] > 10 and 0.2 < scores["twin_action_to_twin_motion_r2"] < 0.8
