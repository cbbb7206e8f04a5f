"""Conversion of wall-clock times to elapsed times: rollovers and daylight saving.

`times` is in chronological order within each group, and `ends` marks each group's last row.
"""

import zoneinfo
from datetime import timedelta
from functools import cache

import numpy as np

from ebpo.data.episode_index import get_step_indices
from ebpo.data.tabular.times import DAY, EPOCH, YEARLESS_START

HOUR = 3600  # seconds
MAX_CHECKED_HOURS = 200  # each lookup tries every time zone


def get_median_step(times: np.ndarray, ends: np.ndarray) -> float:
    """Return the median of the positive steps, or infinity if there is none."""
    steps = np.diff(times)
    steps = steps[~ends[:-1] & (steps > 0)]
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else np.inf


def unwrap_rollovers(times: np.ndarray, ends: np.ndarray, kind: str) -> np.ndarray:
    """Continue times of day past midnight, and dates without a year past December."""
    if kind == "time of day":
        cycle = DAY
    elif kind == "date without year":
        days = (times - YEARLESS_START) / DAY
        # EnergyPlus writes midnight as "02/28 24:00:00", so the start of 02/29 is no evidence.
        has_daily_steps = get_median_step(times, ends) >= DAY
        is_leap_year = bool((((days > 59) | has_daily_steps) & (days >= 59) & (days < 60)).any())
        cycle = (365 + is_leap_year) * DAY
        times = times - YEARLESS_START - (0 if is_leap_year else DAY * (days >= 60))
    else:
        return times
    counts = np.cumsum(np.append(False, (np.diff(times) < -cycle / 2) & ~ends[:-1]))
    return times + cycle * (counts - counts[np.arange(len(times)) - get_step_indices(ends)])


def undo_daylight_saving(
    times: np.ndarray, ends: np.ndarray, indices: np.ndarray, direction: int
) -> np.ndarray:
    """Remove jumps of one hour that occur exactly when some time zone changes its clocks.

    `indices` locates the rows in the table, which is newest first if `direction` is -1.
    """
    if (period := get_median_step(times, ends)) > HOUR:
        return times
    steps, result = np.diff(times), times
    steps[ends[:-1]] = period
    is_repeat = (steps > -HOUR) & (steps <= min(0, max(-HOUR / 2, 1.5 * period - HOUR)))
    for start in _find_changed_hours(times[1:][is_repeat], 1):
        is_later = times >= start + HOUR
        inside = np.flatnonzero((times >= start) & ~is_later)
        in_file_order = inside[np.argsort(indices[inside])[::direction]]
        if (is_jump := np.diff(times[in_file_order]) < 0).sum() == 1:
            is_later[in_file_order[is_jump.argmax() + 1 :]] = True
        else:  # each group has its own jump
            counts = np.cumsum(np.append(False, is_repeat[inside[:-1]]))
            is_first = np.append(True, (np.diff(inside) > 1) | ends[inside[:-1]])
            is_later[inside] = counts > np.maximum.accumulate(np.where(is_first, counts, 0))
        result = result + HOUR * is_later
    if period <= HOUR / 2:  # otherwise a skipped hour could be one missing sample
        is_skip = (steps > HOUR) & (steps <= HOUR + 1.5 * period)
        for start in _find_changed_hours(times[1:][is_skip] - HOUR, -1):
            if not ((times >= start) & (times < start + HOUR)).any():
                result = result - HOUR * (times >= start)
    return result


def _find_changed_hours(times: np.ndarray, change: int) -> list[float]:
    hours = np.unique(times // HOUR * HOUR)[:MAX_CHECKED_HOURS]
    return [hour for hour in hours.tolist() if change in _find_clock_changes(hour)]


@cache
def _find_clock_changes(seconds: float) -> set[float]:
    """Return the hours by which time zones repeat (> 0) or skip (< 0) this local time."""
    if not 0 < seconds < 200 * 365 * DAY:
        return set()
    time = EPOCH + timedelta(seconds=seconds)
    offsets = (
        (zone.utcoffset(time), zone.utcoffset(time.replace(fold=1))) for zone in _load_zones()
    )
    return {(a - b).total_seconds() / HOUR for a, b in offsets if a is not None and b is not None}


@cache
def _load_zones() -> list[zoneinfo.ZoneInfo]:
    return [zoneinfo.ZoneInfo(name) for name in zoneinfo.available_timezones()]
