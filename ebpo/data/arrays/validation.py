"""Validation of the dtype, shape and values of arrays under D4RL's keys."""

from collections.abc import Mapping

import numpy as np

from ebpo.data.arrays.store import Arrays
from ebpo.errors import UserError

MAX_DISCRETE_ACTION = 31  # integer actions that are all between 0 and this are discrete


def validate_arrays(source: Mapping[str, np.ndarray], origin: str) -> Arrays:
    """Return flags as booleans [rows] and other arrays as floats [rows, size]."""
    arrays = {key: to_matrix(values, key, origin) for key, values in source.items()}
    row_count, size = arrays["observations"].shape
    sizes = {"observations": size, "next_observations": size, "actions": arrays["actions"].shape[1]}
    for key, array in arrays.items():
        if key in ("terminals", "timeouts"):
            arrays[key] = to_flags(array, row_count, key, origin)
            continue
        _check_shape(array, (row_count, sizes.get(key, 1)), f"{origin}: {key}")
        _check_values(array, np.isfinite(array), "finite", f"{origin}: {key}")
        is_integer_action = key == "actions" and array.dtype.kind != "f"
        if is_integer_action and array.min() >= 0 and int(array.max()) <= MAX_DISCRETE_ACTION:
            raise UserError(
                f"{origin} has discrete actions (integers up to {int(array.max())}), which are not "
                "supported; if they are continuous quantities, store them as floats"
            )
        if array.dtype != np.float32:
            arrays[key] = array.astype(np.float64, copy=False)
    return arrays


def to_flags(values: np.ndarray, row_count: int, key: str, origin: str) -> np.ndarray:
    array = to_matrix(values, key, origin)
    _check_shape(array, (row_count, 1), f"{origin}: {key}")
    _check_values(array, (array == 0) | (array == 1), "0 or 1", f"{origin}: {key}")
    return array[:, 0] != 0


def to_matrix(array: np.ndarray, key: str, origin: str) -> np.ndarray:
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or array.size == 0:
        hint = "; images are not supported" if array.ndim > 2 and key == "observations" else ""
        raise UserError(
            f"{origin}: {key} must be a non-empty numeric array with 1 or 2 dimensions, "
            f"got {array.dtype} of shape {array.shape}{hint}"
        )
    return array.reshape(len(array), -1)


def _check_shape(array: np.ndarray, expected: tuple[int, int], label: str) -> None:
    if array.shape != expected:
        raise UserError(f"{label} has shape {array.shape}, expected {expected}")


def _check_values(array: np.ndarray, is_valid: np.ndarray, requirement: str, label: str) -> None:
    if not is_valid.all():
        row, column = np.unravel_index(is_valid.argmin(), is_valid.shape)
        raise UserError(
            f"{label} is {array[row, column]} at row {row}, column {column}; "
            f"it must be {requirement}"
        )
