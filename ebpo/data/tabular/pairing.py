"""Pairing of each action with the observation that preceded it: `data.alignment`."""

from collections.abc import Collection

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.tabular.cells import reduce_rows
from ebpo.data.tabular.rows import Rows
from ebpo.errors import UserError

MAX_SAMPLE_COUNT = 5000
MIN_SAMPLES_PER_INPUT = 20
MIN_EFFECT_R2 = 0.5  # fraction of an observation's change that the actions explain
MIN_R2_MARGIN = 0.1

_HINT = (
    "If a row holds an action and the observation that resulted from it, set "
    "data.alignment=action_then_observation; if the action was taken after the row's observation, "
    "set data.alignment=observation_then_action"
)


def mark_empty_rows(rows: Rows, names: Collection[str]) -> np.ndarray:
    return np.logical_and.reduce([reduce_rows(np.isnan(rows.values[name])) for name in names])


def reject_reset_rows(rows: Rows, actions: list[str], recorded_rewards: list[str]) -> None:
    """Raise UserError if every episode starts with one row that has no action, or no reward."""
    starts = np.flatnonzero(rows.starts & ~rows.ends)
    for names in filter(None, (actions, recorded_rewards)):
        is_empty = mark_empty_rows(rows, names)
        if len(starts) and is_empty[starts].all() and not is_empty[starts + 1].any():
            hint = _HINT
            if names is not actions:
                hint = f"If it results from the previous row's action, use next(`{names[0]}`) in "
                hint += "data.columns.reward; otherwise set data.alignment=observation_then_action"
            raise rows.make_error(starts[0], names[0], f"no value at the episode's start. {hint}")


def shift_columns(rows: Rows, names: Collection[str]) -> None:
    """Move each value to the previous row. An episode's last row becomes empty."""
    for name in names:
        rows.values[name] = np.roll(rows.values[name], -1, axis=0)
        rows.values[name][rows.ends] = np.nan


def reject_reversed_causality(data: Dataset, origin: str) -> None:
    """Raise UserError if random actions explain the preceding change but not the following one.

    A feedback controller's actions also explain the preceding change. They are excluded by being
    predictable from the previous action and observation, or from the current observation alone.
    """
    rows = np.flatnonzero(~data.ends[:MAX_SAMPLE_COUNT])
    observations, next_observations = data.observations[rows], data.next_observations[rows]
    actions, next_actions = data.actions[rows], data.actions[rows + 1]
    input_count = observations.shape[1] + actions.shape[1]
    if len(rows) < MIN_SAMPLES_PER_INPUT * input_count:
        return
    chance_r2 = (input_count + 8) / len(rows)  # rarely exceeded by independent variables
    is_random = any(  # the earlier observation depends on the direction of the rows
        _compute_r2(next_actions, np.hstack([actions, earlier])) < chance_r2
        for earlier in (observations, next_observations)
    )
    effect_r2 = _compute_r2(next_observations, next_actions, observations)
    if (
        is_random
        and effect_r2 > MIN_EFFECT_R2
        and _compute_r2(next_actions, next_observations) < effect_r2 - MIN_R2_MARGIN
        and _compute_r2(next_observations, actions, observations) < 2 * chance_r2
    ):
        raise UserError(
            f"{origin}: each action explains the change from the previous row, but not the change "
            f"to the next row. If the rows are newest first, set data.columns.time, or "
            "reverse them if there is none. "
            f"{_HINT}"
        )


def _compute_r2(targets: np.ndarray, inputs: np.ndarray, given: np.ndarray | None = None) -> float:
    """Return the largest partial R² of any target on `inputs`, controlling for `given`."""
    targets, inputs = _standardize(targets), _standardize(inputs)
    if given is not None:
        given = _standardize(given)
        targets, inputs = _compute_residuals(targets, given), _compute_residuals(inputs, given)
    explained = targets.var(0) - _compute_residuals(targets, inputs).var(0)
    return float((explained / (targets.var(0) + 1e-9)).max())


def _standardize(values: np.ndarray) -> np.ndarray:
    values = values / (abs(values).max(0).astype(np.float64) + 1e-300)  # prevents overflow
    return (values - values.mean(0)) / (values.std(0) + 1e-12)


def _compute_residuals(targets: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return targets - inputs @ np.linalg.lstsq(inputs, targets)[0]
