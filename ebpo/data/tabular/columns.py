"""Reading of table columns as arrays, in batches, so that only one batch is held as strings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.memory import count_table_bytes, require_memory
from ebpo.data.tabular.cells import is_string, normalize_cells, to_array, to_floats
from ebpo.data.tabular.rows import Arrays, Rows
from ebpo.data.tabular.separators import DecimalDetector
from ebpo.data.tabular.summary import SummaryDetector
from ebpo.data.tabular.table import Batch, Table
from ebpo.data.tabular.times import combine_times, parse_times
from ebpo.errors import UserError

Converter = Callable[[pa.Array, str], np.ndarray]  # takes cells and the decimal separator

NO_ID = -1


class RowCollector:
    """Accumulates batches into `Rows`. `columns` has the exact names of the key columns."""

    def __init__(self, table: Table, columns: Columns, config: DataConfig) -> None:
        self._table, self._columns, self._config = table, columns, config
        self.key_names = [*filter(None, [columns.episode]), *(columns.time or [])]
        self._detector = DecimalDetector(table, config)
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._indices: list[np.ndarray] = []
        self._ids: list[np.ndarray] = []
        self._times: list[np.ndarray] = []
        self._known_ids: dict[object, int] = {}
        self._time_kind, self._byte_count = "", 0

    def detect_decimal(self, batch: Batch, numeric_cells: Batch, indices: np.ndarray) -> str:
        """Labels such as the episode ID 2024.1 are no evidence of the decimal separator."""
        names = self.key_names if not self._config.is_strict else self._columns.time or []
        cells = {name: batch[name] for name in names} | numeric_cells
        return self._detector.detect_decimal(cells, indices)

    def add_batch(self, batch: Batch, indices: np.ndarray, values: Arrays, decimal: str) -> None:
        # The table's own estimate is based on its first rows, and omits the overhead.
        self._byte_count += count_table_bytes(len(indices), sum(map(np.size, values.values())))
        require_memory(self._byte_count, self._table.origin)
        self._indices.append(indices)
        for name, array in values.items():
            self._parts[name].append(array)
        if self._columns.episode:
            self._ids.append(self._encode_ids(batch[self._columns.episode], indices))
        if self._columns.time:
            self._times.append(self._parse_times(batch, decimal))

    def build_rows(self) -> Rows:
        indices, times = np.concatenate(self._indices), None
        if self._times:
            width = max(part.shape[1] for part in self._times)
            times = np.concatenate([np.broadcast_to(t, (len(t), width)) for t in self._times])
        ids = np.concatenate(self._ids) if self._ids else np.zeros(len(indices), np.int8)
        self._indices, self._ids, self._times = [], [], []
        values, ends = _concatenate_parts(self._table, self._parts), np.zeros(len(ids), bool)
        ends[-1] = True
        return Rows(self._table, values, indices, ids, ends, times, self._time_kind)

    def _parse_times(self, batch: Batch, decimal: str) -> np.ndarray:
        names = self._columns.time or []
        parts = [parse_times(batch[name], decimal, self._config.dates) for name in names]
        if not (times := combine_times(*parts) if len(parts) == 2 else parts[0]):
            raise UserError(
                f"{self._table.origin}: data.columns.time must list a date and a time of day, "
                f"but {names} hold a {parts[0].kind} and a {parts[1].kind}"
            )
        self._time_kind = self._time_kind or times.kind
        is_unique = np.array_equal(times.candidates[0], times.candidates[1], equal_nan=True)
        return np.column_stack(times.candidates[: 1 if is_unique else 2])

    def _encode_ids(self, cells: pa.Array, indices: np.ndarray) -> np.ndarray:
        """Number the episode IDs in order of first appearance."""
        if pa.types.is_nested(cells.type):
            reason = f"episode IDs must be scalars, got {cells.type}"
            raise self._table.make_cell_error(indices[0], str(self._columns.episode), reason)
        unique_ids, known = pc.unique(cells), self._known_ids
        numbers = [
            NO_ID if id_ in (None, "", '"') or id_ != id_ else known.setdefault(id_, len(known))
            for id_ in unique_ids.to_pylist()
        ]
        return np.array(numbers, np.int32)[pc.index_in(cells, unique_ids).to_numpy()]


def read_rows(
    table: Table, converters: Mapping[str, Converter], columns: Columns, config: DataConfig
) -> Rows:
    """Read the key columns and those in `converters`, in the table's order."""
    collector, summaries = RowCollector(table, columns, config), SummaryDetector(table, columns)
    require_memory(table.estimate_bytes(list(converters)), table.origin)
    label_names = summaries.names if config.is_strict else []
    for indices, batch in iter_normalized_batches(
        table, [*converters, *collector.key_names, *label_names]
    ):
        numeric = {name: batch[name] for name in converters if converters[name] is to_floats}
        decimal = collector.detect_decimal(batch, numeric, indices)
        values = {name: convert(batch[name], decimal) for name, convert in converters.items()}
        collector.add_batch(batch, indices, values, decimal)
        summaries.add_batch({name: batch[name] for name in label_names}, indices)
    rows = collector.build_rows()
    if config.is_strict:
        summaries.drop_summary_rows(rows)
    return rows


def read_typed_columns(table: Table, names: list[str]) -> Arrays | None:
    """Read the columns in their stored dtypes, or return None if any contains strings."""
    require_memory(table.estimate_bytes(names), table.origin)
    parts = defaultdict(list)
    for _, batch in iter_normalized_batches(table, names):
        if any(map(is_string, batch.values())):
            return None
        for name, cells in batch.items():
            parts[name].append(to_array(cells))
    return _concatenate_parts(table, parts)


def iter_normalized_batches(table: Table, names: list[str]) -> Iterator[tuple[np.ndarray, Batch]]:
    """Yield each batch after the indices of its rows."""
    start = 0
    for batch in table.iter_batches(list(dict.fromkeys(names))):
        indices = np.arange(start, start := start + len(batch[names[0]]), dtype=np.uint32)
        yield indices, {name: normalize_cells(cells) for name, cells in batch.items()}
    if not start:
        raise UserError(f"{table.origin} has a header but no rows")


def _concatenate_parts(table: Table, parts: dict[str, list[np.ndarray]]) -> Arrays:
    for name, arrays in parts.items():
        if len({array.shape[1:] for array in arrays}) > 1:
            raise UserError(f"{table.origin}: the lists in column {name!r} differ in length")
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}
