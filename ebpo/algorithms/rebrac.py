"""ReBRAC (Tarasov et al., 2023, arXiv 2305.09836).

    V′ = min Q̄(s′, a′) − β₂·‖a′ − â′‖²,  where â′ is the dataset's next action
    actor: β₁·‖π(s) − a‖² − min Q(s, π(s)) / mean|min Q|

The critics have LayerNorm.
"""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor

from ebpo import keys
from ebpo.algorithms.registry import register
from ebpo.algorithms.td3 import TD3, TD3Config
from ebpo.config.fields import setting
from ebpo.learner import Batch
from ebpo.losses import compute_squared_distance, normalize_q


@dataclass
class ReBRACConfig(TD3Config):
    actor_lr: float = 1e-3
    critic_lr: float = 1e-3
    actor_penalty: float = setting(0.05, "β₁, the actor's behavior cloning weight")
    critic_penalty: float = setting(0.01, "β₂, the critics' behavior cloning weight")


@register("rebrac")
class ReBRAC(TD3):
    schema = ReBRACConfig

    def attach(self, transitions: TensorDictBase) -> None:
        next_action = transitions[keys.ACTION].roll(-1, 0)
        super().attach(transitions.copy().set("next_action", next_action))

    def compute_target_penalty(self, batch: Batch, action: Tensor) -> Tensor:
        # At an episode's last step, next_action belongs to the next episode.
        distance = compute_squared_distance(action, batch.next_action).masked_fill(batch.done, 0)
        return self.config.critic_penalty * distance

    def actor_loss(self, batch: Batch, action: Tensor) -> Tensor:
        value = self.critic(batch.observation, action).amin(0)
        distance = compute_squared_distance(action, batch.action).mean()
        return self.config.actor_penalty * distance - normalize_q(value)
