"""Evaluation of a plant's controllers in models of different structure.

Members of one ensemble share its bias, so their agreement does not reveal a misidentified plant.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebpo.buffers.datamodule import scale_transitions
from ebpo.config.schema import DataConfig
from ebpo.data.dataset import Dataset
from ebpo.data.history import apply_layout, remove_history
from ebpo.data.identification import PlantLog, choose_history
from ebpo.data.plant import identify_plant
from ebpo.data.process import Process
from ebpo.models.dynamics import choose_weight_decay
from ebpo.runs.run import Run
from ebpo.selection.behavior_model import fit_behavior_model
from ebpo.selection.estimate import Evaluation, Interval, ReturnEvaluator, TensorPolicy
from ebpo.selection.ope_model import train_ope_model
from ebpo.selection.problem import Problem
from ebpo.selection.segments import Segments

log = logging.getLogger(__name__)

MODEL_UPDATES = 2500
SETTINGS: dict[str, Any] = {
    "dynamics.lr": 2e-3,
    "dynamics.batch_size": 256,
    "energy.history": False,
}
# Each structure's history, as a multiple of the identified one, and its hidden layers.
STRUCTURES: tuple[tuple[int, list[int]], ...] = ((1, [64, 64]), (2, []), (2, [32]))
MAX_VALIDATION_ERROR = 0.15  # of the behavior policy's mean reward, in scaled rewards
MIN_BIAS = 0.03  # in scaled rewards per step
MIN_VALID_MODELS = 2


def identify_shared_plant(dataset: Dataset, runs: Sequence[Run]) -> Dataset | None:
    """Return `dataset` with the roles and constraints of all `runs`, if it is a plant's log."""
    processes = [run.spec.process or Process() for run in runs]
    constraints = sorted({text for process in processes for text, _ in process.constraints})
    if dataset.process is None or (dataset.frames > 1 and not dataset.past_actions):
        return None
    setpoints = {index for process in processes for index in process.setpoints}
    disturbances = {index for process in processes for index in process.disturbances}
    process = replace(
        dataset.process,
        reward=next(filter(None, (process.reward for process in processes)), None),
        setpoints=tuple(sorted(setpoints - disturbances)),
        disturbances=tuple(sorted(disturbances)),
        settling_time=None,
    )
    if not (dataset.observation_names or process.exogenous):
        return None
    dataset = replace(remove_history(dataset), process=process)
    dataset = identify_plant(dataset, DataConfig(constraints=constraints))[0]
    is_plant = dataset.is_plant or (constraints and not dataset.ends.all())
    return remove_history(dataset) if is_plant else None


class PlantEvaluator:
    """Uses the models that predict the behavior policy's own return, and spans their intervals."""

    def __init__(
        self, dataset: Dataset, problem: Problem, segments: Segments, seed: int, updates: int | None
    ) -> None:
        self.dataset, self.segments = dataset, segments
        frames, max_frames = max(choose_history(dataset), 2), PlantLog(dataset).get_max_history()
        self.evaluators, errors = [], []
        for multiple, hidden in STRUCTURES:
            stacked = apply_layout(dataset, max(frames, min(multiple * frames, max_frames)), True)
            settings = SETTINGS | {"dynamics.hidden": hidden}
            settings["dynamics.weight_decay"] = choose_weight_decay(len(dataset))
            model = train_ope_model(stacked, problem, seed, updates or MODEL_UPDATES, settings)
            evaluator = ReturnEvaluator(model, stacked, segments)
            behavior = fit_behavior_model(scale_transitions(stacked, model.spec), model.spec)
            errors.append(error := evaluator.compute_behavior_error(behavior))
            evaluator.step_biases = (max(MIN_BIAS, error),) * 2
            self.evaluators.append(evaluator)
        self.behavior_returns = evaluator.behavior_returns
        self.absorbing_reward = evaluator.absorbing_reward
        valid = list(compress(self.evaluators, np.less_equal(errors, MAX_VALIDATION_ERROR)))
        log.debug("The models' errors in the behavior policy's mean reward are %s.", errors)
        self.reason = None  # why no policy can be evaluated
        if len(valid) >= MIN_VALID_MODELS:
            self.evaluators = valid
        else:
            self.reason = (
                f"only {len(valid)} of {len(errors)} models predict the behavior policy's own mean "
                f"reward to within {MAX_VALIDATION_ERROR} standard deviations of a reward"
            )

    def evaluate_run(self, run: Run) -> Evaluation:
        results = [item.evaluate(self._make_policy(run, item)) for item in self.evaluators]
        return Evaluation(
            _span_intervals([item.interval for item in results]),
            _span_intervals([item.gain for item in results]),
            float(np.mean([item.energy for item in results])),
            float(np.mean([item.ood_fraction for item in results])),
            max(item.extrapolation_weight for item in results),
            max(item.violation_rate for item in results),
        )

    def _make_policy(self, run: Run, evaluator: ReturnEvaluator) -> TensorPolicy:
        """Return a policy for one rollout. It keeps its own history, whatever the model's is."""
        spec, frames = evaluator.model.spec, run.spec.frames
        starts = apply_layout(self.dataset, frames, True).observations[self.segments.starts]
        older = starts.reshape(len(starts), frames, -1)[:, 1:]
        older = np.broadcast_to(older, (evaluator.model.dynamics.members, *older.shape))

        def act(observation: Tensor) -> Tensor:
            nonlocal older
            frame = spec.unscale_frame(observation.numpy())[..., None, :]
            history = np.concatenate([frame, older], -2)
            older = history[..., :-1, :]
            inputs = history[..., : run.spec.frame_size].reshape(*history.shape[:2], -1)
            return torch.from_numpy(spec.scale_actions(run.policy(inputs)))

        return act


def _span_intervals(intervals: list[Interval]) -> Interval:
    return Interval(
        float(np.mean([item.estimate for item in intervals])),
        min(item.low for item in intervals),
        max(item.high for item in intervals),
    )
