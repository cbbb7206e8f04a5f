"""Resolves the action bounds, rate limits and constraints of a config against a dataset."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.dataset import Bounds, Dataset
from ebpo.data.expression import evaluate_expression, get_variables
from ebpo.data.formula import Formula
from ebpo.data.history import remove_history
from ebpo.data.process import Process, split_variable
from ebpo.data.roles import find_indices
from ebpo.errors import UserError


def resolve_limits(data: Dataset, config: DataConfig, task_bounds: Bounds | None) -> Process:
    """Return the dataset's process with its limits."""
    data, size = remove_history(data), data.actions.shape[1]
    low, high = data.compute_action_bounds(task_bounds)
    is_binary = ((data.actions == low) | (data.actions == high)).all(0) & (low < high)
    for index, key, bounds in _iter_by_action(data, config.action_bounds, "action_bounds"):
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise UserError(f"{key} must be [low, high] with low <= high, got {bounds}")
        if bounds[1] < low[index] or bounds[0] > high[index]:
            observed = f"[{low[index]:g}, {high[index]:g}]"
            raise UserError(f"{key}={bounds} excludes the dataset's whole range {observed}")
        is_binary[index] &= low[index] == bounds[0] == 0 and high[index] == bounds[1]
        low[index], high[index] = bounds
    rate_limits: list[float | None] = [None] * size
    for index, key, limit in _iter_by_action(data, config.rate_limits, "rate_limits"):
        if limit <= 0:
            raise UserError(f"{key} must be > 0, got {limit:g}")
        is_binary[index] &= limit >= high[index] - low[index]
        rate_limits[index] = limit
    return replace(
        data.process or Process(),
        action_low=tuple(low.tolist()),
        action_high=tuple(high.tolist()),
        rate_limits=tuple(rate_limits),
        binary_actions=tuple(np.flatnonzero(is_binary).tolist()),
        constraints=tuple((text, _parse_constraint(text, data)) for text in config.constraints),
    )


def describe_binary_actions(data: Dataset, process: Process) -> Iterator[str]:
    """Yield a notice for each on/off actuator that may be a continuous one in a two-level test."""
    for index in process.binary_actions:
        name = data.action_names[index] if data.action_names else str(index)
        low, high = process.action_low[index], process.action_high[index]
        if (low, high) != (0, 1):
            yield (
                f"{name!r} is only ever {low:g} or {high:g}, so it is read as an on/off actuator. "
                f"If it is continuous, set data.rate_limits.{name} below {high - low:g}."
            )


def _iter_by_action(data: Dataset, values: dict, name: str) -> Iterator[tuple[int, str, Any]]:
    """Yield each action's index, with the key and the value of its setting."""
    for column, value in values.items():
        key = f"data.{name}.{column}"
        for index in find_indices(column, data.action_names, data.actions.shape[1], key):
            yield index, key, value


def _parse_constraint(text: str, data: Dataset) -> str:
    """Return an expression for the constraint's excess, in the dataset's standard deviations."""
    observations, actions = data.observation_names, data.action_names
    if not observations:
        raise UserError("data.constraints needs a table with data.columns")
    columns, key = Columns(observations=list(observations)), "an item of data.constraints"
    quoted = [observations[index] for index in (data.process or Process()).formulas]
    formula = Formula(
        text, observations + actions, "the observations and actions", key, columns, quoted
    )
    match ast.parse(formula.to_expression(observations, actions) or "0", mode="eval").body:
        case ast.Compare(low, [ast.Lt() | ast.LtE()], [high]) | ast.Compare(
            high, [ast.Gt() | ast.GtE()], [low]
        ):
            excess = f"({ast.unparse(low)}) - ({ast.unparse(high)})"
        case _:
            raise formula.make_error(
                "it must be an inequality such as x < 76, without next(action)"
            )
    values = evaluate_on_dataset(excess, data)
    if not np.isfinite(values).all():
        raise formula.make_error("it is not finite in every row")
    return f"({excess}) / {float(values.std()) or 1.0!r}"


def evaluate_on_dataset(expression: str, data: Dataset) -> np.ndarray:
    """Return the value of a Process expression in each transition."""
    data, variables = remove_history(data), {}
    size, is_first = data.observations.shape[1], np.roll(data.ends, 1)
    for name in get_variables(expression):
        row, index = split_variable(name)
        source = data.next_observations if row == "next" else data.observations
        values = source[:, index] if index < size else data.actions[:, index - size]
        variables[name] = (
            np.where(is_first, values, np.roll(values, 1)) if row == "prev" else values
        )
    try:
        return evaluate_expression(expression, variables)
    except TypeError as error:
        raise UserError(
            "a function in data.constraints has the wrong number of arguments"
        ) from error
