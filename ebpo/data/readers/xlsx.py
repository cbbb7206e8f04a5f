"""Excel workbooks. A worksheet is converted to text, so it follows the rules for CSV files.

openpyxl streams the rows. The faster calamine allocates a sheet's whole bounding box, so one
distant cell would abort the process.
"""

import io
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook

from ebpo.config.schema import DataConfig
from ebpo.data.memory import check_expansion, require_memory
from ebpo.data.readers import wrap_library_errors
from ebpo.data.readers.csv import CsvTable
from ebpo.data.readers.csv_header import MAX_HEADER_LINE, find_header
from ebpo.data.readers.text import TextFile
from ebpo.errors import UserError, make_unknown_name_error

MAX_ROWS = 1 << 20  # Excel's limit
MAX_CELL_LENGTH = 200  # characters; the rest of a longer string is ignored


def open_workbook(path: Path, config: DataConfig) -> CsvTable:
    content, file_size = io.BytesIO(), path.stat().st_size
    # openpyxl warns of styles and extensions that it ignores.
    with wrap_library_errors(path, "an xlsx workbook"), warnings.catch_warnings(action="ignore"):
        with ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        check_expansion(byte_count, file_size, path)
        require_memory(byte_count, path)
        with closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
            sheet, width = _select_sheet(book.worksheets, path, config)
            for index, row in enumerate(sheet.iter_rows(max_col=width, values_only=True)):
                if index == MAX_ROWS:
                    raise UserError(f"{path} has more than {MAX_ROWS:,} rows")
                content.write(_format_row(row, width).encode())
                check_expansion(content.tell(), file_size, path)
    return CsvTable(TextFile(path, "utf-8", content.getvalue()), config)


def _select_sheet(sheets: list[Any], path: Path, config: DataConfig) -> tuple[Any, int]:
    """Return the worksheet whose header has the most requested columns, and its width."""
    candidates = []
    for sheet in sheets:
        if config.sheet in (None, sheet.title):
            sheet.reset_dimensions()  # some writers declare a wrong size
            rows = list(sheet.iter_rows(max_row=MAX_HEADER_LINE, values_only=True))
            if width := max(map(len, rows), default=0):
                lines = [_format_row(row, width) for row in rows]
                candidates.append((find_header(lines, config.columns).match_count, sheet, width))
    titles = [sheet.title for sheet in sheets]
    if config.sheet and config.sheet not in titles:
        raise UserError(f"{path}: {make_unknown_name_error('data.sheet', config.sheet, titles)}")
    if not candidates:
        raise UserError(f"{path} is empty")
    best_count, sheet, width = max(candidates, key=lambda candidate: candidate[0])
    titles = [sheet.title for count, sheet, _ in candidates if count == best_count]
    if best_count and len(titles) > 1:
        raise UserError(f"{path} has the columns in several worksheets; set data.sheet: {titles}")
    return sheet, width


def _format_row(row: tuple[Any, ...], width: int) -> str:
    return "\t".join(map(_format_cell, row)) + "\t" * (width - max(len(row), 1)) + "\n"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        # Without a separator, the number is independent of the locale of any numbers in strings.
        mantissa, _, exponent = repr(value).partition("e")
        integer, _, fraction = mantissa.partition(".")
        return f"{integer}{fraction}e{int(exponent or 0) - len(fraction)}"
    text = "" if value is None else " ".join(str(value)[:MAX_CELL_LENGTH].split())
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
