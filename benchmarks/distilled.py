"""A small version of the SCMA paper's Table 2: a policy that is not a Dreamer, with denoisers trained without it.

The policy is a convolutional network on three stacked frames. It imitates the agent, on clean frames alone.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from harness import format_mean_and_error, print_table, write_json
from torch import Tensor, nn

from lit_wm import Dreamer
from lit_wm.envs import EnvConfig, gl, make_env
from lit_wm.envs.episode import list_episode_files, load_episode
from lit_wm.settings.files import read_config
from lit_wm.wrappers import Denoise

STACK_SIZE, BATCH_SIZE, FIRST_TEST_SEED = 3, 256, 10**6


class Student(nn.Sequential):
    def __init__(self, mean_frame: Tensor, action_size: int) -> None:
        convolutions = nn.Conv2d(3 * STACK_SIZE, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()
        dense = nn.LazyLinear(256), nn.LayerNorm(256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU()
        super().__init__(*convolutions, *dense, nn.Linear(256, action_size), nn.Tanh())
        self.mean_frame = mean_frame

    def forward(self, stacks: Tensor) -> Tensor:
        return super().forward(rearrange((stacks - self.mean_frame) / 64, "n t h w c -> n (t c) h w"))


def load_training_data(run_dir: Path) -> tuple[Tensor, Tensor]:
    """Return the frames [E, T, H, W, 3] of the episodes in `run_dir`, and the trained agent's actions [E, T, A]."""
    agent = Dreamer.load_from_checkpoint(run_dir / "checkpoints" / "last.ckpt", map_location="cpu")
    episodes = [load_episode(path) for path in list_episode_files(run_dir / "episodes")]
    frames = torch.from_numpy(np.stack([episode["image"] for episode in episodes]))
    recorded_actions = torch.from_numpy(np.stack([episode["action"] for episode in episodes]))
    target_actions, memory = [], None
    for t in range(frames.shape[1]):
        action, memory = agent.act(frames[:, t].numpy(), memory and (memory[0], recorded_actions[:, t]))
        target_actions.append(torch.from_numpy(action))
    return frames, torch.stack(target_actions, 1)


def train_student(frames: Tensor, target_actions: Tensor, update_count: int) -> Student:
    student = Student(frames[:, ::25].float().mean((0, 1)), target_actions.shape[-1])
    student(frames[:1, :STACK_SIZE])
    optimizer = torch.optim.AdamW(student.parameters(), 2e-3, weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, update_count)
    for _ in range(update_count):
        episode, t = (torch.randint(size, (BATCH_SIZE,)) for size in target_actions.shape[:2])
        stacks = frames[episode[:, None], (t[:, None] + torch.arange(1 - STACK_SIZE, 1)).clamp(min=0)]
        optimizer.zero_grad()
        F.mse_loss(student(stacks), target_actions[episode, t]).backward()
        optimizer.step()
        scheduler.step()
    return student


@torch.no_grad()
def compute_returns(student: Student, config: EnvConfig, episode_count: int, denoiser: Path | None) -> list[float]:
    env, returns = make_env(config, split="test"), []
    with gym.wrappers.FrameStackObservation(Denoise(env, denoiser) if denoiser else env, STACK_SIZE) as env:
        for seed in range(FIRST_TEST_SEED, FIRST_TEST_SEED + episode_count):
            (stack, _), episode_return, done = env.reset(seed=seed), 0.0, False
            while not done:
                stack, reward, terminated, truncated, _ = env.step(student(torch.from_numpy(stack)[None])[0].numpy())
                episode_return, done = episode_return + float(reward), terminated or truncated
            returns.append(round(episode_return, 1))
    return returns


def read_env_config(run_dir: Path) -> EnvConfig:
    data = read_config(run_dir / "config.yaml")["data"]
    names = "task", "videos", "held_out_clips", "image_size", "action_repeat", "env_version", "video_frames"
    settings = {name: data[name] for name in names}
    return EnvConfig(distractors=tuple(data["distractors"]), **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", type=Path, help="A run of Dreamer on clean frames.")
    parser.add_argument("denoisers", type=Path, nargs="+", help="Runs of SCMA on that agent.")
    parser.add_argument("--updates", type=int, default=4000)
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    gl.disable_mesa_threads()
    torch.manual_seed(0)
    student = train_student(*load_training_data(options.agent), options.updates)
    clean = compute_returns(student, read_env_config(options.agent), options.episodes, None)
    results, rows = {"clean": clean}, []
    for run_dir in options.denoisers:
        config = read_env_config(run_dir)
        raw, denoised = (compute_returns(student, config, options.episodes, source) for source in (None, run_dir))
        name = "+".join(config.distractors)
        results |= {f"{name} alone": raw, f"{name} denoised": denoised}
        fraction = np.mean(denoised) / np.mean(clean)
        rows.append([name, *map(format_mean_and_error, (clean, raw, denoised)), f"{fraction:.0%}"])
    print_table(["distractor", "clean", "no denoiser", "denoised", "share"], rows)
    write_json(options.json, {"updates": options.updates, "returns": results})


if __name__ == "__main__":
    main()
