"""SCMA: a frozen world model supervises a denoiser that maps distracted frames to clean ones."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from os import PathLike
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import OnlineDataModule, ReplayDataModule
from lit_wm.datamodules.clip_splits import list_selection_ids
from lit_wm.engine import distributed
from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.fast_module import Losses
from lit_wm.engine.fast_path import FastPath
from lit_wm.engine.protocols import PolicyEvaluator, SupportsPolicy
from lit_wm.engine.ramp import Ramp
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.envs.episode import Episode
from lit_wm.envs.policies import Policy, RawObservationPolicy
from lit_wm.evaluation.arrays import is_single, to_frames
from lit_wm.evaluation.policy_runner import Memory, PolicyRunner
from lit_wm.modules.base import Learner
from lit_wm.modules.denoiser_selector import DenoiserSelector
from lit_wm.modules.denoiser_set import DenoiserSet
from lit_wm.modules.denoiser_views import draw_denoising
from lit_wm.modules.dreamer import Dreamer
from lit_wm.modules.pretrained_agent import can_predict_frames, check_same_env, read_clean_run
from lit_wm.modules.warm_start import GRAD_CLIP, WarmStart, compute_frame_error
from lit_wm.modules.world_model_losses import compute_world_model_losses
from lit_wm.networks.clean_frames import CleanEpisodeSampler
from lit_wm.networks.conv import to_pixels
from lit_wm.networks.denoisers import Backbone, Denoiser, Form, resolve_patch_size
from lit_wm.networks.distractor_transfer import transfer_distractors
from lit_wm.runs.pretrained import PretrainedModel

FLOORED_TERMS = ("self_consistency_loss", "kl_loss", "inverse_dynamics_loss")


class SCMA(Learner):
    """Trains a denoiser with the paper's three losses, and with added losses on clean frames and frozen dynamics.

    Args:
        agent: A Dreamer, or one of its subclasses, trained on the same task with no distractor. It is copied.
        clean_episodes: A sample of the agent's training episodes, each with `image` and `action`.
        env: The distracted environment's specification. By default the agent's.
        backbone: light is a small U-Net, resnet is CycleGAN's generator.
        form: direct outputs a new image, mask scales the input, mask_bias also adds a grey level.
        width: Channels of the backbone's first layer.
        blocks: Residual blocks at the backbone's coarsest level.
        self_consistency_weight: Weight of the error between a denoised frame and the world model's reconstruction.
        noisy_weight: Weight of the noisy model's error in reconstructing the distracted frame from the denoised one.
        noisy_fade_updates: Updates over which noisy_weight decays to 0. With null it is constant.
        reward_weight: Weight of the world model's reward error. 0 adapts without rewards.
        kl_weight: Weight of the KL between the world model's posterior on denoised frames and its prior.
        inverse_dynamics_weight: Weight of the error in predicting actions from denoised frames.
        clean_floors: Clamp the self-consistency, KL and inverse-dynamics losses at their values on clean frames.
            Lower values only fit the world model's errors.
        anchor_weight: Weight of the warm start's loss during adaptation.
        mask_weight: Weight of a penalty on the mask's mean.
        warm_start_updates: Supervised updates on corrupted clean frames, before any adaptation.
        warm_start_lr: Learning rate of the warm start.
        lr: Learning rate of the adaptation.
        exploration_noise: Standard deviation of the noise added to actions while collecting.
        fast: How an update is executed.
        transplant_weight: Weight of a supervised loss on clean frames with distractors copied from the real frames.
        embedding_weight: Weight, in every supervised loss, of the frozen encoder's error against the clean frame.
        choose_by: Criterion for selecting among no denoiser, the warm start and the adapted denoisers: the return, or
            the error of actions predicted from denoised frames. With null the last adapted denoiser is used.
        policy: Import path of a function that returns an external policy, which replaces the agent's.
        random_prefill: Use random actions in the first cycle.
        memory: Blend the world model's prediction into each denoised frame. It applies after a warm start, to an
            agent that has one branch and a decoder and that observes no vectors.
        patch_size: Side in pixels of the light backbone's finest cells. By default 2, or 4 from 64-pixel frames on.
    """

    adjustable = (*Learner.adjustable, "*_weight", "noisy_fade_updates", "lr", "exploration_noise")
    base_argument, not_settings = "agent", ("agent", "clean_episodes", "env")
    optional_heads, inherits_env, needs_camera = ("noisy_model",), True, True
    floors: Tensor
    run_defaults: ClassVar[dict[str, Any]] = {
        "env_steps": 20_000,
        "data": {"batch_size": 6, "sequence_length": 6, "chained_sequences": 1},
        "evaluation": {"every": 20_000},
    }

    def __init__(
        self,
        agent: Dreamer,
        clean_episodes: Sequence[Episode] = (),
        env: EnvSpec | None = None,
        backbone: Backbone = "light",
        form: Form = "direct",
        width: int = 16,
        blocks: int = 1,
        self_consistency_weight: float = 0.0,
        noisy_weight: float = 0.0,
        noisy_fade_updates: int | None = 1000,
        reward_weight: float = 100.0,
        kl_weight: float = 2.0,
        inverse_dynamics_weight: float = 30.0,
        clean_floors: bool = True,
        anchor_weight: float = 0.3,
        mask_weight: float = 0.0,
        warm_start_updates: int = 1500,
        warm_start_lr: float = 2e-3,
        lr: float = 7e-4,
        exploration_noise: float = 0.0,
        fast: FastPath = FastPath(),
        transplant_weight: float = 1.0,
        embedding_weight: float = 300.0,
        choose_by: Literal["return", "actions"] | None = "return",
        policy: str | None = None,
        random_prefill: bool = False,
        memory: bool = True,
        patch_size: int | None = None,
    ) -> None:
        if not isinstance(agent, Dreamer):
            raise LitWMError(f"agent must be a Dreamer, not {type(agent).__name__}. Use SCMA.from_run for a directory.")
        super().__init__(env := env or agent.env, fast)
        check_same_env(env, agent.env, needs_policy=policy is None)
        if not isinstance(policy, str | None):
            raise LitWMError(f"model.policy must be an import path such as my_file.make_policy, not {policy!r}.")
        self.loss_weights = {
            "self_consistency_loss": self_consistency_weight,
            "noisy_loss": noisy_weight,
            "reward_loss": reward_weight,
            "kl_loss": kl_weight,
            "inverse_dynamics_loss": inverse_dynamics_weight,
            "anchor_loss": anchor_weight,
            "transplant_loss": transplant_weight,
            "mask_loss": mask_weight,
        }
        if inverse_dynamics_weight and not warm_start_updates:
            raise LitWMError("model.inverse_dynamics_weight requires model.warm_start_updates > 0, to train its head.")
        if choose_by == "actions" and not warm_start_updates:
            raise LitWMError("model.choose_by actions requires model.warm_start_updates > 0, to train its head.")
        if self_consistency_weight:
            agent.check_has_decoder("model.self_consistency_weight")
        if not any(self.loss_weights.values()):
            raise LitWMError("SCMA needs at least one loss with a weight above 0.")
        if mask_weight and form == "direct":
            raise LitWMError("model.mask_weight requires model.form mask or mask_bias, not direct.")
        self.lr, self.exploration_noise, self.clean_floors = lr, exploration_noise, clean_floors
        choose_by = "actions" if choose_by and not reward_weight else choose_by  # Returns are rewards too.
        self.choose_by, self.policy_path, self.random_prefill = choose_by, policy, random_prefill
        self.loss_weights["reward_loss"] *= env.has_rewards and agent.env.has_rewards
        self.agent = copy.deepcopy(agent).requires_grad_(False).eval()
        self.source, self.trained_on = PretrainedModel(self.agent, list(clean_episodes)), set(agent.trained_on)
        sizes = width, blocks, env.cameras, resolve_patch_size(patch_size, env.camera_shape)
        memory = memory and warm_start_updates > 0 and can_predict_frames(agent)
        self.denoiser = Denoiser(env.image_size, backbone, form, *sizes, memory)
        self.noisy_model = Denoiser(env.image_size, backbone, "direct", *sizes) if noisy_weight else None
        self.noisy_fade = Ramp(noisy_fade_updates)
        predicts_actions = bool(warm_start_updates and (inverse_dynamics_weight or choose_by))
        sampler = CleanEpisodeSampler(clean_episodes, env.cameras)
        options = warm_start_updates, warm_start_lr, predicts_actions, embedding_weight
        self.warm_start = WarmStart(self.fast, self.agent, self.denoiser, sampler, *options)
        self.choice = DenoiserSelector(self.denoiser) if choose_by else None
        self.warm_denoiser = copy.deepcopy(self.denoiser).requires_grad_(False)
        self.register_buffer("floors", torch.zeros(len(FLOORED_TERMS)))
        self.register_load_state_dict_pre_hook(_drop_unused_head)

    @classmethod
    def from_run(cls, run_dir: str | PathLike, env: EnvSpec | None = None, **settings: Any) -> Self:
        """Return an SCMA with `settings` that adapts the agent of `run_dir`, using a sample of that run's episodes."""
        source = read_clean_run(run_dir, env, needs_policy=not settings.get("policy"))
        module = cls(agent=source.module, clean_episodes=source.episodes, env=env, **settings)
        assert module.source
        module.source.config, module.source.path, module.pretrained_path = source.config, source.path, source.path
        return module

    def losses(self, batch: Batch) -> Losses:
        """Return the denoiser's objective on `batch`, and its terms before weighting and clamping as metrics."""
        weights, distracted = self.loss_weights, to_pixels(batch["image"])
        denoised, mask = self.denoiser.denoise_with_mask(distracted)
        # Eq. 5 has self_consistency_loss, noisy_loss and reward_loss. The other terms are not in the paper.
        uses_world_model = any(weights[name] for name in (*FLOORED_TERMS, "reward_loss"))
        terms = compute_world_model_losses(self, denoised, batch) if uses_world_model else {}
        if self.noisy_model:
            terms["noisy_loss"] = compute_frame_error(self.noisy_model(denoised), distracted)
        if weights["anchor_loss"]:
            clean = self.warm_start.clean.sample_batch(max(1, batch["reward"].numel() // 3), length=1)
            terms["anchor_loss"] = self.warm_start.compute_restoration_loss(clean)
        if weights["transplant_loss"]:
            clean = self.warm_start.clean.sample_batch(batch["reward"].numel(), length=1)
            transplant = partial(self._transfer_distractors, distracted.flatten(0, 1), denoised.detach().flatten(0, 1))
            terms["transplant_loss"] = self.warm_start.compute_restoration_loss(clean, transplant)
        if weights["mask_loss"]:
            terms["mask_loss"] = mask.mean()
        terms = {name: terms[name] for name in weights if weights[name] and name in terms}
        floors = dict(zip(FLOORED_TERMS, self.floors, strict=True))
        floored = {name: term.clamp(min=floors.get(name, 0)) for name, term in terms.items()}
        return Losses({"loss": self.sum_weighted_losses(floored, {"noisy_loss": 1 - self.noisy_fade()})}, terms)

    @piece
    def _transfer_distractors(self, distracted: Tensor, denoised: Tensor, clean: Tensor) -> Tensor:
        return self.warm_start.clean.apply_per_camera(transfer_distractors, clean, distracted, denoised)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.agent.eval()
        return self

    def bind_datamodule(self, data: ReplayDataModule) -> None:
        super().bind_datamodule(data)
        check_same_env(data.spec, self.agent.env, needs_policy=self.policy_path is None)
        self.denoisers.raw_spaces = (
            data.get_raw_spaces() if self.policy_path and isinstance(data, OnlineDataModule) else None
        )
        if self.choose_by and isinstance(data, OnlineDataModule) and self.trainer.state.fn == "fit":
            self.trained_on.update(list_selection_ids(data.env))
        self.denoisers.get_policy_runners()  # An invalid model.policy fails here, before any work.

    def groups(self) -> dict[str, Group]:
        return {
            "denoiser": Group([self.denoiser], self.lr, GRAD_CLIP),
            "noisy_model": Group([self.noisy_model, self.noisy_fade], self.lr, GRAD_CLIP),
        }

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        self.warm_start.configure_optimizers()  # Not returned: the warm start ends before the first checkpoint.
        return super().configure_optimizers()

    def run_warm_start(self, data: ReplayDataModule) -> None:
        self.warm_start.train_denoiser(self.trainer, data)
        self.finish_warm_start(data.sequence_length)

    @torch.no_grad()
    def finish_warm_start(self, sequence_length: int) -> None:
        self.warm_denoiser.load_state_dict(self.denoiser.state_dict())
        if self.choice:  # With `init_from` it holds another run's returns.
            self.choice.reset_selection()
        if self.clean_floors:
            clean = self.warm_start.clean
            batch = clean.sample_batch(size=64, length=min(sequence_length, clean.row_count))
            terms = compute_world_model_losses(self, to_pixels(batch["image"]), batch)
            by_rank = distributed.gather_items([[float(terms.get(name, 0)) for name in FLOORED_TERMS]])
            self.floors.copy_(torch.tensor(by_rank).mean(0))

    @torch.no_grad()
    def draw(self, batch: Batch) -> dict[str, Tensor]:
        """Return the labelled images [T, B, H, W, 3] in [0, 1] that visualise the denoising of `batch`."""
        with self.use_autocast():
            return draw_denoising(self, "latest" if self._trainer and self.trainer.validating else None, batch)

    @cached_property
    def denoisers(self) -> DenoiserSet:
        return DenoiserSet(self)

    @property
    def policy_runner(self) -> PolicyRunner:
        return self.denoisers.get_policy_runner()

    def policy(self, episodes: int, explore: bool) -> Policy | RawObservationPolicy:
        return self.denoisers.get_policy_runners()[self.denoisers.chosen].policy(episodes, explore)

    def get_training_agent(self) -> SupportsPolicy:
        return self.denoisers.get_policy_runners()["latest"]

    def finish_evaluation(self, episodes: Iterable[Episode], evaluate: PolicyEvaluator | None) -> None:
        if evaluate or (self.choose_by and self.trainer.state.fn == "fit"):
            self.denoisers.finish_evaluation(list(episodes), evaluate)

    def compute_test_results(self, episodes: list[Episode], evaluate: PolicyEvaluator) -> dict[str, Any]:
        return self.denoisers.compute_test_results(episodes, evaluate)

    def act(self, image: Any, memory: Memory | None = None, sample: bool = False) -> tuple[Any, Memory]:
        """Return the action for `image` (one or a batch) in the environment's units, and the next `memory`."""
        return self.policy_runner.select_action(image, memory, sample, self.env)

    def denoise(self, images: Any) -> np.ndarray:
        """Return `images` (one or a batch) denoised, as uint8 at the size of training."""
        is_unbatched = is_single(images, self.env)
        frames = self.policy_runner.denoise(to_frames([images] if is_unbatched else images, self.env)).cpu().numpy()
        return frames[0] if is_unbatched else frames

    def merge_denoiser_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `state`, another SCMA's, with this module's agent, which may have been trained on another task."""
        if not self.denoiser.gate or not any(".gate." in key for key in state):  # Memory needs both agents to allow it.
            state = {key: tensor for key, tensor in state.items() if ".gate." not in key}
            for denoiser in (module for module in self.modules() if isinstance(module, Denoiser)):
                denoiser.gate = None
        current = self.state_dict()
        # The inverse-dynamics head's shapes depend on the agent. Only training uses it.
        head_keys = [key for key in current if key.startswith("warm_start.") and key in state]
        resized = [key for key in head_keys if state[key].shape != current[key].shape]
        kept = {key: current[key] for key in current if key.startswith("agent.") or key in resized}
        return {key: tensor for key, tensor in state.items() if not key.startswith("agent.")} | kept


def _drop_unused_head(module: SCMA, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Drop a disabled inverse-dynamics head from `state`. Only the warm start trains it, so resuming cannot add one."""
    if module.warm_start.inverse_dynamics is None:
        for key in [key for key in state if key.startswith(f"{prefix}warm_start.inverse_dynamics.")]:
            del state[key]
