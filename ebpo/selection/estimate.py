"""Model-based estimates of a policy's return, pessimistic outside the dataset's range."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ebpo import keys
from ebpo.data.dataset import Dataset
from ebpo.models.rollout import rollout_trajectories
from ebpo.nets.mlp import apply_in_chunks
from ebpo.runs.run import Run
from ebpo.selection.ope_model import OPEModel
from ebpo.selection.segments import Segments
from ebpo.transforms.process import ConstraintPenalty

type TensorPolicy = Callable[[Tensor], Tensor]  # on scaled values [members, starts, ·]

# The extrapolation weight rises linearly from 0 to 1 between these out-of-range distances, in
# fractions of the feature's range in the dataset.
EXTRAPOLATION_RANGE = (0.05, 0.5)
# An interval's half-width combines the standard deviation over members and the standard error.
MEMBER_STD_FACTOR, STANDARD_ERROR_FACTOR = 3.0, 2.0
# It also includes a bound on the bias that all members share, in scaled reward per step.
IN_DISTRIBUTION_BIAS, OOD_BIAS = 0.05, 0.25


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    """The fields after `gain` are discounted means over the rollouts' steps."""

    interval: Interval
    gain: Interval  # over the behavior policy, paired by start state
    energy: float  # relative to the dataset's 95th percentile
    ood_fraction: float
    extrapolation_weight: float
    violation_rate: float  # of any constraint


