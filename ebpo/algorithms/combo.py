"""Conservative offline model-based policy optimization (Yu et al., 2021, arXiv 2102.08363).

SAC on dataset and model transitions in equal parts, with no reward penalty. Each critic adds

    w·(log Σₐ exp Q(s, a) over all transitions − Q(s, a) over dataset transitions)
"""

from dataclasses import dataclass

from torch import Tensor

from ebpo.algorithms.cql import estimate_logsumexp_q
from ebpo.algorithms.model_based import ModelBased, ModelBasedConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.learner import Batch


@dataclass
class COMBOConfig(ModelBasedConfig):
    entropy_backup: bool = False
    real_share: float = setting(0.5, "Fraction of each batch from the dataset", low=0.01, high=1)
    conservative_weight: float = setting(0.5, "w, the weight of the conservative term")
    samples: int = setting(3, "Samples from each of the three proposal distributions", low=1)


@register("combo")
class COMBO(ModelBased):
    schema = COMBOConfig
    min_updates_to_compile = 2000

    def compute_critic_penalty(self, batch: Batch, values: Tensor) -> Tensor:
        dataset_q = values * batch.real * (self.config.batch_size / self.replay.real_count)
        gap = estimate_logsumexp_q(self, batch, self.config.samples) - dataset_q
        return self.config.conservative_weight * gap.mean((1, 2)).sum()
