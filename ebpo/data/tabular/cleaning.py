"""Handling of missing values and outliers."""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.names import normalize_name
from ebpo.data.outliers import describe_outlier, find_outliers
from ebpo.data.tabular.cells import reduce_rows
from ebpo.data.tabular.columns import NO_ID
from ebpo.data.tabular.rows import Rows

log = logging.getLogger(__name__)


def complete_ids(rows: Rows, columns: Columns, config: DataConfig) -> None:
    """Fill the missing episode IDs if `data.forward_fill` lists them, or else raise UserError."""
    if not columns.episode or not (is_missing := rows.ids == NO_ID).any():
        return
    if is_missing[0] or normalize_name(columns.episode) not in map(
        normalize_name, config.forward_fill
    ):
        reason = "no episode ID; if it is logged on change, list it in data.forward_fill"
        raise rows.make_error(is_missing.argmax(), columns.episode, reason)
    rows.ids = rows.ids[_find_latest_rows(~is_missing)]


def fill_forward(rows: Rows, names: Collection[str]) -> None:
    """Repeat the latest value in empty cells, within each episode ID and file.

    The rows before a column's first value are dropped.
    """
    is_first, is_unknown = rows.starts, np.zeros_like(rows.ends)
    for name in names:
        is_logged = ~reduce_rows(np.isnan(rows.values[name]))
        latest = _find_latest_rows(is_logged | is_first)
        rows.values[name] = rows.values[name][latest]
        is_unknown |= ~is_logged[latest]
    if is_unknown.any():
        message = "%s: dropped %d rows before the first value of a column in data.forward_fill."
        log.warning(message, rows.table.origin, is_unknown.sum())
        rows.drop_rows(is_unknown)


def mark_missing_rows(
    rows: Rows, optional: Mapping[str, np.ndarray], config: DataConfig
) -> np.ndarray:
    """Raise UserError at the first missing value or, with `data.missing=cut`, mark such rows.

    `optional` marks, by column, the rows that may be empty.
    """
    is_missing, first_rows = np.zeros_like(rows.ends), {}
    for name, values in rows.values.items():
        is_invalid = reduce_rows(~np.isfinite(values))
        if name in optional:
            is_invalid &= ~optional[name] | reduce_rows(np.isinf(values))
        if is_invalid.any():
            is_missing |= is_invalid
            first_rows[name] = int(is_invalid.argmax())
    if first_rows and config.missing == "refuse":
        name = min(first_rows, key=first_rows.__getitem__)
        cell = rows.read_cell(first_rows[name], name)
        reason = f"{cell!r:.60} is not a number; correct it"
        if cell in (None, "") or cell != cell:
            reason = "no value; if the column is logged on change, list it in data.forward_fill"
            reason += "; if columns are sampled at different times, set data.resample"
        reason += ", or set data.missing=cut to drop such rows"
        raise rows.make_error(first_rows[name], name, reason)
    if first_rows:
        message = "%s: dropped %d rows with missing values, and truncated their episodes."
        log.warning(message, rows.table.origin, is_missing.sum())
    return is_missing


def mark_outlier_rows(
    rows: Rows,
    names: Collection[str],
    reward_names: Collection[str],
    terminals: np.ndarray,
    config: DataConfig,
) -> np.ndarray:
    """Raise UserError at the first outlier or, with `data.missing=cut`, mark the outlier rows."""
    is_boundary, is_outlier = rows.ends | rows.starts, np.zeros_like(rows.ends)
    allowed = {rows.table.find_column(name) for name in config.allow_outliers}
    for name in (name for name in names if name not in allowed and config.is_strict):
        values = rows.values[name].reshape(len(rows), -1)
        reward_terminals = terminals if name in reward_names else None
        for index, outliers in find_outliers(values, is_boundary, reward_terminals):
            if config.missing == "refuse":
                reason = describe_outlier(values[outliers[0], index], len(outliers), name)
                raise rows.make_error(outliers[0], name, reason)
            message = "%s: dropped %d rows with outliers in %r, and truncated their episodes."
            log.warning(message, rows.table.origin, len(outliers), name)
            is_outlier[outliers] = True
    return is_outlier


def _find_latest_rows(is_marked: np.ndarray) -> np.ndarray:
    """Return the index of the latest marked row at or before each row."""
    return np.maximum.accumulate(np.where(is_marked, np.arange(len(is_marked)), 0))
