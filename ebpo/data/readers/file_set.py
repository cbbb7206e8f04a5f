"""Selection of each table file's reader, and concatenation of several files."""

from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from ebpo.config.schema import DataConfig
from ebpo.data.readers.csv import CsvTable
from ebpo.data.readers.parquet import ParquetTable
from ebpo.data.readers.paths import FORMATS, reject_lfs_pointer
from ebpo.data.readers.text import TextFile
from ebpo.data.tabular.table import Batch, RowIndex, Table


def open_tables(source: Path, files: list[Path], config: DataConfig) -> Table:
    tables = [_open_table(file, config) for file in files]
    return tables[0] if len(tables) == 1 else FileSet(str(source), tables)


def _open_table(path: Path, config: DataConfig) -> Table:
    reject_lfs_pointer(path)
    match FORMATS[path.suffix.lower()]:
        case "parquet":
            return ParquetTable(path)
        case "xlsx":
            from ebpo.data.readers.xlsx import open_workbook

            return open_workbook(path, config)
        case "matlab":
            from ebpo.data.readers.matlab import MatlabTable

            return MatlabTable(path)
    return CsvTable(TextFile(path, config.encoding), config)


class FileSet(Table):
    """The rows of several files. Each file may have its own format and column order."""

    def __init__(self, origin: str, tables: list[Table]) -> None:
        self.origin, self._tables = origin, tables
        self.names, self.default_decimal = tables[0].names, tables[0].default_decimal

    def estimate_bytes(self, names: list[str]) -> float:
        return sum(t.estimate_bytes(list(map(t.find_column, names))) for t in self._tables)

    def iter_batches(self, names: list[str]) -> Iterator[Batch]:
        row_count, self.file_starts = 0, []
        for table in self._tables:
            self.file_starts.append(row_count)
            local_names = {name: table.find_column(name) for name in names}
            for batch in table.iter_batches(list(local_names.values())):
                row_count += len(batch[local_names[names[0]]])
                yield {name: batch[local_name] for name, local_name in local_names.items()}

    def get_label_columns(self) -> list[str]:
        names = self._tables[0].get_label_columns()
        return [n for n in names if all(table.names.count(n) == 1 for table in self._tables)]

    def expand_columns(self, requested: list[str]) -> list[str]:
        return self._tables[0].expand_columns(requested)

    def read_head(self, names: list[str]) -> Batch:
        return self._tables[0].read_head(names)

    def format_row(self, row: RowIndex) -> str:
        table, row = self._locate_row(row)
        return f"{Path(table.origin).name}, {table.format_row(row)}"

    def read_cell(self, row: RowIndex, column: str) -> object:
        table, row = self._locate_row(row)
        return table.read_cell(row, table.find_column(column))

    def _locate_row(self, row: RowIndex) -> tuple[Table, RowIndex]:
        index = bisect_right(self.file_starts, row) - 1
        return self._tables[index], row - self.file_starts[index]
