"""Set points and disturbances among the observations, as declared or as detected.

In a closed-loop log, a set point predicts the output without causing it. A dynamics model that
reads it attributes the actuator's effect to the set point.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ebpo.config.schema import Columns
from ebpo.data.dataset import Dataset
from ebpo.data.expression import parse_expression
from ebpo.data.names import find_column, normalize_name
from ebpo.data.process import Process, split_variable
from ebpo.errors import UserError

MAX_CHANGE_FRACTION = 0.05  # of the transitions, for a piecewise-constant column
MIN_STEP_SIZE = 0.25  # in standard deviations; a quantized sensor has smaller steps
MAX_TRACKING_ERROR = 0.7  # of an output from its set point, in the set point's deviations
MAX_ACTION_R2 = 0.9  # above this, a column is an actuator's position
SETPOINT_NAME = re.compile(r"(?<![a-z])(sp\d*|set[ _.-]?points?|setp|target)(?![a-z])")


def declare_roles(data: Dataset, columns: Columns) -> Dataset:
    """Return `data` with the set points and disturbances that `columns` lists."""
    if not (columns.setpoints or columns.disturbances):
        return data
    size = data.measurement_size
    names = data.observation_names[:size]
    setpoints, disturbances = (
        tuple(sorted({i for name in requested for i in find_indices(name, names, size, key)}))
        for key, requested in (
            ("data.columns.setpoints", columns.setpoints),
            ("data.columns.disturbances", columns.disturbances),
        )
    )
    if shared := set(setpoints) & set(disturbances):
        name = names[min(shared)] if names else min(shared)
        raise UserError(f"{name!r} is in both data.columns.setpoints and .disturbances")
    process = replace(data.process or Process(), setpoints=setpoints, disturbances=disturbances)
    if not process.get_outputs(data.measurement_size):
        raise UserError("every observation is a set point or a disturbance; add a measured output")
    return replace(data, process=process)


def find_indices(requested: str, names: Sequence[str], size: int, key: str) -> list[int]:
    """Return a column's index, or those of a column of lists. Without `names`, it is a number."""
    names = names or [str(index) for index in range(size)]
    pattern = re.compile(rf"{re.escape(normalize_name(requested))}\[\d+\]")
    items = [index for index, name in enumerate(names) if pattern.fullmatch(normalize_name(name))]
    return items or [names.index(find_column(requested, names, key))]


def detect_roles(data: Dataset, process: Process) -> tuple[Process, list[str]]:
    """Add the undeclared set points. Return a notice for each, and for other stepwise columns."""
    size, has_setpoints, notices = data.measurement_size, bool(process.setpoints), []
    outputs = process.get_outputs(size)
    stepwise = [index for index in outputs if _is_stepwise(data, index)]
    moving = [index for index in outputs if index not in stepwise]
    compared = set(_find_compared_columns(process, stepwise, moving))
    for index in outputs:
        name, is_stepwise = data.observation_names[index], index in stepwise
        is_named = bool(SETPOINT_NAME.search(normalize_name(name)))
        is_last_output = len(process.get_outputs(size)) == 1
        if index in process.formulas or is_last_output or not (is_named or is_stepwise):
            continue
        is_tracked = any(_tracks(data, other, index) for other in moving if other != index)
        if not is_stepwise and (has_setpoints or not is_tracked or _follows_action(data, index)):
            continue  # an output such as `distance_to_target`
        is_flag = np.isin(data.observations[:, index], (0, 1)).all()  # as in `-cost - alarm`
        if is_named or is_tracked or (index in compared and not is_flag):
            process = replace(process, setpoints=(*process.setpoints, index))
            notices.append(
                f"{name!r} is read as a set point, which does not act on the plant. Confirm that "
                "in data.columns.setpoints or, if it does act, list it in .disturbances."
            )
        else:  # it may be a state, such as an alarm flag
            notices.append(
                f"{name!r} changes only in steps. List it in data.columns.setpoints if it states a "
                "goal, or in .disturbances if no action affects it; until then it is an output."
            )
    return process, notices


def find_stepping_columns(data: Dataset) -> list[int]:
    """Return the observations that jump in normal operation, such as set points and positions."""
    if (process := data.process) is None:
        return []
    return [
        index
        for index in range(data.measurement_size)
        if index in (*process.setpoints, *dict(process.derived))
        or _is_stepwise(data, index)
        or _follows_action(data, index)
    ]


def _is_stepwise(data: Dataset, index: int) -> bool:
    """Return whether a column is constant but for rare, large steps that no action explains."""
    values = data.observations[:, index]
    changes = np.abs(data.next_observations[:, index] - values)
    steps = changes[changes > 0]
    if len(steps) > MAX_CHANGE_FRACTION * len(data) or np.ptp(values) == 0:
        return False
    has_large_steps = not len(steps) or np.median(steps) > MIN_STEP_SIZE * values.std()
    is_quantized = len(steps) > 4 and np.ptp(steps) < 1e-6 * steps.max() < 1e-6 * np.ptp(values)
    return bool(has_large_steps and not is_quantized and not _follows_action(data, index))


def _follows_action(data: Dataset, index: int) -> bool:
    """Return whether the column's change follows from its value and the actions."""
    values = data.observations[:, index]
    change = data.next_observations[:, index] - values
    if not change.any():
        return False
    inputs = np.column_stack([values, data.actions])
    inputs, change = inputs - inputs.mean(0), change - change.mean()
    residual = change - inputs @ np.linalg.lstsq(inputs, change)[0]
    return bool(residual.var() < (1 - MAX_ACTION_R2) * change.var())


def _tracks(data: Dataset, output: int, setpoint: int) -> bool:
    values = data.observations[:, setpoint]
    error = np.abs(data.observations[:, output] - values).mean()
    return bool(error < MAX_TRACKING_ERROR * values.std())


def _find_compared_columns(
    process: Process, candidates: list[int], outputs: list[int]
) -> Iterator[int]:
    """Yield the `candidates` whose difference from one of `outputs` appears in a formula."""
    for expression in (process.reward or "0", *dict(process.derived).values()):
        for node in ast.walk(parse_expression(expression)):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
                operands = (
                    re.findall(r"[a-z]+\d+", ast.unparse(n)) for n in (node.left, node.right)
                )
                columns = {split_variable(names[0])[1] for names in operands if len(names) == 1}
                if columns & set(outputs):
                    yield from columns & set(candidates)
