"""pandas DataFrames. A named index, or an unnamed index of times, counts as a column."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pandas.api.types import is_scalar

from ebpo.data.tabular.table import Batch, Table


class DataFrameTable(Table):
    origin = "the DataFrame"

    def __init__(self, frame: Any) -> None:
        if frame.index.name is None and frame.index.dtype.kind in "mM":
            frame = frame.rename_axis("index")
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        self._frame = frame.reset_index(levels) if levels else frame
        self.names = [str(name).strip() for name in self._frame.columns]

    def get_label_columns(self) -> list[str]:
        names = super().get_label_columns() if len(self._frame) else []
        return [name for name in names if is_scalar(self._frame.iat[0, self.names.index(name)])]

    def estimate_bytes(self, names: list[str]) -> float:
        return 8 * len(self._frame) * len(names)

    def iter_batches(self, names: list[str]) -> Iterator[Batch]:
        if len(self._frame):
            yield {name: _to_arrow(self._frame.iloc[:, self.names.index(name)]) for name in names}


def _to_arrow(series: Any) -> pa.Array:
    try:
        cells = pa.array(series)
    except (pa.ArrowException, OverflowError):
        cells = pa.array(series.astype(str))  # mixed types: the parser reports the invalid cell
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
