"""Line-by-line parsing of delimited text, for irregular rows and for locating errors."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise

from ebpo.data.readers.text import MAX_LINE_LENGTH, check_line_length
from ebpo.errors import UserError

log = logging.getLogger(__name__)

Record = tuple[int, list[str]]  # a line number and its cells

MAX_FOOTER_LINES = 10
_VALUE = re.compile(r"[+\-−]?[.,]?\d[\d\s.,:/'eETZ+-]*%?")  # a number or a timestamp


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of one line. An unclosed quote is an ordinary character."""
    cells = _parse_line(normalize_spaces(line, delimiter), delimiter)
    if _is_open(cells):
        cells[-1:] = f'"{cells[-1]}'.split(delimiter)
    return [cell.strip() for cell in cells]


def count_values(cells: list[str]) -> int:
    return sum(bool(_VALUE.fullmatch(cell.strip())) for cell in cells)


def normalize_spaces(text: str, delimiter: str) -> str:
    """Reduce the padding of whitespace-separated text to one space between cells."""
    if delimiter != " ":
        return text
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


@dataclass
class RecordParser:
    origin: str
    delimiter: str
    width: int  # cells per row
    detects_stray_quotes: bool
    _warnings: set[str] = field(default_factory=set)

    def iter_rows(self, lines: Iterable[str], first_line: int) -> Iterator[Record]:
        """Yield the rows of `width` cells, without a footer or a truncated last line."""
        short_rows: list[Record] = []
        for record in self.iter_records(lines, first_line):
            if len(record[1]) < self.width and len(short_rows) < MAX_FOOTER_LINES:
                short_rows.append(record)
            elif short_rows or len(record[1]) > self.width:
                raise self._make_width_error([*short_rows, record][0])
            else:
                yield record
        if any(count_values(cells) > 1 for _, cells in short_rows[:-1]):
            raise self._make_width_error(short_rows[0])
        if short_rows:
            self.warn_once(f"ignored the footer or truncated last line in row {short_rows[0][0]}")

    def warn_once(self, message: str) -> None:
        """A file may be parsed several times."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s: %s.", self.origin, message)

    def iter_records(self, lines: Iterable[str], first_line: int) -> Iterator[Record]:
        """Yield the records that are not empty. A quoted cell may span lines."""
        numbered_lines = enumerate(pairwise(chain(lines, [""])), first_line)
        for line_number, (line, next_line) in numbered_lines:
            check_line_length(line, self.origin)
            cells = _parse_line(line, self.delimiter)
            if _is_open(cells):
                if self._is_row(line) and (not next_line or self._is_row(next_line)):
                    cells = split_line(line, self.delimiter)  # a ditto mark, or an unclosed quote
                else:
                    remaining_lines = (pair[0] for _, pair in numbered_lines)
                    cells = self._join_lines(line, line_number, remaining_lines)
            if "".join(cells).strip():
                yield line_number, cells

    def _is_row(self, line: str) -> bool:
        """Return whether `line` is a complete row by itself, so that no cell can contain it."""
        cells = split_line(line, self.delimiter)
        return self.detects_stray_quotes and len(cells) == self.width and count_values(cells) > 0

    def _join_lines(self, text: str, line_number: int, lines: Iterator[str]) -> list[str]:
        """Return the cells of a record that starts with the line `text` and continues."""
        for line in lines:
            text += line
            if self._is_row(line) or len(text) >= MAX_LINE_LENGTH:
                break
            if '"' in line and not _is_open(cells := _parse_line(text, self.delimiter)):
                return cells
        raise UserError(f"{self.origin}, row {line_number}: a quote is not closed")

    def _make_width_error(self, record: Record) -> UserError:
        line_number, cells = record
        return UserError(
            f"{self.origin}, row {line_number}: {len(cells)} cells where the header has "
            f"{self.width}: {self.delimiter.join(cells)[:60]!r}"
        )


def _parse_line(line: str, delimiter: str) -> list[str]:
    line = line.removesuffix("\n")
    if '"' not in line:
        return line.split(delimiter)
    return next(csv.reader([f"{line}\n"], delimiter=delimiter, skipinitialspace=True))


def _is_open(cells: list[str]) -> bool:
    """Return whether the last cell has an unclosed quote, and so includes the line ending."""
    return cells[-1].endswith("\n")
