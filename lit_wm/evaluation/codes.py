"""Metrics of what implicit actions encode, and of how much the generator's predictions depend on them."""

import torch
from torch import Tensor

from lit_wm.engine.batches import to_rows
from lit_wm.engine.protocols import Labeller
from lit_wm.envs.episode import Episode
from lit_wm.evaluation.separation import POSE_KEYS, score_linear_probe


def compute_code_scores(labeller: Labeller, episodes: list[Episode]) -> dict[str, float]:
    codes: list[Tensor] = []
    errors, generator = torch.zeros(2), torch.Generator().manual_seed(0)
    for seed, rows in enumerate(map(to_rows, episodes)):
        codes.append(labeller.label_episode(rows, seed)[1:].float().cpu())
        for index, code in enumerate([codes[-1], codes[-1][torch.randperm(len(codes[-1]), generator=generator)]]):
            if (frames := labeller.imagine(rows["image"][:-1], rows["action"][None, 1:], code[None])) is not None:
                errors[index] += ((frames[1].cpu() - rows["image"][1:] / 255) ** 2).sum()
    scores = {"shuffled_codes_error_ratio": float(errors[1] / errors[0])} if errors[0] else {}
    for body, key in POSE_KEYS.items():
        if len(episodes) >= 2 and key in episodes[0] and episodes[0][key].size:
            motion = [torch.from_numpy(episode[key]).diff(dim=0) for episode in episodes]
            scores[f"codes_to_{body}_motion_r2"] = score_linear_probe(codes, motion)
            if body == "twin":
                actions = [torch.from_numpy(episode["twin_action"][1:]) for episode in episodes]
                scores["twin_action_to_twin_motion_r2"] = score_linear_probe(actions, motion)
    return scores
