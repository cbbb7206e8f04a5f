"""The long format, in which each row has a time, a tag and that tag's value."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.memory import count_table_bytes, require_memory
from ebpo.data.tabular.cells import to_array, to_floats, to_strings
from ebpo.data.tabular.chronology import TIME_CONFLICT_HINT, resolve_times
from ebpo.data.tabular.cleaning import complete_ids
from ebpo.data.tabular.columns import Converter, RowCollector, iter_normalized_batches
from ebpo.data.tabular.episodes import get_file_indices
from ebpo.data.tabular.row_filter import RowFilter
from ebpo.data.tabular.rows import Rows, mark_ends
from ebpo.data.tabular.table import RowIndex, Table, TableView
from ebpo.errors import UserError

EXCLUDED = -np.inf  # a value whose row the filter excludes
MAX_TAGS = 100_000
_CODES, _VALUES = " codes", " values"  # keys in `Rows.values`; no column name starts with a space


class LongTable(TableView):
    """A view of `source` with one column per tag, and one row per episode and time."""

    def __init__(self, source: Table, columns: Columns) -> None:
        if not (columns.tag and columns.value and columns.time):
            raise UserError("the long format needs data.columns.tag, .value and .time")
        self.origin, self.source = source.origin, source
        self._tag, self._value = source.find_column(columns.tag), source.find_column(columns.value)
        tags: dict[str, None] = {}
        for _, batch in iter_normalized_batches(source, [self._tag]):
            tags |= dict.fromkeys(to_strings(pc.unique(batch[self._tag])).to_pylist())
            if len(tags) > MAX_TAGS:
                raise UserError(f"{self.origin}: {self._tag!r} has more than {MAX_TAGS:,} tags")
        self.names = list(tags)

    def read_rows(
        self,
        converters: Mapping[str, Converter],
        cell_filter: RowFilter | None,
        columns: Columns,
        config: DataConfig,
    ) -> Rows:
        """Read the tags in `converters`, in order of episode and time. Absent values are NaN."""
        self._tags = list(converters)
        cells = self._read_cells(converters, cell_filter, columns, config)
        complete_ids(cells, columns, config)
        if cell_filter:
            cells.values[_VALUES][cell_filter.mark_false_rows(cells)] = EXCLUDED
        groups = _group_cells(cells, len(converters))
        times = resolve_times(cells, groups, np.zeros_like(cells.ends), columns, config)
        del groups
        cells.times = None
        cells.take_rows(order := np.lexsort((times, cells.ids)))
        times = times[order]
        del order
        is_last = mark_ends(times) | mark_ends(cells.ids)
        self._rows = np.cumsum(is_last, dtype=np.uint32) - is_last
        self._indices, self._codes = cells.indices, cells.values[_CODES]
        row_count = int(is_last.sum())
        require_memory(count_table_bytes(row_count, row_count * len(converters)), self.origin)
        values = {tag: self._pivot_tag(cells, tag, row_count) for tag in self._tags}
        ids, times = cells.ids[is_last], times[is_last]
        indices = np.arange(row_count, dtype=np.uint32)
        return Rows(self, values, indices, ids, mark_ends(ids), times, cells.time_kind)

    def format_row(self, row: RowIndex) -> str:
        return self.source.format_row(self._indices[self._rows == row].min())

    def read_cell(self, row: RowIndex, column: str) -> object:
        if column not in self._tags:
            return self.source.read_cell(self._indices[self._rows == row][0], column)
        indices = self._find_cells(row, column)
        return self.source.read_cell(indices[0], self._value) if len(indices) else None

    def make_cell_error(self, row: RowIndex, column: str, reason: str) -> UserError:
        location = self.format_row(row)
        if column in self._tags and len(indices := self._find_cells(row, column)):
            location = self.source.format_row(indices[0])
        return UserError(f"{self.origin}, {location}, {column!r}: {reason}")

    def _find_cells(self, row: RowIndex, tag: str) -> np.ndarray:
        return self._indices[(self._rows == row) & (self._codes == self._tags.index(tag))]

    def _read_cells(
        self,
        converters: Mapping[str, Converter],
        cell_filter: RowFilter | None,
        columns: Columns,
        config: DataConfig,
    ) -> Rows:
        collector = RowCollector(self.source, columns, config)
        filter_converters = cell_filter.converters if cell_filter else {}
        names = [self._tag, self._value, *collector.key_names, *filter_converters]
        for indices, batch in iter_normalized_batches(self.source, names):
            codes = pc.index_in(to_strings(batch[self._tag]), pa.array(self._tags))
            if codes.null_count:
                is_used = codes.is_valid()
                batch = {name: cells.filter(is_used) for name, cells in batch.items()}
                indices, codes = indices[to_array(is_used)], codes.drop_null()
            if not len(codes := to_array(codes).copy()):
                continue
            masks = {
                convert: np.array([item == convert for item in converters.values()])[codes]
                for convert in converters.values()
            }
            is_numeric = masks.get(to_floats, np.zeros(len(codes), bool))
            numeric = {self._value: pc.if_else(is_numeric, batch[self._value], None)}
            decimal = collector.detect_decimal(batch, numeric, indices)
            values = np.empty(len(codes))
            for convert, mask in masks.items():
                if (array := convert(batch[self._value].filter(mask), decimal)).ndim > 1:
                    raise UserError(f"{self.origin}: {self._value!r} must not contain lists")
                values[mask] = array
            arrays = {
                name: convert(batch[name], decimal) for name, convert in filter_converters.items()
            }
            collector.add_batch(batch, indices, arrays | {_CODES: codes, _VALUES: values}, decimal)
        return collector.build_rows()

    def _pivot_tag(self, cells: Rows, tag: str, row_count: int) -> np.ndarray:
        selected = np.flatnonzero(self._codes == self._tags.index(tag))
        rows, values = self._rows[selected], cells.values[_VALUES][selected]
        column = np.full(row_count, np.nan)
        column[rows[values == EXCLUDED]] = EXCLUDED
        is_value = values > EXCLUDED
        column[rows[is_value]] = values[is_value]
        if (is_conflict := is_value & (column[rows] != values)).any():
            reason = f"the tag has different values at one time. {TIME_CONFLICT_HINT}"
            raise self.make_cell_error(rows[is_conflict.argmax()], tag, reason)
        return column


def _group_cells(cells: Rows, tag_count: int) -> np.ndarray:
    """Number the sequences of cells that are each in order of time."""
    files, codes = get_file_indices(cells), cells.values[_CODES]
    file_count = int(files[-1]) + 1
    # A rare tag's own times do not show each rollover, but those of interleaved tags do.
    is_interleaved = mark_ends(codes).sum() > 2 * tag_count * file_count
    if is_interleaved and cells.time_kind in ("time of day", "date without year"):
        codes = np.zeros_like(codes)
    return (cells.ids.astype(np.int64) * tag_count + codes) * file_count + files
