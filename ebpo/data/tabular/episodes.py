"""Ordering of table rows by episode and time."""

import logging
import re

import numpy as np

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.tabular.cells import normalize_cells, reduce_rows
from ebpo.data.tabular.chronology import TIME_CONFLICT_HINT, resolve_times
from ebpo.data.tabular.rows import Rows, mark_ends
from ebpo.data.tabular.table import Table
from ebpo.data.tabular.times import parse_times

log = logging.getLogger(__name__)

_TIME_NAME = re.compile(r"(?i)(date|time|zeit|step|sample|stamp|[ _/])+([(\[].*)?")


def order_rows(rows: Rows, table: Table, columns: Columns, config: DataConfig) -> None:
    """Make each episode contiguous and chronological, and mark its last row."""
    files = get_file_indices(rows)
    groups = rows.ids * np.int64(files[-1] + 1) + files if files[-1] else rows.ids
    if not columns.time:
        _split_by_id(rows, files, columns.episode)
        if config.is_strict and (name := _find_decreasing_time(table, [*rows.values], config)):
            log.warning("%s: %r decreases, so the rows are reversed.", table.origin, name)
            episodes, order = np.cumsum(rows.starts), np.lexsort((-np.arange(len(rows)), files))
            rows.take_rows(order)
            rows.ends = mark_ends(episodes[order])
        return
    terminals = rows.values[columns.terminal] == 1 if columns.terminal else np.zeros_like(rows.ends)
    times = resolve_times(rows, groups, terminals, columns, config)
    if files[-1]:
        times = _join_files(rows, times)
    is_step = ~rows.ends[:-1]
    if columns.terminal:  # the time may restart after a termination
        is_step &= rows.values[columns.terminal][:-1] != 1
    _reject_unordered_rows(rows, times, is_step, columns.time[-1])


def get_file_indices(rows: Rows) -> np.ndarray:
    starts = rows.table.file_starts[1:]
    return (
        np.searchsorted(starts, rows.indices, "right") if starts else np.zeros(len(rows), np.int8)
    )


def _split_by_id(rows: Rows, files: np.ndarray, name: str | None) -> None:
    is_boundary = mark_ends(files) | mark_ends(rows.ids)
    rows.ends |= is_boundary
    starts = np.flatnonzero(np.roll(is_boundary, 1))
    keys = files[starts].astype(np.int64) << 32 | rows.ids[starts]
    if name and len(reused := np.delete(starts, np.unique(keys, return_index=True)[1])):
        reason = f"episode ID {rows.read_cell(reused[0], name)!r} is not contiguous"
        raise rows.make_error(reused[0], name, f"{reason}; use unique IDs or set data.columns.time")


def _find_decreasing_time(table: Table, used_names: list[str], config: DataConfig) -> str | None:
    """Return an unused column of times that decreases, unless another one increases."""
    candidates = [*table.get_label_columns(), *filter(_TIME_NAME.fullmatch, table.names)]
    decreasing = None
    for name in (name for name in dict.fromkeys(candidates) if name not in used_names):
        if not (head := table.read_head([name])):
            continue
        cells = normalize_cells(head[name])
        parsed = parse_times(cells, table.default_decimal, config.dates)
        if len(cells) < 3 or (parsed.kind == "number" and not _TIME_NAME.fullmatch(name)):
            continue
        with np.errstate(invalid="ignore"):
            steps = np.diff(parsed.candidates)
        if (steps > 0).mean(1).max() > 0.5:
            return None
        if (steps < 0).mean(1).max() > 0.5:
            decreasing = name
    return decreasing


def _join_files(rows: Rows, times: np.ndarray) -> np.ndarray:
    """Continue each episode across files in order of time, unless any two files overlap."""
    starts, stops = np.flatnonzero(rows.starts), np.flatnonzero(rows.ends)
    order = np.lexsort((times[starts], rows.ids[starts]))
    starts, stops = starts[order], stops[order]
    is_same_episode = rows.ids[starts[1:]] == rows.ids[stops[:-1]]
    if (times[starts[1:]] > times[stops[:-1]])[is_same_episode].all():
        rows.ends[stops[:-1][is_same_episode]] = False
    selection = np.concatenate([np.arange(a, b + 1) for a, b in zip(starts, stops, strict=True)])
    rows.take_rows(selection)
    return times[selection]


def _reject_unordered_rows(rows: Rows, times: np.ndarray, is_step: np.ndarray, name: str) -> None:
    """Drop exact copies of the preceding row. Sorting the rest could merge separate episodes."""
    unordered = np.flatnonzero(is_step & (np.diff(times) <= 0)) + 1
    is_copy = times[unordered] == times[unordered - 1]
    for values in rows.values.values():
        current, previous = values[unordered], values[unordered - 1]
        is_copy &= ~reduce_rows((current != previous) & ~(np.isnan(current) & np.isnan(previous)))
    if not is_copy.all():
        row = unordered[is_copy.argmin()]
        relation = "repeats" if times[row] == times[row - 1] else "is out of order with"
        raise rows.make_error(
            row,
            name,
            f"the time {rows.read_cell(row, name)} {relation} that of "
            f"{rows.table.format_row(rows.indices[row - 1])}. {TIME_CONFLICT_HINT}",
        )
    if len(unordered):
        log.warning("%s: ignored %d duplicate rows.", rows.table.origin, len(unordered))
        rows.drop_rows(np.isin(np.arange(len(rows)), unordered), truncates=False)
