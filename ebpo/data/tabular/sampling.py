"""Validation of the sample period. Every transition of a dataset must span the same time."""

import logging

import numpy as np

from ebpo.config.schema import DataConfig
from ebpo.data.episode_index import get_episode_bounds
from ebpo.data.tabular.clock import get_median_step
from ebpo.data.tabular.rows import Rows, mark_ends

log = logging.getLogger(__name__)

# Tolerances are ratios to the sample period. A data.gap above the default replaces them.
JITTER_TOLERANCE, PERIOD_TOLERANCE = 1.3, 1.15
MAX_UNEQUAL_FRACTION, MIN_UNEQUAL_COUNT = 0.3, 4  # of the steps outside JITTER_TOLERANCE
MIN_OUTAGE = 10  # sample periods; a longer step does not count as unequal
MIN_RUN_LENGTH = 20  # consecutive steps outside PERIOD_TOLERANCE that indicate another period
MIN_EPISODE_LENGTH = 5  # steps, for an episode that consists only of gaps


def split_irregular_steps(
    rows: Rows, name: str, config: DataConfig, period: float | None = None
) -> None:
    """End an episode at each step that differs from `period`, by default the median step."""
    assert rows.times is not None
    if (period := period or get_median_step(rows.times, rows.ends)) == np.inf:
        return
    steps = np.where(rows.ends, period, np.append(np.diff(rows.times), 0))
    is_split = steps > config.gap * period
    if config.is_strict:
        ratios = steps / period
        is_split |= ratios < 1 / max(config.gap, DataConfig.gap)
        is_other_period = _mark_other_periods(ratios, rows.ends, is_split, config.gap)
        is_unequal = _mark_unequal_steps(ratios, rows.ends, config.gap)
        for is_invalid, problem in (
            (is_other_period, "another sample period starts here"),
            (is_unequal, "the time steps are unequal"),
        ):
            if config.missing == "refuse" and is_invalid.any():
                row = is_invalid.argmax()
                raise rows.make_error(
                    row,
                    name,
                    f"{problem}: this step is {steps[row]:g}, and the sample period is {period:g}. "
                    "Set data.resample to the longest period, with data.forward_fill for columns "
                    f"that are logged on change, or data.missing=cut to drop {is_invalid.sum():,} "
                    "such steps",
                )
            is_split |= is_invalid
    if is_split.any():
        rows.ends = rows.ends | is_split
        level = logging.WARNING if (is_split & rows.starts).any() else logging.INFO
        message = "%s: %d gaps or irregular steps in %r end episodes; data.gap sets the threshold."
        log.log(level, message, rows.table.origin, is_split.sum(), name)


def _compare_ratios(ratios: np.ndarray, tolerance: float, gap: float) -> np.ndarray:
    """Return 1 for a step that is too long, -1 for one that is too short, and otherwise 0."""
    tolerance = gap if gap > DataConfig.gap else tolerance
    return (ratios > tolerance).astype(np.int8) - (ratios < 1 / tolerance)


def _mark_unequal_steps(ratios: np.ndarray, ends: np.ndarray, gap: float) -> np.ndarray:
    is_unequal = (_compare_ratios(ratios, JITTER_TOLERANCE, gap) != 0) & (ratios < MIN_OUTAGE)
    limit = max(MIN_UNEQUAL_COUNT, MAX_UNEQUAL_FRACTION * (~ends).sum())
    return is_unequal & (is_unequal.sum() >= limit)


def _mark_other_periods(
    ratios: np.ndarray, ends: np.ndarray, is_split: np.ndarray, gap: float
) -> np.ndarray:
    signs = _compare_ratios(ratios, PERIOD_TOLERANCE, gap)
    starts, stops = get_episode_bounds(mark_ends(signs))
    lengths = stops - starts
    is_episode = np.roll(ends, 1)[starts] & ends[np.minimum(stops, len(ends) - 1)]
    is_episode &= np.logical_and.reduceat(is_split, starts)
    is_long = lengths >= np.where(is_episode, MIN_EPISODE_LENGTH, MIN_RUN_LENGTH)
    return np.repeat(is_long & (signs[starts] != 0), lengths)
