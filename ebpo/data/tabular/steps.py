"""The sequence of operations that turns a table into one valid row per time step."""

import logging

import numpy as np

from ebpo.config.schema import DataConfig
from ebpo.data.tabular.cleaning import (
    complete_ids,
    fill_forward,
    mark_missing_rows,
    mark_outlier_rows,
)
from ebpo.data.tabular.columns import read_rows
from ebpo.data.tabular.episodes import order_rows
from ebpo.data.tabular.layout import Layout
from ebpo.data.tabular.long_format import EXCLUDED, LongTable
from ebpo.data.tabular.pairing import mark_empty_rows, reject_reset_rows, shift_columns
from ebpo.data.tabular.resample import parse_period, resample_rows
from ebpo.data.tabular.rows import Rows
from ebpo.data.tabular.sampling import split_irregular_steps

log = logging.getLogger(__name__)


def read_steps(layout: Layout, config: DataConfig) -> Rows:
    """Return rows in which each action follows its observation, at a fixed period."""
    columns, rows = layout.columns, _read_ordered_rows(layout, config)
    is_shifted = config.alignment == "action_then_observation"
    fill_forward(rows, layout.filled_names)
    rows.ends = rows.ends | mark_terminal_rows(rows, columns.terminal)
    if not config.resample:
        if is_shifted:  # a row without an action is a reset
            rows.ends = rows.ends | np.roll(mark_empty_rows(rows, columns.actions), -1)
        elif config.alignment == "auto" and config.is_strict:
            reject_reset_rows(rows, columns.actions, layout.recorded_rewards)
    _apply_filter(rows, layout)
    if columns.time and not config.resample:
        split_irregular_steps(rows, columns.time[-1], config)

    terminals = mark_terminal_rows(rows, columns.terminal)
    is_dropped = mark_missing_rows(rows, _mark_optional_cells(rows, layout, config), config)
    names = layout.numeric_names
    rows.drop_rows(
        is_dropped | mark_outlier_rows(rows, names, layout.additive_names, terminals, config)
    )
    rows.values = {name: rows.values[name] for name in names}
    if is_shifted:
        shift_columns(rows, layout.action_row_names)
    if columns.time and config.resample:
        period = parse_period(config.resample, rows.time_kind)
        aggregated = columns.actions, layout.recorded_rewards, layout.filled_names
        resample_rows(rows, period, columns.terminal, *aggregated)
        split_irregular_steps(rows, columns.time[-1], config, period)
    if is_shifted and columns.terminal:
        shift_columns(rows, [columns.terminal])
    return rows


def mark_terminal_rows(rows: Rows, name: str | None) -> np.ndarray:
    if not name:
        return np.zeros_like(rows.ends)
    values = rows.values[name]
    if (is_invalid := np.isfinite(values) & (values != 0) & (values != 1)).any():
        row = is_invalid.argmax()
        raise rows.make_error(row, name, f"{values[row]:g} is not 0, 1, true or false")
    return values == 1


def _read_ordered_rows(layout: Layout, config: DataConfig) -> Rows:
    if isinstance(layout.table, LongTable):
        return layout.table.read_rows(layout.converters, layout.cell_filter, layout.columns, config)
    rows = read_rows(layout.table, layout.converters, layout.columns, config)
    for name in (name for name in layout.scalar_names if rows.values[name].ndim > 1):
        raise rows.make_error(0, name, "expected a scalar, got a list")
    complete_ids(rows, layout.columns, config)
    order_rows(rows, layout.table, layout.columns, config)
    return rows


def _apply_filter(rows: Rows, layout: Layout) -> None:
    if layout.row_filter:
        is_excluded = layout.row_filter.mark_false_rows(rows)
        for name in layout.row_filter.columns:  # a missing value is reported later
            is_excluded &= np.isfinite(rows.values[name])
    elif layout.cell_filter:
        is_excluded = np.logical_or.reduce([values == EXCLUDED for values in rows.values.values()])
    else:
        return
    log.info("%s: data.filter excludes %d rows.", rows.table.origin, is_excluded.sum())
    rows.drop_rows(is_excluded)


def _mark_optional_cells(rows: Rows, layout: Layout, config: DataConfig) -> dict[str, np.ndarray]:
    """Mark, by column, the rows in which no transition reads the value."""
    terminal = layout.columns.terminal
    if config.resample:  # each column may have its own sample times
        return dict.fromkeys(layout.numeric_names, np.ones_like(rows.ends))
    if config.alignment == "action_then_observation":
        names = [*layout.action_row_names, *layout.next_row_names, *filter(None, [terminal])]
        return dict.fromkeys(names, rows.starts)
    if config.missing == "cut":
        return {}
    is_truncated = rows.ends & ~mark_terminal_rows(rows, terminal)
    optional = dict.fromkeys(layout.next_row_names, rows.starts)
    return optional | dict.fromkeys(layout.action_row_names, is_truncated)
