"""Conversion of rows at arbitrary times to rows at a fixed period."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from ebpo.data.episode_index import get_episode_bounds, get_episode_ids, get_step_indices
from ebpo.data.memory import count_table_bytes, require_memory
from ebpo.data.tabular.cells import reduce_rows
from ebpo.data.tabular.rows import Rows
from ebpo.errors import UserError

SNAP_TOLERANCE = 0.1  # of a step; a sample this close to a grid point counts as on it


def parse_period(text: str, time_kind: str) -> float:
    """Return `data.resample` in the unit of the parsed times."""
    try:
        is_number = text.replace(".", "", 1).isdecimal() or time_kind == "number"
        period = float(text) if is_number else pd.Timedelta(text).total_seconds()
    except (ValueError, ArithmeticError):
        period = np.nan
    if not 0 < period < np.inf:
        expected = "duration, such as 30s or 5min"
        if time_kind == "number":
            expected = "number in the unit of data.columns.time, which is numeric"
        raise UserError(f"data.resample must be a positive {expected}; got {text!r}")
    return period


def resample_rows(
    rows: Rows,
    period: float,
    terminal: str | None,
    averaged: Collection[str],
    summed: Collection[str],
    held: Collection[str],
) -> None:
    """Replace each episode's rows by a grid that starts at its first row.

    A column takes its latest value, which expires after one period unless the column is `held`.
    `averaged` and `summed` columns aggregate the interval up to the next grid point.
    """
    assert rows.times is not None
    (starts, stops), episodes = get_episode_bounds(rows.ends), get_episode_ids(rows.ends)
    offsets = (rows.times - rows.times[starts][episodes]) / period
    spans, is_terminated = offsets[stops - 1], np.zeros(len(starts), bool)
    if terminal:  # the grid extends to the first point at or after a termination
        is_terminated = rows.values[terminal][stops - 1] == 1
    counts = np.floor(spans + np.where(is_terminated, 1 - SNAP_TOLERANCE, SNAP_TOLERANCE)) + 1
    width = sum(values[0].size for values in rows.values.values())
    byte_count = count_table_bytes(counts.sum(), counts.sum() * width)
    require_memory(byte_count, f"{rows.table.origin} with data.resample={period:g}")
    bounds = np.append(0, np.cumsum(counts)).astype(np.int64)
    positions, grid = offsets + bounds[episodes], np.arange(bounds[-1])
    ends = np.zeros(len(grid), bool)
    ends[bounds[1:] - 1] = True
    step_indices, is_expired = get_step_indices(ends), np.zeros_like(ends)

    resampled = {}
    for name in [name for name in rows.values if name != terminal]:
        values = rows.values.pop(name)
        if not (is_logged := ~reduce_rows(np.isnan(values))).any():
            raise UserError(f"{rows.table.origin}: column {name!r} has no value")
        values, points = values[is_logged], _snap_to_grid(positions[is_logged])
        latest = np.searchsorted(points, grid, "right") - 1
        ages = np.where(latest < 0, np.inf, grid - points[latest])
        resampled[name], intervals = values[latest], points.astype(np.int64)
        if name in summed:
            resampled[name] = np.bincount(intervals, values, len(grid))
            continue
        is_expired |= (ages > step_indices) | ((ages >= 1) & (name not in held))
        if name in averaged:  # adding only the changes keeps a constant action exact
            changes = np.diff(values, axis=0, prepend=values[:1])
            np.add.at(resampled[name], intervals, (changes.T * (np.ceil(points) - points)).T)
    if terminal:
        resampled[terminal] = 1.0 * (ends & is_terminated[get_episode_ids(ends)])
    times = rows.times[starts][get_episode_ids(ends)] + period * step_indices
    rows.values = {}
    rows.take_rows(np.searchsorted(positions, grid, "right") - 1)
    rows.values, rows.times, rows.ends = resampled, times, ends
    rows.drop_rows(is_expired, truncates=False)


def _snap_to_grid(points: np.ndarray) -> np.ndarray:
    step = min(1, np.median(np.diff(points))) if len(points) > 1 else 1
    return np.where(abs(points - points.round()) < SNAP_TOLERANCE * step, points.round(), points)