class ReturnEvaluator:
    """Evaluates every policy from the same start states and with the same model noise."""

    reason: str | None = None  # why no policy can be evaluated
    step_biases = IN_DISTRIBUTION_BIAS, OOD_BIAS

    def __init__(self, model: OPEModel, dataset: Dataset, segments: Segments) -> None:
        self.model, self.segments, spec = model, segments, model.spec
        starts = spec.scale_observations(dataset.observations[segments.starts])
        self.starts = torch.from_numpy(starts).expand(model.dynamics.members, -1, -1)
        self.exogenous, self.constraints = None, None
        if (process := dataset.process) and process.exogenous:
            columns = process.exogenous
            future = dataset.next_observations[:, columns][segments.get_indices()]
            future = (future - spec.observation_mean[columns]) / spec.observation_scale[columns]
            values = torch.from_numpy(future).float()
            self.exogenous = values.flatten(1).expand(model.dynamics.members, -1, -1)
        if process and process.constraints:
            self.constraints = ConstraintPenalty(replace(spec, process=process))

        # As in training, the absorbing state has scaled reward 0, so failing cannot avoid costs.
        self.absorbing_reward = spec.reward_shift if spec.can_terminate else 0.0
        nonterminal_rewards = dataset.rewards[~dataset.terminals | dataset.terminals.all()]
        self.min_reward = float(nonterminal_rewards.min())
        self.max_reward = float(nonterminal_rewards.max())
        if spec.ends_in_failure:
            self.min_reward = min(self.min_reward, self.absorbing_reward)

        frames = dataset.observations[:, spec.newest_frame]
        next_frames = dataset.next_observations[:, spec.newest_frame]
        self.low = np.minimum(frames.min(0), next_frames.min(0))
        self.high = np.maximum(frames.max(0), next_frames.max(0))
        self.behavior_returns = segments.compute_returns(dataset.rewards, self.absorbing_reward)

    def evaluate_run(self, run: Run) -> Evaluation:
        return self.evaluate(partial(run.policy.act_in_model, model_spec=self.model.spec))

    def compute_behavior_error(self, behavior: TensorPolicy) -> float:
        """Return the error of the predicted mean scaled reward, for a model of the behavior."""
        error = self.evaluate(behavior, pessimism=False).gain.estimate
        return abs(error) / self.segments.discounts.sum() / self.model.spec.reward_scale

    @torch.no_grad()
    def evaluate(self, policy: TensorPolicy, pessimism: bool = True) -> Evaluation:
        model, spec, discounts = self.model, self.model.spec, self.segments.discounts
        with torch.random.fork_rng([]):
            torch.manual_seed(model.seed)
            steps = rollout_trajectories(
                model.dynamics, policy, self.starts, len(discounts), exogenous=self.exogenous
            )
        # The arrays below have shape [members, starts, horizon].
        valid, terminated, reward = (
            steps[key][..., 0].numpy() for key in (keys.VALID_MASK, keys.TERMINATED, keys.REWARD)
        )
        pairs = (steps[key].flatten(0, 2) for key in (keys.OBSERVATION, keys.ACTION))
        energy = (apply_in_chunks(model.energy, *pairs) - model.energy.threshold).numpy()
        energy = energy.reshape(valid.shape)
        diverged = ~valid & ~(valid & terminated).any(-1, keepdims=True)
        reward = reward.astype(np.float64) * spec.reward_scale + spec.reward_shift
        reward = np.select([valid, diverged], [reward, self.max_reward], self.absorbing_reward)
        extrapolation = np.where(valid, self._compute_extrapolation_weight(steps), diverged)
        total_steps, ood_steps, extrapolated_steps = (
            float((values @ discounts).mean())
            for values in (valid | diverged, np.where(valid, energy > 0, diverged), extrapolation)
        )
        bias = np.dot(self.step_biases, [total_steps - ood_steps, ood_steps]) * spec.reward_scale
        penalty = extrapolation * (reward - np.minimum(reward, self.min_reward))
        # `upper` has max_reward for the steps after a rollout diverges.
        lower, upper = (reward - penalty) @ discounts, reward @ discounts
        violations = np.where(
            valid, self._find_violations(steps), diverged & bool(self.constraints)
        )
        baseline = self.behavior_returns
        return Evaluation(
            _compute_interval(lower, upper, bias, pessimism),
            _compute_interval(lower - baseline, upper - baseline, bias, pessimism),
            energy=float(np.average(energy, weights=valid * discounts)),
            ood_fraction=ood_steps / total_steps,
            extrapolation_weight=extrapolated_steps / total_steps,
            violation_rate=float((violations @ discounts).mean()) / total_steps,
        )

    def _find_violations(self, steps: dict) -> np.ndarray | bool:
        if self.constraints is None:
            return False
        transition = (steps[key] for key in self.constraints.in_keys[1:])
        return (self.constraints.compute_excess(*transition) > 0).any(-1).numpy()

    def _compute_extrapolation_weight(self, steps: dict) -> np.ndarray:
        """Return a weight in [0, 1] from the feature or action furthest outside its range."""
        spec = self.model.spec
        frame = spec.unscale_frame(steps[keys.NEXT_OBSERVATION].numpy())
        span = np.where(self.high > self.low, self.high - self.low, np.inf)
        frame_excess = np.maximum(self.low - frame, frame - self.high) / span
        action_excess = (steps[keys.ACTION].abs().numpy() - 1) / 2  # the model would clip it
        excess = np.maximum(frame_excess.max(-1), action_excess.max(-1))
        return np.interp(excess, EXTRAPOLATION_RANGE, (0, 1))


def compute_behavior_interval(returns: np.ndarray) -> Interval:
    mean, margin = float(returns.mean()), _compute_sampling_margin(returns)
    return Interval(mean, mean - margin, mean + margin)


def _compute_interval(
    lower: np.ndarray, upper: np.ndarray, bias: float, pessimism: bool
) -> Interval:
    """Summarize pessimistic and optimistic returns [members, starts]."""
    return Interval(
        float(lower.mean() - pessimism * lower.mean(1).std(ddof=1)),
        float(lower.mean() - _compute_half_width(lower) - bias),
        float(upper.mean() + _compute_half_width(upper) + bias),
    )


def _compute_half_width(returns: np.ndarray) -> float:
    member_margin = MEMBER_STD_FACTOR * returns.mean(1).std(ddof=1)
    return float(np.hypot(member_margin, _compute_sampling_margin(returns.mean(0))))


def _compute_sampling_margin(returns: np.ndarray) -> float:
    return STANDARD_ERROR_FACTOR * float(returns.std(ddof=1)) / len(returns) ** 0.5
