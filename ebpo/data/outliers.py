"""Detection of sentinel codes and gross outliers.

Rare values are often real, so only values separated from all others by a wide gap are reported.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ebpo.config.schema import DataConfig
from ebpo.data.dataset import Dataset, require_transitions
from ebpo.data.frames import detect_frame_stack
from ebpo.data.reductions import reduce_rows
from ebpo.errors import UserError

log = logging.getLogger(__name__)

# At most seven digits, because float32 rounds longer codes to a power of ten.
_NINES = [(10**digits - 1) / 10**shift for digits in range(3, 8) for shift in range(digits - 2)]
_INTEGER_LIMITS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**32 - 1]
_SCALED_LIMITS = [limit / scale for limit in _INTEGER_LIMITS[:3] for scale in (10, 100)]
_MAGNITUDES = np.array([*_NINES, *_INTEGER_LIMITS, *_SCALED_LIMITS, 999.25])
SENTINELS = np.array([*_MAGNITUDES, *-_MAGNITUDES, -99, -99.9, -99.99], np.float32)

MIN_RATIO = 100  # of an outlier's magnitude to the largest inlier magnitude
MIN_SPIKE_RATIO = 20  # the same, for a spike in a column that varies and has no heavy tail
MAX_TAIL_RATIO = 4  # of the largest magnitude to the 90th percentile, without a heavy tail
MIN_INLIER_COUNT = 20  # nonzero values that establish a column's scale
MAX_OUTLIER_FRACTION = 0.05
MAX_SPIKE_FRACTION = 0.001
MAX_SPIKE_COUNT = 5  # applies where it is more than MAX_SPIKE_FRACTION of the rows
# Minimum magnitudes. Below them, an actuator that is rarely on or a bonus is the likelier cause.
MIN_SPIKE, MIN_PLATEAU, MIN_REWARD, MIN_OVERFLOW = 100, 1e4, 1e6, 1e10


def screen_dataset(
    data: Dataset, config: DataConfig, origin: str, format_row: Callable = "row {}".format
) -> Dataset:
    """Raise UserError at the first outlier or, with `data.missing=cut`, drop its transition."""
    ends = data.ends
    starts, is_dropped = np.roll(ends, 1), np.zeros_like(ends)
    for key in ("observations", "actions", "rewards", "next_observations"):
        name, values = key.removeprefix("next_"), getattr(data, key).reshape(len(data), -1)
        if name in map(str.lower, config.allow_outliers) or not config.is_strict:
            continue
        is_boundary = ends if key == "next_observations" else starts
        terminals = data.terminals if key == "rewards" else None
        for column, rows in find_outliers(values, is_boundary, terminals):
            if config.missing == "refuse":
                row = rows[0] if data.source_rows is None else data.source_rows[rows[0]]
                reason = describe_outlier(values[rows[0], column], len(rows), name)
                raise UserError(f"{origin}, {format_row(row)}, column {column} of {key}: {reason}")
            is_dropped[rows] = True
    if not is_dropped.any():
        return data
    require_transitions(data.next_known & ~is_dropped, f"{origin} without its outliers")
    message = "%s: dropped %d transitions with outliers, and truncated their episodes."
    log.warning(message, origin, is_dropped.sum())
    return _drop_transitions(data, is_dropped)


def _drop_transitions(data: Dataset, is_dropped: np.ndarray) -> Dataset:
    timeouts = data.timeouts | (np.roll(is_dropped, -1) & ~data.terminals)
    fields = (vars(data) | {"timeouts": timeouts}).items()
    kept: Any = {key: value[~is_dropped] for key, value in fields if isinstance(value, np.ndarray)}
    if data.frames == 1:  # an outlier in one frame prevents the detection of stacked frames
        arrays = kept["observations"], kept["next_observations"], kept["next_known"]
        kept["frames"], kept["newest_first"] = detect_frame_stack(*arrays)
    return replace(data, **kept)


def find_outliers(
    values: np.ndarray, is_boundary: np.ndarray, terminals: np.ndarray | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the outlier rows of each column of `values` that has outliers.

    `values` is [rows] or [rows, columns], in time order; non-finite values are ignored.
    `is_boundary` marks the rows at which a start-up or shutdown transient is plausible.
    `terminals` is given only for rewards.
    """
    values = values.reshape(len(values), -1)
    for index in _find_candidate_columns(values):
        column = np.ascontiguousarray(values[:, index])
        is_finite = np.isfinite(column)
        rows = slice(None) if is_finite.all() else is_finite
        column = column[rows]
        is_outlier = _mark_outliers(column, is_boundary[rows], is_reward=terminals is not None)
        if terminals is not None:  # a terminal penalty or bonus may have any plausible size
            is_outlier &= ~terminals[rows] | (np.abs(column) >= MIN_OVERFLOW)
        if is_outlier.any():
            yield int(index), np.flatnonzero(is_finite)[is_outlier]


