"""Model-based offline policy optimization (Yu et al., 2020, arXiv 2005.13239).

SAC on model rollouts, whose rewards are r − λ·maxᵢ‖σᵢ(s, a)‖: the largest standard deviation
that any member predicts for the next observation and the reward.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torchrl.envs.transforms import Transform

from ebpo.algorithms.model_based import ModelBased, ModelBasedConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.transforms import RewardPenalty


@dataclass
class MOPOConfig(ModelBasedConfig):
    penalty_weight: float = setting(1.0, "λ, the weight of the penalty")
    own_units: bool = setting(False, "Measure σ in unscaled units, as published weights assume")


@register("mopo")
class MOPO(ModelBased):
    schema = MOPOConfig

    def make_rollout_transforms(self) -> list[Transform]:
        penalty_fn = partial(self.call_rowwise, self.compute_max_std)
        return [RewardPenalty(penalty_fn, self.config.penalty_weight)]

    def compute_max_std(self, observation: Tensor, action: Tensor) -> Tensor:
        model = self.dynamics
        std = model.predict_all_members(observation, action).log_std.exp()
        if self.config.own_units:  # divided by the reward scale, since rewards are scaled
            std = std * model.target_scale
            frame_scale = model.select_outputs(model.observation_scale)
            std[..., :-1] *= frame_scale / self.spec.reward_scale
        return std.norm(dim=-1, keepdim=True).amax(0)
