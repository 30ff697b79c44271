"""Metrics of whether different branches model the agent and the distractor."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import r2_score

from lit_wm.engine.batches import stack_sequences, to_rows
from lit_wm.engine.protocols import SupportsReconstruction
from lit_wm.envs.episode import Episode

RIDGE_PENALTY = 0.01
ACTION_HISTORY_LENGTH = 16
POSE_KEYS = {"agent": "pose", "twin": "twin_pose"}


def score_linear_probe(inputs: list[Tensor], targets: list[Tensor]) -> float:
    """Return the R² of a ridge regression from `inputs` to `targets`, cross-validated on odd and even episodes."""
    predictions, expected = [], []
    for held_out in (0, 1):
        x, y = (torch.cat(data[1 - held_out :: 2]).double() for data in (inputs, targets))
        mean, std = x.mean(0), x.std(0) + 1e-3
        x = (x - mean) / std
        weights = torch.linalg.solve(x.T @ x + RIDGE_PENALTY * len(x) * torch.eye(x.shape[1]), x.T @ (y - y.mean(0)))
        predictions.append((torch.cat(inputs[held_out::2]) - mean) / std @ weights + y.mean(0))
        expected.append(torch.cat(targets[held_out::2]).double())
    return float(r2_score(torch.cat(predictions), torch.cat(expected)))


def stack_recent_actions(action: Tensor) -> Tensor:
    return F.pad(action, (0, 0, ACTION_HISTORY_LENGTH - 1, 0)).unfold(0, ACTION_HISTORY_LENGTH, 1).flatten(1)


def compute_pixel_sums(images: dict[str, Tensor], episode: Episode) -> dict[str, Tensor]:
    """Return the numerator and denominator of each pixel score, for the `images` [T, H, W, 3] of one `episode`."""
    task = images.get("task", images["joint"])
    observed, clean, agent, distractor = (
        torch.from_numpy(episode[key]).to(task.device) for key in ("image", "clean", "agent_mask", "distractor_mask")
    )
    observed, clean, visited = observed / 255, clean / 255, agent.any(0)
    # Subtract the temporal mean, because no loss determines which branch models static pixels.
    task_change, motion, distraction = (image - image.mean(0) for image in (task, clean, observed - clean))
    sums = {
        "task_draws_agent": _compute_slope_sums(task_change, motion * (visited & ~distractor)[..., None]),
        "task_draws_distractor": _compute_slope_sums(task_change, distraction * ~visited[..., None]),
    }
    if "mask" in images:
        sums["mask_on_agent"] = _compute_slope_sums(images["mask"][..., 0], agent.float())
        sums["mask_on_distractor"] = _compute_slope_sums(images["mask"][..., 0], distractor.float())
    return sums


def _compute_slope_sums(response: Tensor, signal: Tensor) -> Tensor:
    return torch.stack([(response * signal).sum(), (signal**2).sum()])


def compute_separation_scores(module: SupportsReconstruction, episodes: list[Episode]) -> dict[str, float]:
    inputs: dict[str, list[Tensor]] = defaultdict(list)
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for episode in episodes:
        batch = stack_sequences([to_rows(episode, module.privileged)], module.device)
        images, features = module.reconstruct_batch(batch)
        for name, feature in features.items():
            inputs[name].append(feature[:, 0].cpu())
        # A baseline: a branch can predict a body's pose from its actions alone, without the frames.
        inputs["actions"].append(stack_recent_actions(torch.from_numpy(episode["action"])))
        if frames := {name: image[:, 0] for name, image in images.items()}:  # A module with no decoder has none.
            for name, pair in compute_pixel_sums(frames, episode).items():
                sums[name] += pair.cpu()
    scores = {name: float(total / count) for name, (total, count) in sums.items() if count > 0}
    for body, key in POSE_KEYS.items():
        if len(episodes) >= 2 and key in episodes[0] and episodes[0][key].size:
            poses = [torch.from_numpy(episode[key]) for episode in episodes]
            scores |= {f"{name}_to_{body}_r2": score_linear_probe(values, poses) for name, values in inputs.items()}
    return scores
