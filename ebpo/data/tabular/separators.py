"""Detection of the decimal separator."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebpo.config.schema import DataConfig
from ebpo.data.tabular.cells import EXTRA_SEPARATORS, THOUSANDS_SEPARATORS, is_string, match_pattern
from ebpo.data.tabular.table import Batch, Table

_AMBIGUOUS_NUMBER = r"^[+\-−]?[1-9]\d{0,2}[.,]\d{3} ?%?$"  # "1,234" is 1.234 or 1234
_SMALL_INTEGER = r"^[+\-−]?[1-9]\d{0,2}$"


class DecimalDetector:
    """Decides the separator at the first batch that has a number with a separator."""

    def __init__(self, table: Table, config: DataConfig) -> None:
        self._table, self._is_strict = table, config.is_strict
        self._decimal = {"point": ".", "comma": ","}.get(config.decimal)
        self._has_integers: set[str] = set()  # names of columns

    def detect_decimal(self, batch: Batch, rows: np.ndarray) -> str:
        """Return the separator for `batch`, which has the table's `rows` and no label column."""
        if not self._decimal:
            strings = {name: cells for name, cells in batch.items() if is_string(cells)}
            for name in strings.keys() - self._has_integers:
                if match_pattern(strings[name][:1000], _SMALL_INTEGER).any():
                    self._has_integers.add(name)
            strings = {name: cells for name, cells in strings.items() if _has_separator(cells)}
            voted = _vote_on_decimal(list(strings.values()))
            for name, cells in strings.items():
                self._reject_ambiguous_cells(name, cells, rows, voted)
            if voted or any(match_pattern(c, _AMBIGUOUS_NUMBER).any() for c in strings.values()):
                self._decimal = voted or self._table.default_decimal
        return self._decimal or self._table.default_decimal

    def _reject_ambiguous_cells(
        self, name: str, cells: pa.Array, rows: np.ndarray, voted: str | None
    ) -> None:
        default = self._table.default_decimal
        # Values such as 998, 999, 1.001 suggest a thousands separator.
        suggests_thousands = self._is_strict and name in self._has_integers
        if not voted:
            suspects = ".," if suggests_thousands else THOUSANDS_SEPARATORS[default]
        elif voted == default or suggests_thousands or not self._is_strict:
            return
        else:  # the vote contradicts the delimiter's convention, so this column must confirm it
            if match_pattern(cells, f"[{voted}]|[{default}].*[{default}]").any():
                return
            suspects = default
        is_ambiguous = match_pattern(cells, _AMBIGUOUS_NUMBER.replace(".,", suspects))
        if is_ambiguous.any():
            index = is_ambiguous.argmax()
            reason = f"{cells[index].as_py()!r} is ambiguous; set data.decimal to point or comma"
            raise self._table.make_cell_error(rows[index], name, reason)


def _has_separator(cells: pa.Array) -> bool:
    """Search the cells' buffer, which is much faster than matching each cell."""
    text = bytes(cells.buffers()[2] or b"")
    return b"." in text or b"," in text


def _vote_on_decimal(columns: list[pa.Array]) -> str | None:
    """Return the separator that most of the unambiguous cells use, or None for a tie."""
    counts = dict.fromkeys(THOUSANDS_SEPARATORS, 0)
    for cells in columns:
        cells = cells.filter(pc.invert(pc.match_substring_regex(cells, _AMBIGUOUS_NUMBER)))
        for decimal, thousands in THOUSANDS_SEPARATORS.items():
            digits = rf"[\d{thousands}{EXTRA_SEPARATORS}]*[{decimal}]\d+([eE][+-]?\d+)?"
            counts[decimal] += match_pattern(cells, rf"^[+\-−(]?{digits}\s?[%)-]?$").sum()
    return max(counts, key=counts.__getitem__) if counts["."] != counts[","] else None
