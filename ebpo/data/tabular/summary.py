"""Detection of rows that are not samples: totals, other statistics and repeated headers."""

import logging
import re
from collections import defaultdict

import numpy as np
import pyarrow.compute as pc

from ebpo.config.schema import Columns
from ebpo.data.tabular.cells import is_string, match_pattern, to_array
from ebpo.data.tabular.rows import Rows
from ebpo.data.tabular.table import Batch, Table

log = logging.getLogger(__name__)

MIN_SUMMARIZED_ROWS = 5
TOLERANCE = 1e-3  # of an unlabeled statistic, in standard deviations of its column
_LABEL = (
    r"(?i)^\W*((.*\s)?((sub-?)?totals?|average)|sum|summe|gesamt|avg|mean|mittelwert|median|count"
    r"|(min|max)(imum)?|(std?|standard)[. _]*(dev(iation)?)?|variance|range)\W*$"
)


class SummaryDetector:
    def __init__(self, table: Table, columns: Columns) -> None:
        # With a time column, a summary row cannot pass as a sample, so fewer columns are searched.
        leading = table.get_label_columns()[: 1 if columns.time else None]
        self.names = [*leading, *filter(None, [columns.episode]), *(columns.time or [])]
        self._labeled_rows: dict[str, list[np.ndarray]] = defaultdict(list)
        self._data_columns: set[str] = set()  # in which "Max" is a value, such as an operator

    def add_batch(self, batch: Batch, indices: np.ndarray) -> None:
        for name, cells in batch.items():
            if name in self._data_columns or not is_string(cells):
                continue
            if (pc.max(cells).as_py() or "") < "A":  # no cell starts with a letter
                continue
            is_labeled = match_pattern(cells, f"{_LABEL}|^{re.escape(name or 'total')}$")
            is_repeated = to_array(pc.equal(cells[1:], cells[:-1]).fill_null(False))
            if (is_labeled[0] and indices[0] == 0) or (is_labeled[1:] & is_repeated).any():
                self._data_columns.add(name)
            self._labeled_rows[name].append(indices[is_labeled])

    def drop_summary_rows(self, rows: Rows) -> None:
        is_summary = np.zeros(len(rows), bool)
        for name in self._labeled_rows.keys() - self._data_columns:
            is_summary[np.concatenate(self._labeled_rows[name])] = True
        if rows.times is not None:
            is_summary[is_summary] = ~np.isfinite(rows.times[is_summary]).any(1)
        elif not is_summary.any():
            is_summary[-1] = _ends_with_statistic(list(rows.values.values()))
        if is_summary.any():
            location = rows.table.format_row(is_summary.argmax())
            message = "%s: ignored %d summary rows or repeated headers, the first in %s."
            log.warning(message, rows.table.origin, is_summary.sum(), location)
            rows.drop_rows(is_summary, truncates=rows.times is None)


def _ends_with_statistic(columns: list[np.ndarray]) -> bool:
    """Return whether the last row holds the sum or the mean of each column that varies."""
    match_count = 0
    for column in columns:
        if column.ndim > 1 or len(column) <= MIN_SUMMARIZED_ROWS or not np.isfinite(column).all():
            return False
        samples, last = column[:-1], column[-1]
        with np.errstate(over="ignore", invalid="ignore"):
            if (std := samples.std()) > 0:
                error = min(abs(last - samples.sum()), abs(last - samples.mean()))
                if error > TOLERANCE * std or last == samples[-1]:
                    return False
                match_count += 1
    return match_count >= 2
