"""Implicit Q-learning (Kostrikov et al., 2021, arXiv 2110.06169).

    u = min Q̄(s, a) − V(s)
    value: |e − 1[u < 0]|·u²
    V′ = V(s′)
    actor: −min(exp(β·u), 100)·log π(a|s)

Q is evaluated only at the dataset's actions.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ebpo.algorithms.agent import ActorCritic, ActorCriticConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.nets.actors import GaussianActor
from ebpo.nets.mlp import MLP

MAX_WEIGHT = 100


@dataclass
class IQLConfig(ActorCriticConfig):
    expectile: float = setting(0.7, "e, the expectile of Q that V estimates", high=1)
    beta: float = setting(3.0, "β, the inverse temperature of the advantage weights")


@register("iql")
class IQL(ActorCritic):
    schema = IQLConfig

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.actor = GaussianActor(*self.sizes, self.config.hidden)
        self.value = MLP(spec.observation_size, self.config.hidden, 1)
        self.add_optimizer("actor", self.actor, self.config.actor_lr)
        self.add_optimizer("value", self.value, self.config.critic_lr)

    def update(self, batch: Batch, phase: int) -> None:
        self.minimise("critic", self.critic_loss(batch))
        target_q = self.target_critic(batch.observation, batch.action).amin(0)
        advantage = target_q - self.value(batch.observation)
        self.minimise("value", self.compute_value_loss(advantage))
        self.minimise("actor", self.actor_loss(batch, advantage.detach()), self.cosine_decay)
        self.target_critic.soft_update(self.critic)

    def compute_next_value(self, batch: Batch) -> Tensor:
        return self.value(batch.next_observation)

    def compute_value_loss(self, advantage: Tensor) -> Tensor:
        expectile = self.config.expectile
        return (torch.where(advantage < 0, 1 - expectile, expectile) * advantage.square()).mean()

    def actor_loss(self, batch: Batch, advantage: Tensor) -> Tensor:
        weight = (self.config.beta * advantage).clamp_max(math.log(MAX_WEIGHT)).exp()
        return -(weight * self.actor.log_prob(batch.observation, batch.action)).mean()
