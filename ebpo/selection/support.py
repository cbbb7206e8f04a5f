"""Checks that a dataset has enough coverage to evaluate any policy, or a particular one."""

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.history import apply_layout
from ebpo.data.limits import evaluate_on_dataset
from ebpo.data.variation import MIN_ACTION_VARIATION, action_variation
from ebpo.runs.run import Run
from ebpo.selection.estimate import Evaluation
from ebpo.selection.segments import Segments

MIN_TRANSITIONS = 200
MIN_PLANT_VARIATION = 0.005  # lower than in `inspect`, since a plant's models are also validated
SAMPLE_SIZE = 2000  # transitions on which a policy's actions are compared with the dataset's
MAX_ACTION_RMSE = 0.1  # in an unexcited action, as a fraction of its range
MAX_EXTRAPOLATION_WEIGHT = 0.5
VIOLATION_TOLERANCE = 5e-4  # fraction of the steps


class Support:
    """Each check returns the reason for its failure, or None."""

    def __init__(self, dataset: Dataset) -> None:
        # A set point's changes excite a plant even under a deterministic controller.
        self.dataset, self.variation = dataset, action_variation(dataset, use_setpoints=False)
        self.min_variation = MIN_PLANT_VARIATION if dataset.is_plant else MIN_ACTION_VARIATION
        self.violation_rate: float | None = None  # of the behavior policy

    def measure_violations(self, segments: Segments) -> None:
        """Use the rows and the weights on which policies are evaluated."""
        if constraints := self.dataset.process and self.dataset.process.constraints:
            violations = [
                evaluate_on_dataset(excess, self.dataset) > 0 for _, excess in constraints
            ]
            total = segments.compute_returns(np.ones(len(self.dataset)), 0).sum()
            count = segments.compute_returns(np.any(violations, 0), 0).sum()
            self.violation_rate = float(count / total)

    def check_dataset_coverage(self) -> str | None:
        dataset, variation = self.dataset, self.variation.max()
        if len(dataset) < MIN_TRANSITIONS:
            return f"the dataset has {len(dataset)} transitions; a model needs {MIN_TRANSITIONS}"
        if variation < self.min_variation:
            return (
                "the behavior policy is deterministic: its actions are constant or a function of "
                f"the state (variation {variation:.2f} < {self.min_variation}), so the dataset "
                "does not show the effect of other actions. Collect data with action noise or "
                "step tests"
            )
        if dataset.timeouts.mean() > 0.5:
            return "most transitions are not consecutive, so the dataset gives no return to compare"
        if np.ptp(dataset.rewards) == 0 and not dataset.terminals.any():
            return "the reward is constant and no episode terminates, so all returns are equal"
        return None

    def check_policy_coverage(self, run: Run, evaluation: Evaluation) -> str | None:
        spec = run.spec
        dataset = apply_layout(self.dataset, spec.frames, spec.past_actions)
        indices = np.random.default_rng(0).permutation(len(dataset))[:SAMPLE_SIZE]
        actions = dataset.actions[indices].clip(spec.action_low, spec.action_high)
        rmse = np.sqrt(np.mean((run.policy(dataset.observations[indices]) - actions) ** 2, 0))
        deviates = rmse > MAX_ACTION_RMSE * (spec.action_high - spec.action_low)
        names = dataset.action_names or [f"action {index}" for index in range(spec.action_size)]
        if unexcited := [
            names[i] for i in np.flatnonzero(deviates & (self.variation < self.min_variation))
        ]:
            return f"it changes {', '.join(unexcited)}, where the behavior policy is deterministic"
        if evaluation.extrapolation_weight > MAX_EXTRAPOLATION_WEIGHT:
            return "most of its rollout steps are far outside the dataset's range"
        logged_rate, rate = self.violation_rate, evaluation.violation_rate
        if logged_rate is not None and rate > logged_rate + VIOLATION_TOLERANCE:
            return (
                f"it is predicted to violate data.constraints in {rate:.2%} of its steps, "
                f"against the behavior policy's {logged_rate:.2%}"
            )
        return None
