"""An SCMA module's candidate denoisers: their policies, their scores, and the selection of one."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import torch

from lit_wm.common.errors import make_unknown_name_error
from lit_wm.common.names import DENOISERS
from lit_wm.datamodules import OfflineDataModule, OnlineDataModule, get_datamodule, get_datamodule_as
from lit_wm.engine.batches import Batch, to_rows
from lit_wm.engine.fast_module import FastModule
from lit_wm.engine.logs import log_scalars
from lit_wm.engine.protocols import PolicyEvaluator, SupportsDenoising
from lit_wm.envs.episode import Episode, compute_return
from lit_wm.evaluation.denoising import compute_action_error, compute_paired_errors
from lit_wm.evaluation.external_policy import ExternalPolicyRunner
from lit_wm.evaluation.policy_runner import PolicyRunner
from lit_wm.evaluation.rollout import disable_distractors
from lit_wm.networks.denoisers import Denoiser

if TYPE_CHECKING:
    from lit_wm.modules.scma import SCMA


class DenoiserSet:
    """The candidates are those of `DENOISERS` that `module` has, and `latest`, the denoiser being trained."""

    def __init__(self, module: SCMA) -> None:
        self._module = module
        self._runners: dict[Denoiser | None, PolicyRunner] = {}  # Cached, because each has its own CUDA graphs.
        self.raw_spaces: tuple[gym.Space, gym.Space] | None = None
        """The environment's observation and action spaces, if `model.policy` acts in them."""

    @property
    def chosen(self) -> str:
        """The denoiser that `act`, `denoise`, `test`, the wrappers and the exports use."""
        return (self._module.choice and self._module.choice.chosen) or "adapted"

    def get_denoisers(self) -> dict[str, Denoiser | None]:
        module = self._module
        adapted = module.choice.best if module.choice and module.choice.chosen else module.denoiser
        warm_start = {"warm_start": module.warm_denoiser} if module.warm_start.updates else {}
        return {"latest": module.denoiser, "adapted": adapted, **warm_start, "unadapted": None}

    def get_denoiser(self, name: str | None = None) -> Denoiser | None:
        """Return the denoiser called `name`, by default the chosen one. `unadapted` is None."""
        if name not in (None, *self.get_denoisers()):
            raise make_unknown_name_error("denoiser", str(name), set(DENOISERS) & set(self.get_denoisers()))
        return self.get_denoisers()[name or self.chosen]

    def get_policy_runner(self, name: str | None = None) -> PolicyRunner:
        """Return the pretrained agent's runner, whose frames pass through the denoiser called `name`."""
        if (denoiser := self.get_denoiser(name)) not in self._runners:
            module, network = self._module, self._module.agent.make_policy_network(denoiser)
            self._runners[denoiser] = PolicyRunner(module, network, module.agent.env, module.exploration_noise)
        return self._runners[denoiser]

    def get_policy_runners(self) -> dict[str, SupportsDenoising]:
        """Return a runner for each candidate: that of `model.policy` if it is set, and otherwise the agent's."""
        path, env = self._module.policy_path, self._module.env
        runners = {name: self.get_policy_runner(name) for name in self.get_denoisers()}
        if path and self.raw_spaces:
            return {name: ExternalPolicyRunner(path, runners[name].network, env, self.raw_spaces) for name in runners}
        return dict(runners)

    def finish_evaluation(self, episodes: list[Episode], evaluate: PolicyEvaluator | None) -> None:
        """Log the baselines and the errors on `episodes`, which are `latest`'s, and update the selection."""
        module, trainer, runners = self._module, self._module.trainer, self.get_policy_runners()
        by_name, schedule = {"latest": episodes} if evaluate else {}, get_datamodule(trainer).state.schedule
        if evaluate and (schedule.first_cycle or schedule.last_cycle):
            by_name |= {name: evaluate(runners[name], name) for name in DENOISERS[1:] if name in runners}
        if evaluate and trainer.is_global_zero:
            log_scalars(trainer, "denoising", compute_paired_errors(runners, episodes, "latest"))
        if module.choose_by and trainer.state.fn == "fit":
            returns = {name: fmean(map(compute_return, group)) for name, group in by_name.items() if group}
            errors = self.select_denoiser(returns, [to_rows(episode) for episode in episodes])
            log_scalars(trainer, "denoising", {f"action_error_{name}": error for name, error in errors.items()})

    def select_denoiser(self, returns: dict[str, float], episodes: list[Batch]) -> dict[str, float]:
        """Select by the known `returns`, and then by each denoiser's action error on `episodes`, which is returned."""
        module, errors = self._module, {}
        if module.choice and module.choose_by != "return":
            returns = {}
            module.choice.returns.zero_()  # A resumed run may hold some from before reward_weight became 0.
        if module.warm_start.inverse_dynamics:
            with module.use_inference_mode():
                for name, runner in self.get_policy_runners().items():
                    errors[name] = compute_action_error(runner, module.warm_start.predict_actions, episodes)
        if module.choice and (errors or returns):
            module.choice.update_selection(module.denoiser, returns, errors or dict.fromkeys(self.get_denoisers(), 0.0))
        return errors

    def compute_test_results(self, episodes: list[Episode], evaluate: PolicyEvaluator) -> dict[str, Any]:
        """Return each candidate's returns and paired error, and the clean returns. `episodes` are the chosen one's."""
        runners = self.get_policy_runners()
        results: dict[str, Any] = compute_paired_errors(runners, episodes, self.chosen) | {"chosen": self.chosen}
        for name in filter(runners.__contains__, DENOISERS):
            group = episodes if name == self.chosen else evaluate(runners[name], name)
            results[f"returns_{name}"] = list(map(compute_return, group))
        if (data := get_datamodule_as(self._module.trainer, OnlineDataModule)).env.distractors:
            with disable_distractors(data):
                results["returns_clean"] = list(map(compute_return, evaluate(runners["unadapted"], "clean")))
        return results

    def score_recordings(self, model: FastModule, data: OfflineDataModule) -> dict[str, Any]:
        """Return the losses of `model` on the held-out recordings of `data`, denoised by each candidate."""
        data.state.trained_content_ids = data.state.trained_content_ids | self._module.trained_on
        data.check_has_held_out()
        data.spec.check_matches(self._module.to(model.device).env, "The denoiser", "image_size", "cameras")
        runners, results = self.get_policy_runners(), dict[str, Any]()
        for name in filter(runners.__contains__, DENOISERS):
            torch.manual_seed(data.seed)
            results[f"losses_{name}"] = _compute_mean_losses(model, runners[name], data.iterate_held_out_batches())
        return results | {"chosen": self.chosen, "losses_denoised": results[f"losses_{self.chosen}"]}


def _compute_mean_losses(model: FastModule, runner: SupportsDenoising, batches: Iterable[Batch]) -> dict[str, float]:
    sums, transition_count = Counter[str](), 0
    for batch in batches:
        transition_count += (size := batch["is_first"][1:].numel())
        losses = model.evaluate_losses(batch | {"image": runner.denoise(batch["image"])})
        sums.update({name: size * value for name, value in losses.items()})
    return {name: total / transition_count for name, total in sums.items()}
