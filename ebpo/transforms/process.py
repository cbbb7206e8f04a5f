"""A Process's expressions on scaled tensors, and the replay of its exogenous columns."""

import ast
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import RandomSampler, ReplayBuffer
from torchrl.envs.transforms import Transform

from ebpo import keys
from ebpo.buffers.replay import make_dataset_buffer
from ebpo.data.episode_index import get_episode_bounds, get_episode_ids
from ebpo.data.expression import COMPARISONS, Evaluator, get_variables
from ebpo.data.process import split_variable
from ebpo.data.spec import Spec
from ebpo.transforms.rewards import RewardTransform

SURROGATE_WIDTH = 0.1  # of a comparison's gradient, in deviations of its operands' difference
# A constraint costs this many scaled rewards per standard deviation, from a margin inside it.
CONSTRAINT_WEIGHT, CONSTRAINT_MARGIN = 50.0, 0.1
SURVIVAL_BONUS = 10.0


class TensorEvaluator(Evaluator):
    """Gives exact values. An inequality has the gradient of a sigmoid instead of 0."""

    library = torch

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def wrap(self, function: Callable) -> Callable:
        return lambda *args: function(*map(self.convert, args))

    def convert(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.double()
        return torch.full((), float(value), dtype=torch.float64, device=self.device)

    def compare(self, comparison: Any, left: Tensor, right: Tensor) -> Tensor:
        exact = COMPARISONS[comparison](left, right).double()
        margin = left - right if comparison in (ast.Gt, ast.GtE) else right - left
        if comparison in (ast.Eq, ast.NotEq) or not margin.requires_grad:
            return exact
        smooth = (margin / (SURROGATE_WIDTH * margin.detach().std() + 1e-12)).sigmoid()
        return exact + (smooth - smooth.detach())

    def select(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        surrogate = (condition - condition.detach()) * (if_true - if_false).detach().nan_to_num()
        return torch.where(condition != 0, if_true, if_false) + surrogate


get_evaluator = cache(TensorEvaluator)


class Expressions(nn.Module):
    """Evaluates expressions in the dataset's units, in float64 to preserve large offsets."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, size = spec, spec.measurement_size
        half_range = (spec.action_high - spec.action_low) / 2
        self.offsets = np.append(
            spec.observation_mean[:size], spec.action_low + half_range
        ).tolist()
        self.scales = np.append(spec.observation_scale[:size], half_range).tolist()

    def forward(
        self, expression: str, observation: Tensor, action: Tensor, next_observation: Tensor
    ) -> Tensor:
        """Return [..., 1] for scaled transitions [..., ·]."""
        size, variables = self.spec.measurement_size, {}
        for name in get_variables(expression):
            row, index = split_variable(name)
            if row == "now" and index >= size:
                scaled = action[..., index - size]
            elif row == "prev" and index < size:
                scaled = observation[..., self.spec.frame_size + index]
            else:  # the newest frame ends with the previous action
                scaled = (next_observation if row == "next" else observation)[..., index]
            variables[name] = scaled.double() * self.scales[index] + self.offsets[index]
            if scaled.requires_grad:  # sqrt and log have no gradient outside their domain
                variables[name].register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return get_evaluator(observation.device)(expression, variables)[..., None]


class ConstraintPenalty(RewardTransform):
    """r ← r − CONSTRAINT_WEIGHT·Σ max(excess + CONSTRAINT_MARGIN, 0), over the constraints.

    Where an episode can fail, that would make failing attractive. The penalty then reduces a bonus
    instead, with the same slope at first.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(keys.OBSERVATION, keys.ACTION, keys.NEXT_OBSERVATION)
        self.expressions = Expressions(spec)
        self.constraints = spec.process.constraints if spec.process else ()

    def compute_excess(self, *transition: Tensor) -> Tensor:
        """Return [..., constraints], positive where an observation, action and next one violate."""
        excess = [self.expressions(expression, *transition) for _, expression in self.constraints]
        return torch.cat(excess, -1).float().nan_to_num(1.0)

    def compute_penalty(self, *transition: Tensor) -> Tensor:
        excess = self.compute_excess(*transition) + CONSTRAINT_MARGIN
        penalty = CONSTRAINT_WEIGHT * excess.relu().sum(-1, keepdim=True)
        if self.expressions.spec.ends_in_failure:
            return -SURVIVAL_BONUS / (1 + penalty / SURVIVAL_BONUS)
        return penalty

    def compute_reward(self, transitions: TensorDictBase) -> Tensor:
        reward, *transition = (transitions[key] for key in self.in_keys)
        return reward - self.compute_penalty(*transition)


class ExogenousReplay(Transform):
    """Replace INDEX by EXOGENOUS: the set points and disturbances of the next `horizon` rows.

    They keep their last values after an episode's end.
    """

    def __init__(self, transitions: TensorDictBase, columns: list[int], horizon: int) -> None:
        super().__init__(in_keys=[keys.INDEX], out_keys=[keys.EXOGENOUS])
        self.values, self.horizon = transitions[keys.NEXT_OBSERVATION][:, columns], horizon
        done = transitions[keys.DONE].flatten().numpy(force=True)
        stops = get_episode_bounds(done)[1][get_episode_ids(done)]
        self.last_indices = torch.from_numpy(stops - 1).to(self.values.device)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        starts = tensordict[keys.INDEX]
        indices = starts + torch.arange(self.horizon, device=starts.device)
        values = self.values[indices.minimum(self.last_indices[starts])]
        return tensordict.exclude(keys.INDEX).set(keys.EXOGENOUS, values.flatten(-2))


def make_start_buffer(
    transitions: TensorDictBase, spec: Spec, horizon: int, sampler: RandomSampler | None = None
) -> ReplayBuffer:
    """Return a buffer of rollout starts: OBSERVATION and, if the dataset has any, EXOGENOUS."""
    starts = transitions.select(keys.OBSERVATION)
    if not (spec.process and spec.process.exogenous):
        return make_dataset_buffer(starts, sampler)
    starts[keys.INDEX] = torch.arange(len(starts), device=starts[keys.OBSERVATION].device)[:, None]
    replay = ExogenousReplay(transitions, spec.process.exogenous, horizon)
    return make_dataset_buffer(starts, sampler).append_transform(replay)


def get_min_reward(spec: Spec) -> float:
    """Return the dataset's lowest scaled reward, less the penalty of a severe violation."""
    return spec.reward_low - CONSTRAINT_WEIGHT * bool(spec.process and spec.process.constraints)
