"""Choice of the date order and of the direction of time."""

import numpy as np

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.tabular.clock import get_median_step, undo_daylight_saving, unwrap_rollovers
from ebpo.data.tabular.rows import Rows, mark_ends

TIME_CONFLICT_HINT = (
    "If the rows belong to different runs or units, set data.columns.episode; otherwise export the "
    "log again with full timestamps in UTC, which daylight saving does not affect"
)


def resolve_times(
    rows: Rows, groups: np.ndarray, terminals: np.ndarray, columns: Columns, config: DataConfig
) -> np.ndarray:
    """Order `rows` by `groups`, oldest first. Set and return their elapsed times."""
    assert rows.times is not None and columns.time
    _reject_invalid_times(rows, rows.times, list(columns.time))
    if (groups[1:] < groups[:-1]).any():
        order = np.argsort(groups, kind="stable")
        rows.take_rows(order)
        groups, terminals = groups[order], terminals[order]
    candidates = [times for times in rows.times.T if np.isfinite(times).all()]
    if not config.is_strict and rows.time_kind == "date without year":
        candidates = candidates[-1:]
    results = []
    for times in candidates:
        steps = np.diff(times)[~(mark_ends(groups) | terminals)[:-1]]
        direction = -1 if (steps < 0).sum() > (steps > 0).sum() else 1
        ends = mark_ends(groups[::direction])
        times = unwrap_rollovers(times[::direction], ends, rows.time_kind)
        if config.is_strict:
            times = undo_daylight_saving(times, ends, rows.indices[::direction], direction)
        results.append((direction, ends, times))
    if len(results) == 2:
        first, second = (_classify_steps(*result, config.gap) for result in results)
        if not np.array_equal(first, second):
            row, name = (candidates[0] != candidates[1]).argmax(), columns.time[0]
            reason = "is ambiguous; set data.dates to day-first or month-first"
            raise rows.make_error(row, name, f"{rows.read_cell(row, name)!r} {reason}")
    direction, ends, times = min(results, key=lambda result: np.ptp(result[2]))  # days, not months
    if direction < 0:
        rows.take_rows(np.arange(len(rows))[::-1])
    rows.ends, rows.times = ends, times
    return times


def _classify_steps(direction: int, ends: np.ndarray, times: np.ndarray, gap: float) -> np.ndarray:
    """Return a code for each step: whether it is a gap or out of order, and the direction."""
    steps = np.diff(times)[~ends[:-1]]
    return direction * (1 + (steps > gap * get_median_step(times, ends)) + 2 * (steps <= 0))


def _reject_invalid_times(rows: Rows, candidates: np.ndarray, names: list[str]) -> None:
    is_finite = np.isfinite(candidates)
    if is_finite.all(0).any():
        return
    if not is_finite.any(1).all():
        row = is_finite.any(1).argmin()
        text = " ".join(repr(rows.read_cell(row, name)) for name in names)
        raise rows.make_error(row, names[0], f"{text} is not a time")
    reason = "day-first and month-first dates are mixed"
    raise rows.make_error(is_finite.argmin(0).max(), names[0], reason)
