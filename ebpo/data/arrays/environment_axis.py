"""Arrays of shape [time, environment, ...] or [environment, time, ...]."""

import logging

import numpy as np

from ebpo.data.arrays.boundaries import ENVIRONMENT_IDS, FLAG_ROLES
from ebpo.data.arrays.resets import are_resets
from ebpo.data.arrays.store import Arrays
from ebpo.errors import UserError

log = logging.getLogger(__name__)

MIN_CORRELATION_GAP = 0.3  # between the lag-1 autocorrelations along the two axes


def merge_environment_axis(arrays: Arrays, time_axis: int | None, origin: str) -> Arrays:
    """Concatenate the environments' sequences, and add `ENVIRONMENT_IDS`."""
    if arrays["observations"].ndim != 3 or arrays["observations"].dtype.kind not in "biuf":
        raise UserError(
            f"{origin}: with an environment axis, observations must be numeric with 3 dimensions, "
            f"got shape {arrays['observations'].shape}; images are not supported"
        )
    if (_infer_time_axis(arrays, origin) if time_axis is None else time_axis) == 0:
        arrays = {key: a.swapaxes(0, 1) if a.ndim > 1 else a for key, a in arrays.items()}
    environment_count, step_count = shape = arrays["actions"].shape[:2]
    states = arrays["observations"]
    if states.shape[1] == step_count + 1 and "next_observations" not in arrays:
        arrays = arrays | {"observations": states[:, :-1], "next_observations": states[:, 1:]}
    for key in ("observations", "next_observations", "rewards", *FLAG_ROLES):
        if key in arrays and arrays[key].shape[:2] != shape:
            raise UserError(f"{origin}: {key} and actions differ in their first two dimensions")
    is_zero = ~arrays["observations"][:, -1].any(-1)
    if (is_zero & ~arrays["actions"][:, -1].reshape(environment_count, -1).any(-1)).any():
        raise UserError(
            f"{origin} has sequences that are padded with zeros; remove the padding, and pass a "
            "list of episodes or concatenate them"
        )
    merged = {
        key: array.reshape(-1, *array.shape[2:]) if array.shape[:2] == shape else array
        for key, array in arrays.items()
    }
    merged[ENVIRONMENT_IDS] = np.repeat(np.arange(environment_count), step_count)
    return _drop_reset_steps(merged, step_count, origin)


def _infer_time_axis(arrays: Arrays, origin: str) -> int:
    observations, shape = arrays["observations"], arrays["actions"].shape[:2]
    following = arrays.get("next_observations", np.empty(0))
    if observations.shape[:2] != shape:  # the final observations are appended
        return int(observations.shape[0] == shape[0])
    if 1 in shape:
        return int(shape[0] == 1)
    if following.shape == observations.shape:
        scores: list[float] = [
            (following[:-1] == observations[1:]).all(-1).mean(),
            (following[:, :-1] == observations[:, 1:]).all(-1).mean(),
        ]
    else:
        scores = [_compute_autocorrelation(observations[:256, :256], axis) for axis in (0, 1)]
    if not abs(scores[0] - scores[1]) >= MIN_CORRELATION_GAP:
        raise UserError(
            f"{origin}: the observations do not show which axis of {shape} is time; "
            "set data.time_axis to 0 or 1"
        )
    return int(np.argmax(scores))


def _compute_autocorrelation(observations: np.ndarray, axis: int) -> float:
    """Return the features' mean lag-1 autocorrelation, which is 0 if the order is arbitrary."""
    values = observations.astype(np.float64)
    variance = values.var(axis, ddof=1).mean(0)
    squared_change = np.square(np.diff(values, axis=axis)).mean((0, 1))
    varies = squared_change > 0
    return float((1 - squared_change[varies] / (2 * variance[varies])).sum() / max(varies.sum(), 1))


def _drop_reset_steps(arrays: Arrays, step_count: int, origin: str) -> Arrays:
    """Drop the step after each episode if it only resets, as in Gymnasium's vector environments."""
    observations = arrays["observations"]
    row_count = len(observations)
    flags = [arrays[role].ravel() == 1 for role in FLAG_ROLES if role in arrays]
    is_last = np.arange(row_count) % step_count == step_count - 1
    if not flags or any(len(flag) != row_count for flag in flags):
        return arrays
    ends = np.logical_or.reduce(flags) & ~is_last
    is_reset = np.roll(ends, 1)
    if arrays["rewards"][is_reset].any() or not are_resets(observations, is_reset & ~is_last):
        return arrays
    if "next_observations" not in arrays:
        arrays["next_observations"] = np.roll(observations, -1, 0)
        is_reset |= is_last  # these rows only supply a next observation
    elif not np.array_equal(arrays["next_observations"][ends], observations[is_reset]):
        return arrays
    log.info("%s: dropped the %d steps that only reset an environment.", origin, ends.sum())
    return {key: a[~is_reset] if len(a) == row_count else a for key, a in arrays.items()}
