"""Location of a text table's header and delimiter.

csv.Sniffer, which pandas also uses, cannot locate a header below a title, and it can take decimal
commas for delimiters. Arrow detects neither the header nor the delimiter.
"""

import re
from statistics import mode
from typing import NamedTuple

from ebpo.config.schema import Columns
from ebpo.data.names import normalize_name
from ebpo.data.readers.csv_records import count_values, split_line

DELIMITERS = "\t;|, "  # in order of precedence for a table without a header
MAX_HEADER_LINE = 100
MAX_UNIT_LINES = 3


class Header(NamedTuple):
    line_count: int  # lines above the first row
    delimiter: str
    names: list[str]
    match_count: int = 0  # requested columns among the names


def find_header(lines: list[str], columns: Columns) -> Header:
    """Return the line that best matches `columns`. Without one, columns are named by index."""
    requested = [columns.tag, columns.value] if columns.tag else columns.observations
    names = {normalize_name(name or "") for name in [*requested, *columns.actions]} - {""}
    lines = [line.lstrip("\ufeff") for line in lines]
    cells = {delimiter: [split_line(line, delimiter) for line in lines] for delimiter in DELIMITERS}
    widths = {d: mode([len(row) for row in cells[d] if any(row)] or [0]) for d in DELIMITERS}
    candidates = []
    for delimiter in ",;\t| ":
        for index, line in enumerate(lines[:MAX_HEADER_LINE]):
            for text in dict.fromkeys([line, re.sub(r"^[#%] *", "", line)]):  # numpy.savetxt
                row = cells[delimiter][index] if text == line else split_line(text, delimiter)
                match_count = len(names.intersection(map(normalize_name, row)))
                word_count = sum(cell[:1].isalpha() for cell in row)
                is_delimited = delimiter != " " and len(row) > 1
                score = match_count, is_delimited, 1 < len(row) == widths[delimiter], word_count
                candidates.append((score, Header(index + 1, delimiter, row, match_count)))
    score, header = max(candidates, key=lambda candidate: candidate[0])

    delimiter = next((d for d in DELIMITERS if widths[d] > 1), ",")
    indices = [str(index) for index in range(widths[delimiter])]
    numbers = {name for name in names if name.isdecimal()}
    is_indexed = bool(numbers) and numbers <= set(indices)
    is_indexed &= not any(name.isidentifier() for name in names)
    is_row = [len(row) == len(indices) and count_values(row) > 0 for row in cells[delimiter]]
    if any(is_row) and (is_indexed or not (score[0] or score[-1])):
        start = is_row.index(True)
        if not (numbers and _has_numeric_header(cells[delimiter][start:], numbers)):
            return Header(start, delimiter, indices, len(numbers))
        header = Header(start + 1, delimiter, cells[delimiter][start], len(numbers))
    return _skip_unit_lines(header, cells[header.delimiter])


def _has_numeric_header(rows: list[list[str]], requested: set[str]) -> bool:
    """Return whether the first row names columns by number: `time,2,4`, or pandas's `0,1,2`."""
    numbers = [cell for cell in rows[0] if count_values([cell])]
    is_sequence = any(numbers == [str(i + j) for i in range(len(numbers))] for j in (0, 1))
    has_name = len(numbers) < max(map(count_values, rows[1:2]), default=0)
    return requested <= set(numbers) and (is_sequence or has_name)


def _skip_unit_lines(header: Header, rows: list[list[str]]) -> Header:
    """Extend the header by the lines without any value that precede the first row."""
    following = rows[header.line_count :][: MAX_UNIT_LINES + 1]
    count = next((index for index, row in enumerate(following) if count_values(row)), 0)
    return header._replace(line_count=header.line_count + count)
