"""The interface of the table readers: named columns, read in batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ebpo.data.names import find_column
from ebpo.errors import UserError

Batch = dict[str, pa.Array]
RowIndex = int | np.integer

BATCH_SIZE = 16_384  # rows
HEAD_SIZE = 100  # rows
LABEL_COLUMN_COUNT = 3


class TableView(ABC):
    """Named columns whose cells can be located for an error message."""

    origin: str  # identifies the table in messages
    names: list[str]
    file_starts: Sequence[int] = (0,)  # each file's first row; known once the rows are read

    @abstractmethod
    def read_cell(self, row: RowIndex, column: str) -> object:
        """Read one cell. This rereads the table."""

    def format_row(self, row: RowIndex) -> str:
        return f"row {row}"

    def find_column(self, requested: str) -> str:
        return find_column(requested, self.names, self.origin)

    def expand_columns(self, requested: list[str]) -> list[str]:
        """Replace each name that stands for several columns by their names."""
        return requested

    def make_cell_error(self, row: RowIndex, column: str, reason: str) -> UserError:
        return UserError(f"{self.origin}, {self.format_row(row)}, column {column!r}: {reason}")


class Table(TableView):
    default_decimal = "."  # applies if the values do not determine the decimal separator

    @abstractmethod
    def estimate_bytes(self, names: list[str]) -> float:
        """Estimate the size of these columns as float64, without reading them."""

    @abstractmethod
    def iter_batches(self, names: list[str]) -> Iterator[Batch]: ...

    def get_label_columns(self) -> list[str]:
        """Return the leading columns, which may contain timestamps or labels such as "Total"."""
        return list(dict.fromkeys(self.names[:LABEL_COLUMN_COUNT]))

    def read_head(self, names: list[str]) -> Batch:
        """Read up to HEAD_SIZE rows. The result is empty if there are none."""
        batch = next(self.iter_batches(names), {})
        return {name: cells[:HEAD_SIZE] for name, cells in batch.items()}

    def read_cell(self, row: RowIndex, column: str) -> object:
        for batch in self.iter_batches([column]):
            if row < len(batch[column]):
                break
            row -= len(batch[column])
        return batch[column][int(row)].as_py()
