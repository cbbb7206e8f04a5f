"""TD3+BC (Fujimoto and Gu, 2021, arXiv 2106.06860).

actor: −α·Q₁(s, π(s)) / mean|Q₁| + (π(s) − a)²
"""

from dataclasses import dataclass

from torch import Tensor

from ebpo.algorithms.registry import register
from ebpo.algorithms.td3 import TD3, TD3Config
from ebpo.config.fields import setting
from ebpo.learner import Batch
from ebpo.losses import compute_bc_loss, normalize_q


@dataclass
class TD3BCConfig(TD3Config):
    alpha: float = setting(2.5, "α, the weight of Q relative to the behavior cloning term")


@register("td3_bc")
class TD3BC(TD3):
    schema = TD3BCConfig

    def actor_loss(self, batch: Batch, action: Tensor) -> Tensor:
        value = self.critic.forward_member(0, batch.observation, action)
        return compute_bc_loss(action, batch.action) - self.config.alpha * normalize_q(value)
