"""TD3-CVAE, or anti-exploration (Rezaeifar et al., 2021, arXiv 2106.06431).

b(s, a) = ‖a − decode(s, encode(s, a))‖², from a frozen conditional VAE
V′ = min Q̄(s′, a′) − β_c·b(s′, a′)
actor: β_a·b(s, π(s)) − Q₁(s, π(s))
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ebpo.algorithms.registry import register
from ebpo.algorithms.td3 import TD3, TD3Config
from ebpo.config.fields import setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.losses import compute_squared_distance
from ebpo.models.behavior import ActionVAEModule, AutoencoderConfig


@dataclass
class TD3CVAEConfig(TD3Config):
    behaviour: AutoencoderConfig = field(default_factory=AutoencoderConfig)
    actor_penalty: float = setting(5.0, "β_a, the bonus weight in the actor's loss")
    critic_penalty: float = setting(1.0, "β_c, the bonus weight in the critics' target")
    unit_rewards: bool = setting(False, "Multiply both weights by the range of the rewards")


@register("td3_cvae")
class TD3CVAE(TD3):
    schema = TD3CVAEConfig
    pretraining_modules = (ActionVAEModule,)

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.vae = self.models["behaviour"]
        # The paper scales rewards to [0, 1]; scaling the bonus up instead keeps the same ratio.
        self.scale = spec.reward_high - spec.reward_low if self.config.unit_rewards else 1.0

    def compute_bonus(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.scale * compute_squared_distance(action, self.vae(action, observation))

    def compute_target_penalty(self, batch: Batch, action: Tensor) -> Tensor:
        return self.config.critic_penalty * self.compute_bonus(batch.next_observation, action)

    def actor_loss(self, batch: Batch, action: Tensor) -> Tensor:
        value = self.critic.forward_member(0, batch.observation, action)
        penalty = self.config.actor_penalty * self.compute_bonus(batch.observation, action)
        return (penalty - value).mean()
