"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from ebpo.data.readers import wrap_parse_errors
from ebpo.data.tabular.table import BATCH_SIZE, LABEL_COLUMN_COUNT, Batch, Table

_ERRORS = (pa.ArrowException, OSError, ValueError, KeyError)


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        with wrap_parse_errors(path, "Parquet", *_ERRORS):
            self._file = parquet.ParquetFile(path, pre_buffer=False)
            stored_names = self._file.schema_arrow.names
        self.origin, self.names = str(path), [name.strip() for name in stored_names]
        self._stored_names = {name.strip(): name for name in reversed(stored_names)}

    def get_label_columns(self) -> list[str]:
        fields = list(self._file.schema_arrow)[:LABEL_COLUMN_COUNT]
        return [field.name.strip() for field in fields if not pa.types.is_nested(field.type)]

    def estimate_bytes(self, names: list[str]) -> float:
        metadata, count = self._file.metadata, 0
        prefixes = tuple(f"{self._stored_names[name]}." for name in names)  # lists have subpaths
        with wrap_parse_errors(self.origin, "Parquet", *_ERRORS):
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            for index, column in enumerate(self._file.schema):
                if not f"{column.path}.".startswith(prefixes):
                    continue
                if is_list := column.max_repetition_level > 0:
                    # On corrupt metadata, `column()` aborts the process, whereas a scan raises.
                    self._file.scan_contents([column.path])
                count += sum(g.column(index).num_values if is_list else g.num_rows for g in groups)
        return 8 * count

    def iter_batches(self, names: list[str]) -> Iterator[Batch]:
        stored_names = [self._stored_names[name] for name in names]
        with wrap_parse_errors(self.origin, "Parquet", *_ERRORS):
            batches = self._file.iter_batches(BATCH_SIZE, columns=stored_names, use_threads=False)
            for batch in batches:
                batch.validate(full=True)
                yield {name.strip(): batch[name] for name in stored_names}