def describe_outlier(value: float, row_count: int, name: str) -> str:
    """Return an error message that suggests adding `name` to `data.allow_outliers`."""
    argument = f'["{name}"]' if set(name) & set(",:[]#") else name
    return (
        f"{value:.10g} is a sentinel code or a gross outlier ({row_count:,} in this column); "
        "correct it, set data.missing=cut to drop such rows or, if the values are real, set "
        f"data.allow_outliers={argument}"
    )


def _find_candidate_columns(values: np.ndarray) -> np.ndarray:
    """Exclude most columns by their extremes, without copying or sorting them."""
    low, high = (reduce_rows(function, values) for function in (np.fmin, np.fmax))
    largest = np.maximum(-low, high)
    sample = np.abs(values[:: 1 + len(values) // 1000])
    typical = np.quantile(np.where(np.isfinite(sample), sample, 0), 0.8, axis=0)
    has_gap = largest > np.maximum(MIN_SPIKE, MIN_SPIKE_RATIO * typical.astype(np.float64))
    has_gap |= largest >= MIN_OVERFLOW
    return np.flatnonzero(has_gap | _mark_sentinels(low) | _mark_sentinels(high))


def _mark_sentinels(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    is_sentinel = np.abs(values) >= 99
    is_sentinel[is_sentinel] = np.isin(values[is_sentinel], SENTINELS)
    return is_sentinel


def _mark_outliers(column: np.ndarray, is_boundary: np.ndarray, is_reward: bool) -> np.ndarray:
    is_sentinel = _mark_sentinels(column)
    if is_reward:  # −99 is also a reward of 1 with a penalty of 100
        is_sentinel &= np.abs(column) > MIN_SPIKE
    is_outlier = _mark_large_values(np.where(is_sentinel, 0, abs(column)), is_boundary, is_reward)
    inliers = column[~is_sentinel & ~is_outlier]
    if len(inliers):
        low, high, codes = inliers.min(), inliers.max(), column[is_sentinel]
        distance = np.maximum(low - codes, codes - high)
        is_outlier[is_sentinel] = distance > np.maximum(high - low, np.abs(codes) / 4)
    return is_outlier


def _mark_large_values(
    magnitudes: np.ndarray, is_boundary: np.ndarray, is_reward: bool
) -> np.ndarray:
    """Test each wide gap in the sorted magnitudes, starting with the lowest."""
    ascending, row_count = np.sort(magnitudes), len(magnitudes)
    zero_count = row_count - np.count_nonzero(ascending)
    is_gap = (ascending[1:] / MIN_SPIKE_RATIO > ascending[:-1]) & (ascending[1:] > MIN_SPIKE)
    for inlier_count in np.flatnonzero(is_gap) + 1:
        smallest, count = ascending[inlier_count], row_count - inlier_count
        is_large, largest_inlier = magnitudes >= smallest, ascending[inlier_count - 1]
        is_rare = count <= max(1, MAX_OUTLIER_FRACTION * row_count)
        in_run = is_large[1:] & is_large[:-1]
        # A run whose values change from row to row is a measurement, not a stuck value.
        varies = (in_run & (magnitudes[1:] != magnitudes[:-1])).sum() > in_run.sum() / 2
        is_far = smallest / MIN_RATIO > largest_inlier
        if is_far and smallest >= MIN_OVERFLOW and (is_rare or not varies):
            return is_large
        if varies or not is_rare or inlier_count - zero_count < MIN_INLIER_COUNT:
            continue
        are_spikes = (
            count <= max(MAX_SPIKE_COUNT, MAX_SPIKE_FRACTION * row_count)
            and zero_count < row_count / 2
            and not (in_run.any() or is_boundary[is_large].all())
        )
        median, upper_decile = ascending[[inlier_count // 2, inlier_count * 9 // 10]]
        has_light_tail = median < upper_decile and largest_inlier / MAX_TAIL_RATIO < upper_decile
        minimum = MIN_REWARD if is_reward else MIN_SPIKE if are_spikes else MIN_PLATEAU
        if smallest >= minimum and (is_far or (are_spikes and has_light_tail)):
            return is_large
    return np.zeros(row_count, bool)
