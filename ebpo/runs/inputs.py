"""Validation of the observations and actions that a user passes to a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebpo.data.expression import evaluate_expression
from ebpo.data.names import find_column, normalize_name
from ebpo.data.process import Process
from ebpo.errors import UserError


def validate_array(
    values: Any, parameter: str, size: int, names: tuple[str, ...], process: Process | None = None
) -> np.ndarray:
    """Return `values` as float64 [..., size].

    If `names` are known, a dict, a DataFrame or a Series is read by name. It may omit the
    observations that `process` derives from other ones.
    """
    if not isinstance(values, np.ndarray) and _has_names(values, names):
        values = _read_by_name(_flatten_mapping(values), parameter, names, process or Process())
    array = np.array(values, np.float64, copy=None, ndmin=1)
    if array.shape[-1] != size:
        raise UserError(f"{parameter} must have shape (..., {size}), got {array.shape}")
    if np.count_nonzero(np.isfinite(array)) < array.size:
        index = np.argwhere(~np.isfinite(array))[0]
        raise UserError(f"{parameter} must be finite, got NaN or infinity at index {index}")
    return array


def _has_names(values: Any, names: tuple[str, ...]) -> bool:
    labels = values.axes[-1] if names and hasattr(values, "axes") else ()
    return isinstance(values, Mapping) or any(isinstance(label, str) for label in labels)


def _read_by_name(
    columns: dict[str, Any], parameter: str, names: tuple[str, ...], process: Process
) -> np.ndarray:
    if not names:
        raise UserError(f"{parameter} must be an array, because the dataset has no column names")
    known, arrays = set(map(normalize_name, columns)), {}
    derived = {i: text for i, text in process.derived if normalize_name(names[i]) not in known}
    for index, name in enumerate(names):
        key, _, position = name.removesuffix("]").rpartition("[")
        if normalize_name(name) not in known and position.isdigit() and key in columns:
            vectors = np.atleast_1d(np.asarray(columns[key], dtype=np.float64))  # `key[position]`
            expected = sum(other.startswith(f"{key}[") and "[t-" not in other for other in names)
            if vectors.shape[-1] != expected:
                reason = f"must have shape (..., {expected}), got {vectors.shape}"
                raise UserError(f"{parameter}[{key!r}] {reason}")
            arrays[index] = vectors[..., int(position)]
        elif index not in derived:
            column = columns[find_column(name, list(columns), parameter)]
            arrays[index] = np.asarray(column, dtype=np.float64)
    variables = {f"now{index}": array for index, array in arrays.items()}
    arrays |= {index: evaluate_expression(text, variables) for index, text in derived.items()}
    return np.stack(np.broadcast_arrays(*(arrays[index] for index in range(len(names)))), -1)


def _flatten_mapping(values: Any, prefix: str = "") -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, Mapping)
        columns |= (
            _flatten_mapping(value, f"{prefix}{key}/") if is_nested else {f"{prefix}{key}": value}
        )
    return columns
