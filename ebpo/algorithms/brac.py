"""Behavior-regularized actor-critic (Wu et al., 2019, arXiv 1911.11361).

    D(s) ≈ KL(π(·|s) ‖ β(·|s)), from samples; β is a frozen tanh-Gaussian behavior model
    V′ = min Q̄(s′, a′) − α·D(s′) in the value form, and without D in the policy form
    actor: α·D(s) − min Q(s, a)

During a warm-up the actor ignores Q.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ebpo.algorithms.agent import ActorCritic, ActorCriticConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import define_update_count, setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.models.behavior import BehaviorConfig, GaussianBehaviorModule
from ebpo.nets.actors import TanhGaussianActor


@dataclass
class BRACConfig(ActorCriticConfig):
    behaviour: BehaviorConfig = field(default_factory=BehaviorConfig)
    critic_lr: float = 1e-3
    form: Literal["value", "policy"] = setting("value", "Whether the backup includes D")
    alpha: float = setting(0.1, "α, the weight of D")
    samples: int = setting(4, "Actions in the estimate of D", low=1)
    warmup: int | None = define_update_count(
        "Updates in which the actor ignores Q", ratio=0.04, max_updates=20_000, low=0
    )


@register("brac")
class BRAC(ActorCritic):
    schema = BRACConfig
    pretraining_modules = (GaussianBehaviorModule,)

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.behaviour = self.models["behaviour"]
        self.actor = TanhGaussianActor(*self.sizes, self.config.hidden)
        self.add_optimizer("actor", self.actor, self.config.actor_lr)

    def update(self, batch: Batch, phase: int) -> None:
        self.minimise("critic", self.critic_loss(batch))
        self.minimise("actor", self.actor_loss(batch))
        self.target_critic.soft_update(self.critic)

    def sample_with_divergence(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return one sampled action and the estimate of D."""
        actions, log_probs = self.actor.sample(observation, self.config.samples)
        return actions[0], (log_probs - self.behaviour.log_prob(observation, actions)).mean(0)

    def compute_next_value(self, batch: Batch) -> Tensor:
        action, divergence = self.sample_with_divergence(batch.next_observation)
        value = self.target_critic(batch.next_observation, action).amin(0)
        return value - self.config.alpha * divergence if self.config.form == "value" else value

    def actor_loss(self, batch: Batch) -> Tensor:
        action, divergence = self.sample_with_divergence(batch.observation)
        value = self.critic(batch.observation, action).amin(0) * (self.clock >= self.config.warmup)
        self.record(divergence=divergence)
        return (self.config.alpha * divergence - value).mean()
