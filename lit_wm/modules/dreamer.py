"""Dreamer, which is also the base class of the agents with several branches."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from lit_wm.common.errors import check_fraction
from lit_wm.datamodules import get_datamodule
from lit_wm.engine.batches import Batch
from lit_wm.engine.compilation import piece
from lit_wm.engine.fast_module import Losses
from lit_wm.engine.fast_path import FastPath
from lit_wm.engine.updater import Group
from lit_wm.envs import EnvSpec
from lit_wm.modules.world_model_agent import WorldModelAgent
from lit_wm.networks.actor_critic import ActorCritic, ActorCriticConfig
from lit_wm.networks.actors import make_actor
from lit_wm.networks.branch import Branch, NetworkOverrides, Posterior, Vision
from lit_wm.networks.dynamics import DynamicsFactory
from lit_wm.networks.heads import BernoulliHead, GaussianHead, RewardScale, ScalarHead, TwoHotHead
from lit_wm.networks.inverse_dynamics import InverseDynamicsHead
from lit_wm.networks.latent import make_latent
from lit_wm.networks.model_losses import compute_image_loss, compute_kl_loss
from lit_wm.networks.planes import PlaneLayout
from lit_wm.networks.rssm import RSSM
from lit_wm.networks.vectors import VectorDecoder, VectorEncoder
from lit_wm.settings.constructors import instantiate_class_paths

COOL_LR_FACTOR = 0.25
COMPILE_BREAK_EVEN_UPDATES = 10_000
Terms = dict[str, Tensor]


class Dreamer(WorldModelAgent):
    """A world model, with an actor and a critic that are trained on its imagined trajectories.

    The defaults combine DreamerV1 and DreamerV3. The preset `paper` selects the former, and `v3` the latter.

    Args:
        env: The environment specification.
        vision: conv is Dreamer's encoder and decoder. patches uses dense layers on a patch grid, and is much faster.
        cnn_depth: Channels of the first convolution (doubled in each later one), or of each patch.
        deter_size: Units of the recurrent state.
        stoch_size: Variables of the stochastic state.
        stoch_classes: Classes of each stochastic variable. With null the variables are Gaussian.
        mlp_width: Units in each hidden layer of the heads.
        mlp_depth: Hidden layers of each head. With null, 2 for the reward, 3 for the value and 4 for the actor.
        normed_layers: Layer norm and SiLU in every layer, in place of ELU and ReLU.
        two_hot: Predict reward and value as distributions over bins of their symlog.
        actor: The distribution of continuous actions: a Gaussian squashed by tanh, or a clipped one. In actions that
            also have choices, it is always clipped.
        reference_size: Pixel errors are scaled to a square frame of this side, so that the other losses' weights are
            independent of the frame size. With null they are unscaled sums.
        sampled_pixels: Minimum random pixels of each camera's frame in an update's image losses. null uses all.
        kl_weight: Weight of each branch's KL.
        prior_kl_weight: KL balancing: the prior's gradient has this weight, and the posterior's has kl_weight.
        free_nats: Lower bound on each branch's mean KL, or on each step's if the KL is balanced.
        reward_weight: Weight of the reward loss.
        continuation_weight: Weight of the continuation loss, where episodes terminate.
        inverse_dynamics_weight: Weight of a loss that predicts the agent's action from consecutive task embeddings,
            so that the encoder represents what the agent controls.
        horizon: States in an imagined trajectory.
        imagine_last: Imagine from only this many states at the end of each sequence. With null, from all.
        learn_at_start: Also train the actor and the critic at each imagined trajectory's replayed start state.
        subtract_baseline: Subtract the state's value from each return, also when backpropagating through the dynamics.
        discount: Discount factor per action.
        return_lambda: Lambda of the lambda-return.
        reinforce: Train the actor by REINFORCE, not through the dynamics. With null, only if actions have choices.
        entropy_weight: Weight of a bonus for the actor's entropy.
        target_entropy: With continuous actions, the entropy weight adapts to reach this many nats per dimension.
        normalise_returns: Divide returns by the running range between their 5th and 95th percentiles.
        normalise_rewards: Divide rewards by a factor that keeps the largest so far between 1 and 10.
        slow_critic_rate: Update rate of a moving average of the critic, towards which the critic is regularised.
        exploration_noise: During collection, the standard deviation of action noise, or the epsilon-greedy rate.
        model_lr: Learning rate of the world model.
        actor_lr: Learning rate of the actor.
        critic_lr: Learning rate of the critic.
        cool_after: Simulator steps after which the three learning rates are quartered, to stabilise the policy.
        grad_clip: Maximum gradient norm of each parameter group.
        fast: How an update is executed.
        encoder: The task branch's encoder. It maps pixels [N, H, W, 3] in [-0.5, 0.5] to [N, E].
        dynamics: The task branch's dynamics model: a class that implements Dynamics, or an instance of RSSM.
        decoder: The task branch's decoder. It maps features [N, F] to [N, H, W, 3], or to 6 channels in AD3 and TIA.
    """

    adjustable = (
        *WorldModelAgent.adjustable,
        *("*_lr", "*_weight", "free_nats", "horizon", "discount", "return_lambda", "exploration_noise", "grad_clip"),
        *("imagine_last", "cool_after", "sampled_pixels"),
    )
    optional_heads: ClassVar[tuple[str, ...]] = ("inverse_dynamics",)
    decoder_channels = 3

    def __init__(
        self,
        env: EnvSpec,
        cnn_depth: int = 16,
        deter_size: int = 128,
        stoch_size: int = 32,
        stoch_classes: int | None = None,
        mlp_width: int = 128,
        mlp_depth: int | None = 2,
        normed_layers: bool = True,
        two_hot: bool = False,
        actor: Literal["squashed", "clipped"] = "squashed",
        kl_weight: float = 0.03,
        prior_kl_weight: float | None = 0.15,
        free_nats: float = 1.0,
        reward_weight: float = 10.0,
        continuation_weight: float = 10.0,
        horizon: int = 5,
        discount: float = 0.95,
        return_lambda: float = 0.95,
        reinforce: bool | None = None,
        entropy_weight: float = 4e-3,
        normalise_returns: bool = True,
        slow_critic_rate: float | None = 0.05,
        exploration_noise: float = 0.0,
        model_lr: float = 1.5e-3,
        actor_lr: float = 8e-4,
        critic_lr: float = 1e-3,
        grad_clip: float = 100.0,
        fast: FastPath = FastPath(),
        vision: Vision = "patches",
        imagine_last: int | None = None,
        learn_at_start: bool = True,
        subtract_baseline: bool = True,
        inverse_dynamics_weight: float = 3.0,
        target_entropy: float | None = -1.5,
        encoder: nn.Module | None = None,
        dynamics: RSSM | DynamicsFactory | None = None,
        decoder: nn.Module | None = None,
        cool_after: int | None = 400_000,
        reference_size: int | None = 32,
        normalise_rewards: bool = True,
        sampled_pixels: int | None = 1024,
    ) -> None:
        super().__init__(env, fast)
        if decoder is not None:
            self.check_has_decoder("model.decoder")
        check_fraction("model", exploration_noise=exploration_noise if env.action_classes else None)
        self.mlp_width, self.normed_layers, self.exploration_noise = mlp_width, normed_layers, exploration_noise
        if vision == "patches":  # The update is many small operations, which benefit from fusion but not threads.
            self.compile_break_even, self.default_threads = COMPILE_BREAK_EVEN_UPDATES, 1
        self.cool_after, self.imagined = cool_after, slice(-imagine_last if imagine_last else None, None)
        self.kl_settings = free_nats, kl_weight, prior_kl_weight
        self.model_lr, self.actor_lr, self.critic_lr, self.grad_clip = model_lr, actor_lr, critic_lr, grad_clip
        self.pixel_weight = reference_size**2 / math.prod(env.camera_shape) if reference_size else 1.0
        self.pixel_stride = max(1, math.prod(env.camera_shape) // sampled_pixels) if sampled_pixels else 1
        decodes_vector = self.has_decoder and env.vector_size > 0
        self.loss_weights = {
            "image_loss": self.pixel_weight * self.decodes_images,
            "kl_task_loss": 1.0,  # compute_kl applies kl_weight and prior_kl_weight.
            "reward_loss": reward_weight * env.has_rewards,
            "continuation_loss": continuation_weight * env.terminates,
            "vector_loss": float(decodes_vector),
        }
        self._branch_sizes = cnn_depth, deter_size, stoch_size
        self._stoch_classes, self._vision = stoch_classes, vision
        vectors = VectorEncoder(env.vector_size, mlp_width, normed_layers) if env.vector_size else None
        overrides = instantiate_class_paths(NetworkOverrides(encoder, dynamics, decoder))
        self.task = self.make_branch(env.action_size, overrides=overrides, vectors=vectors)

        def make_head[H](head_class: Callable[..., H], default_depth: int, *sizes: Any) -> H:
            return head_class(self.task.feature_size, *sizes, mlp_width, mlp_depth or default_depth, normed_layers)

        scalar_class: Callable[..., ScalarHead] = TwoHotHead if two_hot else GaussianHead
        self.reward = make_head(scalar_class, 2)
        self.reward_scale = RewardScale() if normalise_rewards else None
        self.continuation = make_head(BernoulliHead, 3) if env.terminates else None
        self.vector_decoder = make_head(VectorDecoder, 2, env.vector_size) if decodes_vector else None
        self.inverse_dynamics = self.make_inverse_head("inverse_dynamics_loss", inverse_dynamics_weight, self.task)
        config = ActorCriticConfig(
            horizon=horizon,
            discount=discount,
            lambda_=return_lambda,
            reinforce=bool(env.action_classes) if reinforce is None else reinforce,
            entropy_weight=entropy_weight,
            normalise_returns=normalise_returns,
            slow_critic_rate=slow_critic_rate,
            learn_at_start=learn_at_start,
            subtract_baseline=subtract_baseline,
            target_entropy=target_entropy if entropy_weight and not env.action_classes else None,
        )
        policy = make_head(make_actor, 4, env.action_size, env.action_classes, actor)
        self.behaviour = ActorCritic(policy, make_head(scalar_class, 3), config)

    def make_branch(self, action_size: int, scale: float = 1.0, **kwargs: Any) -> Branch:
        depth, deter_size, stoch_size = (math.ceil(scale * size) for size in self._branch_sizes)
        sizes = self.env.frame_shape, action_size, self.decoder_channels * self.has_decoder, depth, deter_size
        return Branch(*sizes, make_latent(stoch_size, self._stoch_classes), self.normed_layers, self._vision, **kwargs)

    def make_inverse_head(self, term: str, weight: float, branch: Branch) -> InverseDynamicsHead | None:
        """Register `weight` for `term`, and return an inverse-dynamics head on `branch`, or None if `weight` is 0."""
        self.loss_weights[term] = weight
        sizes = branch.embedding_size, branch.rssm.input_sizes[0], self.mlp_width
        return InverseDynamicsHead(*sizes) if weight else None

    def on_train_epoch_start(self) -> None:
        reduce_lr = self.cool_after is not None and get_datamodule(self.trainer).state.schedule.target > self.cool_after
        self.scale_learning_rates(COOL_LR_FACTOR if reduce_lr else 1.0)

    def losses(self, batch: Batch) -> Losses:
        """Return the objectives on `batch` (`model_loss`, `actor_loss` and `critic_loss`), and the metrics to log."""
        posteriors = self.observe(batch)
        task = posteriors["task"]
        behaviour = self.compute_behaviour_losses(task, batch)
        terms, metrics = self.compute_reconstruction_terms(posteriors, batch) if self.decodes_images else ({}, {})
        for name, posterior in posteriors.items():
            terms[f"kl_{name}_loss"], metrics[f"kl_{name}"] = self.compute_kl(getattr(self, name), posterior)
        terms |= self.compute_head_losses(task, batch)
        if head := self.inverse_dynamics:
            terms["inverse_dynamics_loss"] = head.compute_loss(task.embedding, batch["action"], batch["is_first"])
        terms |= self.extra_terms(posteriors, batch)
        model_loss = self.sum_weighted_losses(terms, self.get_loss_factors())
        return Losses({"model_loss": model_loss} | behaviour, terms | metrics)

    def compute_reconstruction_terms(self, posteriors: dict[str, Posterior], batch: Batch) -> tuple[Terms, Terms]:
        """Return the loss terms and the metrics that compare the decoded `posteriors` with the frames of `batch`."""
        return {"image_loss": self._compute_image_loss(posteriors["task"].feature, batch["image"])}, {}

    def get_loss_factors(self) -> Terms:
        """Return the factors on `loss_weights` that change during training."""
        return {}

    def extra_terms(self, posteriors: dict[str, Posterior], batch: Batch) -> Terms:
        """Return a subclass's additional terms of the model loss, by name. Each needs an entry in `loss_weights`."""
        return {}

    def compute_behaviour_losses(self, task: Posterior, batch: Batch) -> Terms:
        """Return `actor_loss` and `critic_loss`. Call it before the model losses, to overlap them on a side stream."""
        if not self.env.has_rewards:
            return {}
        start, nonterminal = task.feature[self.imagined].flatten(0, 1), batch["discount"][self.imagined].flatten()
        with self.streams.fork_stream("imagination", reads=[start, nonterminal]):
            return self.behaviour.compute_losses(start, nonterminal, self.task.rssm, self.reward, self.continuation)

    @piece
    def _compute_image_loss(self, feature: Tensor, image: Tensor) -> Tensor:
        layout = self.sample_loss_layout(image.device)
        return layout.stride * compute_image_loss(self.task.decode_planes(feature, layout)[0], layout.to_planes(image))

    def sample_loss_layout(self, device: torch.device) -> PlaneLayout:
        """Return the layout of the pixels in the image losses: a random sample in training, and otherwise all."""
        return self.task.plane_layout.sample_pixels(self.pixel_stride if self.training else 1, device)

    @piece
    def compute_kl(self, branch: Branch, posterior: Posterior) -> tuple[Tensor, Tensor]:
        """Return the KL loss of `posterior` after free nats and weights, and its unweighted mean KL."""
        latent, prior = branch.rssm.latent, branch.rssm.compute_prior_stats(posterior.feature)
        mean_kl = latent.compute_kl(posterior.stats, prior).mean().detach()
        return compute_kl_loss(latent, posterior.stats, prior, *self.kl_settings), mean_kl

    @piece
    def compute_head_losses(self, task: Posterior, batch: Batch) -> Terms:
        """Return the reward, continuation and vector losses on `batch`, for those that the environment provides."""
        terms = {}
        if self.env.has_rewards:
            if self.reward_scale:
                self.reward_scale.track_rewards(batch["reward"])
            reward = batch["reward"] / self.get_reward_scale()
            terms["reward_loss"] = self.reward.compute_loss(task.feature, reward).mean()
        if self.continuation is not None:
            terms["continuation_loss"] = self.continuation.compute_loss(task.feature, batch["discount"]).mean()
        if self.vector_decoder is not None:
            terms["vector_loss"] = self.vector_decoder.compute_loss(task.feature, batch["vector"])
        return terms

    def groups(self) -> dict[str, Group]:
        """Return the optimiser's parameter groups by name, each with its learning rate and maximum gradient norm."""
        return self.get_model_groups() | {
            "actor": Group([self.behaviour.actor, self.behaviour.temperature], self.actor_lr, self.grad_clip),
            "critic": Group([self.behaviour.critic, self.behaviour.return_scale], self.critic_lr, self.grad_clip),
        }

    def get_model_groups(self) -> dict[str, Group]:
        return {"model": Group([self.task, *self.list_heads()], self.model_lr, self.grad_clip)}

    def make_optional_group(self, name: str, head: nn.Module | None) -> dict[str, Group]:
        return {name: Group([head], self.model_lr, self.grad_clip)} if head else {}

    def list_heads(self) -> list[nn.Module | None]:
        """Return the heads trained with the task branch. The optional one is last, so saved optimiser states align."""
        return [self.reward, self.reward_scale, self.continuation, self.vector_decoder, self.inverse_dynamics]
