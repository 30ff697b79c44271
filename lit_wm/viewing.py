"""Inspection of a run from a notebook."""

from contextlib import closing
from functools import cached_property
from os import PathLike
from typing import Any

import torch
from PIL import Image

from lit_wm.common.errors import LitWMError
from lit_wm.engine.batches import Batch, stack_sequences, to_rows
from lit_wm.envs import EnvConfig
from lit_wm.envs.episode import Episode
from lit_wm.envs.policies import make_random_policy
from lit_wm.envs.pool import SimulatorPool
from lit_wm.envs.vector import VectorSimulator
from lit_wm.evaluation.denoising import iterate_denoised
from lit_wm.evaluation.image_grids import draw_image_rows, extract_center_clips, make_filmstrip, make_grid, to_uint8
from lit_wm.modules import IAG
from lit_wm.reporting.results import read_curves
from lit_wm.runs import load_module
from lit_wm.runs.packed import find_run
from lit_wm.settings.files import read_config

EPISODE_COUNT = 4


class Run:
    """A viewer of `run_dir`: it loads `checkpoint` on the CPU, and visualises it on new episodes from `seed`."""

    def __init__(self, run_dir: str | PathLike, checkpoint: str = "last", seed: int = 0) -> None:
        self.run_dir, self.seed = find_run(run_dir), seed
        self.module = load_module(self.run_dir, checkpoint)
        self.settings = read_config(self.run_dir / "config.yaml")

    def scores(self, prefix: str) -> dict[str, float]:
        """Return the last logged value of each scalar whose tag starts with `prefix`."""
        curves = read_curves(self.run_dir)
        return {tag: round(curve[-1][1], 3) for tag, curve in curves.items() if tag.startswith(prefix)}

    @cached_property
    def episodes(self) -> list[Episode]:
        """New episodes with ground truth. If the module has no policy, actions are random."""
        data, seeds = self.settings["data"], range(self.seed, self.seed + EPISODE_COUNT)
        if data.get("episodes"):
            raise LitWMError(f"{self.run_dir} was trained on recordings (data.episodes), so it has no simulator.")
        env_settings = {key: data[key] for key in EnvConfig.__dataclass_fields__ if data.get(key) is not None}
        torch.manual_seed(self.seed)
        if hasattr(self.module, "policy"):
            policy = self.module.policy(EPISODE_COUNT, explore=True)
        else:
            policy = make_random_policy(seeds, self.module.env)
        config = EnvConfig(**env_settings)
        pool = VectorSimulator(config, EPISODE_COUNT) if config.is_vector else SimulatorPool(config, 1, self.seed)
        with closing(pool):
            outcomes = pool.run_episodes(seeds, policy, "test")
        return [outcome for outcome in outcomes if isinstance(outcome, dict)]

    def reconstructions(self) -> Image.Image:
        """Return the reconstruction filmstrip that TensorBoard shows."""
        return make_filmstrip(draw_image_rows(self.module, self.episodes))

    def before_and_after(self) -> Image.Image:
        """Return a filmstrip of an SCMA policy's input with no denoiser, after the warm start and after adaptation."""
        runners, episode = self.module.denoisers.get_policy_runners(), self.episodes[0]
        batch = stack_sequences([to_rows(episode)], self.module.device)
        rows = {
            name: torch.stack(list(iterate_denoised(runners[name], batch["image"], batch["action"]))).numpy()
            for name in reversed(runners)
            if name != "latest"
        }
        return make_filmstrip(rows | ({"clean": episode["clean"][:, None]} if "clean" in episode else {}))

    def fixed_codes(self, count: int = 6, steps: int = 10) -> Image.Image:
        """Return AD3's Figure 4: rollouts of `steps` actions, each with one of the `count` most frequent codes."""
        iag, batch = self._get_iag_and_batch(steps)
        labels = torch.cat([iag.label_episode(to_rows(episode), 0)[1:] for episode in self.episodes])
        codes, counts = labels.unique(dim=0, return_counts=True)
        image, action, rows = batch["image"][:, :1], batch["action"][1:, :1], dict[str, Any]()
        for rank, code in enumerate(codes[counts.argsort(descending=True, stable=True)[:count]], 1):
            rows[f"code {rank}"] = iag.imagine(image[0], action, code.expand(len(action), 1, -1))
        return _draw_first_sequence(rows | {"original": image / 255})

    def swapped_codes(self, steps: int = 10) -> Image.Image:
        """Return AD3's Figure 5: two rollouts of `steps` real actions, with their implicit actions exchanged."""
        iag, batch = self._get_iag_and_batch(steps)
        labels, rows = iag.label_batch(batch)[1:], dict[str, Any]()
        for index, name in enumerate("AB"):
            image, action = batch["image"][:, index, None], batch["action"][1:, index, None]
            rows[name] = image / 255
            for source in (index, 1 - index):
                rows[f"{name}, codes of {'AB'[source]}"] = iag.imagine(image[0], action, labels[:, source, None])
        return _draw_first_sequence(rows)

    def _get_iag_and_batch(self, steps: int) -> tuple[IAG, Batch]:
        iag = self.module if isinstance(self.module, IAG) else getattr(self.module, "labeller", None)
        if iag is None or not iag.can_imagine:
            raise LitWMError(f"The run in {self.run_dir} has no implicit actions, or no image decoder for them.")
        return iag, extract_center_clips(self.episodes, steps + 1, iag.device)


def _draw_first_sequence(rows: dict[str, Any]) -> Image.Image:
    return make_grid({name: frames[:, 0] for name, frames in to_uint8(rows).items()})
