"""TD3 (Fujimoto et al., 2018, arXiv 1802.09477), which three offline baselines build on.

    V′ = min Q̄(s′, a′),  a′ = π̄(s′) + clipped noise

The actor and all targets are updated at every second update. A subclass provides the actor's loss.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ebpo.algorithms.agent import ActorCritic, ActorCriticConfig
from ebpo.config.fields import setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.nets.actors import DeterministicActor
from ebpo.nets.shard import normal_like
from ebpo.nets.target import TargetNetwork


@dataclass
class TD3Config(ActorCriticConfig):
    policy_noise: float = setting(0.2, "Standard deviation of the noise on the target action")
    noise_clip: float = setting(0.5, "Maximum magnitude of that noise")


class TD3(ActorCritic):
    phases = 2

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.actor = DeterministicActor(*self.sizes, self.config.hidden)
        self.target_actor = TargetNetwork(self.actor, self.config.target_rate)
        self.add_optimizer("actor", self.actor, self.config.actor_lr)

    def update(self, batch: Batch, phase: int) -> None:
        self.minimise("critic", self.critic_loss(batch))
        if phase == 1:
            self.minimise("actor", self.actor_loss(batch, self.actor(batch.observation)))
            self.target_actor.soft_update(self.actor)
            self.target_critic.soft_update(self.critic)

    def compute_next_value(self, batch: Batch) -> Tensor:
        action, bound = self.target_actor(batch.next_observation), self.config.noise_clip
        noise = (self.config.policy_noise * normal_like(action)).clamp(-bound, bound)
        action = (action + noise).clamp(-1, 1)
        value = self.target_critic(batch.next_observation, action).amin(0)
        return value - self.compute_target_penalty(batch, action)

    def compute_target_penalty(self, batch: Batch, action: Tensor) -> Tensor | float:
        """Return a term to subtract from V′, given the target action."""
        return 0.0

    def actor_loss(self, batch: Batch, action: Tensor) -> Tensor:
        raise NotImplementedError
