"""Delimited and whitespace-separated text. Cells are returned as strings."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from ebpo.config.schema import DataConfig
from ebpo.data.readers.csv_header import MAX_HEADER_LINE, find_header
from ebpo.data.readers.csv_records import Record, RecordParser, normalize_spaces
from ebpo.data.readers.text import TextFile
from ebpo.data.tabular.table import BATCH_SIZE, Batch, RowIndex, Table
from ebpo.errors import UserError

MIN_FORMAT_LINES, MAX_FORMAT_LINES = (
    10,
    100,
)  # that establish the number of decimals in the last column


class CsvTable(Table):
    def __init__(self, file: TextFile, config: DataConfig) -> None:
        self.origin, self._file, self._is_strict = file.origin, file, config.is_strict
        lines = file.read_lines(2 * MAX_HEADER_LINE)  # the rows establish the table's width
        if not "".join(lines).strip():
            raise UserError(f"{self.origin} is empty")
        self._header_lines, self._delimiter, self.names, _ = find_header(lines, config.columns)
        self._estimated_rows = file.size * len(lines) / len("".join(lines))
        self.default_decimal = "," if self._delimiter == ";" else "."
        self._parser = RecordParser(self.origin, self._delimiter, len(self.names), self._is_strict)
        # Either the header or the rows may have a trailing delimiter that the other lacks.
        _, first_row = next(self._iter_records(), (0, self.names))
        if not "".join(first_row[len(self.names) :] + self.names[len(first_row) :]).strip():
            self.names = (self.names + [""] * len(first_row))[: len(first_row)]
            self._parser.width = len(self.names)

    def estimate_bytes(self, names: list[str]) -> float:
        return 8 * self._estimated_rows * len(names)

    def iter_batches(self, names: list[str]) -> Iterator[Batch]:
        indices = {name: self.names.index(name) for name in names}
        blocks, line_number = self._iter_blocks(), self._header_lines + 1
        for text in blocks:
            if (batch := self._parse_block(text, indices)) is None:
                # Rows may now span blocks, so the remaining text is parsed line by line.
                rows = self._parser.iter_rows(_split_lines(chain([text], blocks)), line_number)
                cells = ([row[index] for index in indices.values()] for _, row in rows)
                for group in batched(cells, BATCH_SIZE):
                    yield dict(zip(names, map(pa.array, zip(*group, strict=True)), strict=True))
            elif len(batch[names[0]]):
                yield batch
            line_number += text.count("\n")

    def format_row(self, row: RowIndex) -> str:
        fallback = (self._header_lines + row + 1, None)
        return f"row {next(islice(self._iter_records(), int(row), None), fallback)[0]}"

    def _iter_records(self) -> Iterator[Record]:
        return self._parser.iter_records(_split_lines(self._iter_blocks()), self._header_lines + 1)

    def _iter_blocks(self) -> Iterator[str]:
        for text in self._file.iter_blocks(self._header_lines):
            text = normalize_spaces(text.lstrip("\ufeff"), self._delimiter)
            if self._is_strict and _ends_within_number(text, self._delimiter):
                self._parser.warn_once("ignored the last line, which is truncated")
                text = text[: text.rindex("\n")]
            yield text

    def _parse_block(self, text: str, indices: dict[str, int]) -> Batch | None:
        """Parse `text` with Arrow, or return None unless each line is empty or a complete row."""
        if '"' in text and (f'{self._delimiter} "' in text or _has_unpaired_quote(text)):
            return None
        batch = self._read_with_arrow(text, indices)
        first = next(iter(batch.values())) if batch else None
        if first is None or pc.equal(pc.ascii_trim_whitespace(first), "").true_count:
            empty_rows = rf'\n(?:[^\S\n]|""|[{self._delimiter}])*+(?=\n)'
            batch = self._read_with_arrow(re.sub(empty_rows, "", f"\n{text}\n"), indices)
        return batch

    def _read_with_arrow(self, text: str, indices: dict[str, int]) -> Batch | None:
        block = text.encode()
        column_ids = [str(index) for index in range(len(self.names))]  # names may be duplicated
        types = {str(index): pa.string() for index in indices.values()}
        read = arrow_csv.ReadOptions(use_threads=False, column_names=column_ids)
        read.block_size = len(block) + 1
        parse = arrow_csv.ParseOptions(delimiter=self._delimiter)
        convert = arrow_csv.ConvertOptions(include_columns=list(types), column_types=types)
        try:
            cells = arrow_csv.read_csv(pa.py_buffer(block), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        if '"' in text and len(cells) != sum(map(bool, text.split("\n"))):  # a cell spans lines
            return None
        return {name: cells[str(index)].combine_chunks() for name, index in indices.items()}


def _split_lines(blocks: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(map(io.StringIO, blocks))


def _has_unpaired_quote(text: str) -> bool:
    characters = np.frombuffer(f"{text}\n".encode(), np.uint8)
    quotes, line_ends = (np.flatnonzero(characters == ord(character)) for character in '"\n')
    return bool((np.searchsorted(quotes, line_ends) % 2).any())


def _ends_within_number(text: str, delimiter: str) -> bool:
    """Return whether an unterminated last line has fewer decimals than all lines before it."""
    if text.endswith("\n"):
        return False
    lines = text.split("\n")[-MAX_FORMAT_LINES:]
    fractions = (re.search(r"[.,](\d+)$", line.rpartition(delimiter)[2]) for line in lines)
    *counts, last_count = (len(match[1]) if match else 0 for match in fractions)
    is_fixed = len(counts) >= MIN_FORMAT_LINES and len(set(counts)) == 1
    is_padded = any(line.endswith("0") for line in lines[:-1])  # only a fixed format pads
    return is_fixed and is_padded and lines[-1].strip() != "" and last_count < counts[0]
