"""Soft actor-critic (Haarnoja et al., 2018, arXiv 1812.05905).

    V′ = min Q̄(s′, a′) − α·log π(a′|s′),  a′ ~ π
    actor: α·log π(a|s) − min Q(s, a),  a ~ π
    α is tuned so that the policy's entropy matches a target

The policy is not constrained to the data, so this is the baseline without offline regularization.
"""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from ebpo.algorithms.agent import ActorCritic, ActorCriticConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.nets.actors import TanhGaussianActor
from ebpo.nets.multiplier import LagrangeMultiplier


@dataclass
class SACConfig(ActorCriticConfig):
    actor_optimizer: Literal["adam", "soap"] = setting("adam", "SOAP needs fewer updates than Adam")
    actor_decay: bool = setting(False, "Apply cosine decay to the actor's learning rate")
    critic_decay: bool = setting(False, "Decay the critics' learning rate linearly")
    temperature: float = setting(0.2, "Initial α", low=1e-9)
    temperature_lr: float = setting(3e-4, "α's learning rate; 0 holds it fixed")
    target_entropy: float = setting(-1.0, "Per action dimension", low=-100, high=0.69)
    entropy_backup: bool = setting(True, "Include the next state's entropy in the critics' target")


@register("sac")
class SAC(ActorCritic):
    schema = SACConfig

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        config = self.config
        self.actor = TanhGaussianActor(*self.sizes, config.hidden)
        self.temperature = LagrangeMultiplier(config.temperature)
        self.add_optimizer("actor", self.actor, config.actor_lr, kind=config.actor_optimizer)
        self.add_optimizer("temperature", self.temperature, config.temperature_lr)

    def update(self, batch: Batch, phase: int) -> None:
        rate = 1 - self.progress if self.config.critic_decay else 1.0
        self.minimise("critic", self.critic_loss(batch), rate)
        action, log_prob = self.actor.sample(batch.observation)
        rate = self.cosine_decay if self.config.actor_decay else 1.0
        self.minimise("actor", self.actor_loss(batch, action, log_prob), rate)
        self.record(entropy=-log_prob, temperature=self.temperature())
        violation = log_prob + self.config.target_entropy * self.spec.action_size
        self.minimise("temperature", self.temperature.compute_loss(violation))
        self.target_critic.soft_update(self.critic)

    def compute_q(self, critic: nn.Module, observation: Tensor, action: Tensor) -> Tensor:
        return critic(observation, action).amin(0)

    def compute_value(self, observation: Tensor) -> Tensor:
        action, log_prob = self.actor.sample(observation)
        value = self.compute_q(self.target_critic, observation, action)
        return value - self.temperature() * log_prob if self.config.entropy_backup else value

    def compute_next_value(self, batch: Batch) -> Tensor:
        return self.compute_value(batch.next_observation)

    def actor_loss(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Tensor:
        value = self.compute_q(self.critic, batch.observation, action)
        return (self.temperature() * log_prob - value).mean()
