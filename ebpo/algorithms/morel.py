"""Model-based offline reinforcement learning (Kidambi et al., 2020, arXiv 2005.05951).

A pessimistic MDP: a trajectory enters an absorbing state, with a reward below the dataset's, where

    maxᵢⱼ‖fᵢ(s, a) − fⱼ(s, a)‖ > (its largest value on the data) / c

A Gaussian policy is initialized by behavior cloning, and trained by on-policy natural gradients:

    θ ← θ + √(δ / gᵀF⁻¹g)·F⁻¹g
"""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ebpo import keys
from ebpo.algorithms.agent import Agent
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.config.schema import AlgorithmConfig
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.learner.optim.natural_gradient import apply_natural_gradient
from ebpo.losses import compute_gae
from ebpo.models.behavior import BehaviorConfig, DeterministicBehaviorModule
from ebpo.models.dynamics import DynamicsModule
from ebpo.models.rollout import rollout_trajectories
from ebpo.nets.actors import GaussianActor
from ebpo.nets.mlp import MLP, apply_in_chunks
from ebpo.transforms.process import get_min_reward
from ebpo.transforms.rewards import RewardOverride

BASELINE_STEPS = 8


@dataclass
class MOReLConfig(AlgorithmConfig):
    behaviour: BehaviorConfig = field(default_factory=lambda: BehaviorConfig(hidden=[64, 64]))
    batch_size: int = setting(16, "Trajectories per member and iteration", low=1)
    horizon: int = setting(50, "Steps per model rollout", low=BASELINE_STEPS)
    strictness: float = setting(1.0, "c, the divisor of the discrepancy threshold", low=1e-6)
    halting_penalty: float = setting(1.0, "Minimum reward minus the absorbing state's reward")
    step_size: float = setting(0.02, "δ, the normalized step size")
    solver_steps: int = setting(10, "Conjugate-gradient iterations for F⁻¹g", low=1)
    gae: float = setting(0.97, "λ of the advantage estimate", high=1)
    baseline_lr: float = setting(1e-3, "The value baseline's learning rate")


@register("morel")
class MOReL(Agent):
    schema = MOReLConfig
    pretraining_modules = (DynamicsModule, DeterministicBehaviorModule)
    default_updates, updates_per_iteration, block_size = 500, 25, 1
    min_updates_to_compile, compiles_update = 500, False

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.dynamics = self.models["dynamics"]
        self.actor = GaussianActor(*self.sizes, self.config.behaviour.hidden, log_std=-1.0)
        self.actor.net = deepcopy(self.models["behaviour"].net).requires_grad_()
        self.baseline = MLP(spec.observation_size, [64, 64], 1)  # predicts V·(1 − γ)
        self.add_optimizer("baseline", self.baseline, self.config.baseline_lr)

    def attach(self, transitions: TensorDictBase) -> None:
        super().attach(transitions)
        pairs = transitions[keys.OBSERVATION], transitions[keys.ACTION]
        discrepancy = apply_in_chunks(self.compute_discrepancy, *pairs)
        self.threshold = float(discrepancy.max()) / self.config.strictness

    def compute_discrepancy(self, observation: Tensor, action: Tensor) -> Tensor:
        means = self.dynamics.predict_all_members(observation, action).mean[..., :-1]
        return (means[:, None] - means).norm(dim=-1, keepdim=True).amax((0, 1))

    def sample(self, updates: int) -> TensorDictBase:
        """Return rollouts of the current policy: [1, members, horizon, batch]."""
        config, model, scale = self.config, self.dynamics, 1 / (1 - self.config.discount)
        starts = self.dataset_buffer.sample(model.members * config.batch_size)[keys.OBSERVATION]
        starts, policy = starts.unflatten(0, (model.members, -1)), self.actor.sample_action
        steps = rollout_trajectories(
            model, policy, starts, config.horizon, stochastic=False, call=self.call_rowwise
        )
        rollouts = TensorDict(steps, [model.members, config.batch_size, config.horizon])
        pairs = (steps[key].flatten(0, -2) for key in (keys.OBSERVATION, keys.ACTION))
        discrepancy = apply_in_chunks(partial(self.call_rowwise, self.compute_discrepancy), *pairs)
        halted = discrepancy.view_as(rollouts[keys.REWARD]) > self.threshold
        valid = rollouts[keys.VALID_MASK] & (halted.cumsum(-2) == halted)

        halt_reward = min(get_min_reward(self.spec), 0) - config.halting_penalty
        rollouts = RewardOverride("halted", halt_reward * scale)(rollouts.set("halted", halted))
        value = scale * self.baseline(rollouts[keys.OBSERVATION])
        next_value = scale * self.baseline(rollouts[keys.NEXT_OBSERVATION])
        next_value = next_value.masked_fill(halted | rollouts[keys.TERMINATED], 0)
        td_error = (rollouts[keys.REWARD] + config.discount * next_value - value) * valid
        advantage = compute_gae(td_error, config.discount * config.gae)
        deviation = advantage - (advantage * valid).sum() / valid.sum()
        std = ((deviation * valid).square().sum() / (valid.sum() - 1)).sqrt()
        rollouts = rollouts.select(keys.OBSERVATION, keys.ACTION)
        rollouts["target"] = (value + advantage) / scale
        rollouts["advantage"] = deviation / (std + 1e-6)
        rollouts["weight"] = valid / valid.float().mean()
        rollouts["halted"] = halted & valid
        return rollouts.transpose(1, 2).unsqueeze(0)

    def update(self, batch: Batch, phase: int) -> None:
        config = self.config
        log_prob = self.actor.log_prob(batch.observation, batch.action)
        objective = (batch.weight * batch.advantage * log_prob).mean()
        # The KL divergence from the current policy, to second order: its Hessian is F.
        mean, log_std = self.actor(batch.observation), self.actor.log_std
        shift = (mean - mean.detach()) / log_std.detach().exp()
        kl = (batch.weight * shift.square()).sum(-1).mean() / 2
        kl = kl + (log_std - log_std.detach()).square().sum()
        apply_natural_gradient(self.actor, objective, kl, config.step_size, config.solver_steps)
        with torch.no_grad():
            log_std.clamp_(min=-2.5)
        for offset in range(BASELINE_STEPS):
            index = slice(None), slice(offset, None, BASELINE_STEPS)
            error = self.baseline(batch.observation[index]) - batch.target[index]
            self.minimise("baseline", (batch.weight[index] * error.square()).mean())
        self.record(halted=batch.halted.sum(1))
