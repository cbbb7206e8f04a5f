"""Model-Bellman inconsistency penalized offline policy optimization (Sun et al., ICML 2023).

SAC on model rollouts. The penalty is subtracted from the target, and recomputed at each update:

    U(s, a) = the standard deviation, over members, of the mean min Q̄(s′, a′) that each predicts
    target: r − β·U + γ·min Q̄(s′, a′), with U = 0 for dataset transitions
"""

from dataclasses import dataclass

from torch import Tensor

from ebpo.algorithms.model_based import ModelBased, ModelBasedConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.learner import Batch
from ebpo.models.ensemble import Prediction


@dataclass
class MOBILEConfig(ModelBasedConfig):
    entropy_backup: bool = False
    penalty_weight: float = setting(0.5, "β, the weight of the penalty")
    samples: int = setting(2, "Next states sampled per ensemble member", low=1)
    floor: bool = setting(False, "Clamp targets at 0; only for non-negative rewards")


@register("mobile")
class MOBILE(ModelBased):
    schema = MOBILEConfig
    min_updates_to_compile = 2000

    def compute_inconsistency(self, batch: Batch) -> Tensor:
        prediction = self.dynamics.predict_all_members(batch.observation, batch.action)
        repeated = (part.expand(self.config.samples, *part.shape) for part in prediction)
        step = self.dynamics.step(batch.observation, Prediction(*repeated))
        values = self.compute_value(step.observation)  # [samples, members, batch, 1]
        return values.mean(0).std(0)

    def compute_critic_target(self, batch: Batch) -> Tensor:
        inconsistency = self.compute_inconsistency(batch).masked_fill(batch.real, 0)
        penalty = self.config.penalty_weight * inconsistency
        self.record(penalty=penalty)
        target = super().compute_critic_target(batch) - penalty
        return target.relu() if self.config.floor else target
