"""Conversion of table cells to numbers, including locale-specific formats."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal separator
EXTRA_SEPARATORS = " '\u00a0\u202f"  # thousands separators with either decimal separator
INVALID = np.inf  # a cell that is neither a number nor empty; an empty cell is NaN
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_REPLACEMENTS = {
    "^(true|yes|on)$": "1",
    "^(false|no|off)$": "0",
    r"(\d)[\s\x{a0}\x{202f}]*%$": r"\1",  # 10% is 10
    r"^(?:\((\d[^()]*)\)|(\d.*)-)$": r"-\1\2",  # (5) and 5- are negative
}
_EMPTY = r"^(|nan|na|none|null|<na>)$"


def is_string(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Convert special types to plain ones, and strip whitespace from strings."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if isinstance(cells, pa.ExtensionArray):  # such as a pandas Period
        cells = cells.storage
    if cells.type in (pa.null(), pa.float16()):  # most of Arrow's functions lack these types
        cells = cells.cast(pa.float64())
    return pc.utf8_trim_whitespace(cells) if is_string(cells) else cells


def to_floats(cells: pa.Array, decimal: str) -> np.ndarray:
    """Return floats [rows], or [rows, size] for lists. Empty cells are NaN, other text INVALID."""
    array = to_array(_parse_floats(cells, decimal) if is_string(cells) else cells)
    if array.dtype.kind not in "biuf" or array.ndim > 2:
        return np.where(to_array(cells.is_null()), np.nan, INVALID)
    array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    return np.where(array == -np.inf, INVALID, array)  # the copy releases Arrow's buffer


def to_strings(cells: pa.Array) -> pa.Array:
    """Return the cells as strings, with "" for null cells and for lists."""
    is_nested = pa.types.is_nested(cells.type)
    return (pa.nulls(len(cells)) if is_nested else cells).cast(pa.string()).fill_null("")


def match_pattern(cells: pa.Array, pattern: str) -> np.ndarray:
    return to_array(pc.match_substring_regex(cells, pattern).fill_null(False))


def reduce_rows(is_true: np.ndarray) -> np.ndarray:
    """Return whether any element of each row is true."""
    return is_true if is_true.ndim == 1 else is_true.any(1)


def to_array(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert to NumPy. Lists give [rows, median length], with NaN for lists of other lengths."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if pa.types.is_decimal(cells.type) or (pa.types.is_boolean(cells.type) and cells.null_count):
        cells = cells.cast(pa.float64())
    if not hasattr(cells, "flatten") or pa.types.is_struct(cells.type):
        return cells.to_numpy(zero_copy_only=False)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    is_valid = lengths == (size := int(np.median(lengths)))
    values = to_array(cells.filter(is_valid).flatten())
    values = values.reshape(is_valid.sum(), size, *values.shape[1:])
    if is_valid.all() or values.dtype.kind not in "biuf":
        return values
    padded = np.full((len(cells), *values.shape[1:]), np.nan)
    padded[is_valid] = values
    return padded


def _parse_floats(text: pa.Array, decimal: str) -> pa.Array:
    if decimal == "." or not pc.match_substring(text, ".").true_count:
        if pc.min(pc.binary_length(text)).as_py() == 0:
            text = pc.if_else(pc.equal(text, ""), None, text)
        with suppress(pa.ArrowInvalid):  # some cell needs the slower parsing below
            _normalize_decimal(text[:10], decimal).cast(pa.float64())  # Arrow does not fail fast
            return _normalize_decimal(text, decimal).cast(pa.float64())
    if (is_full_width := pc.match_substring_regex(text, "^[０-９．，＋－]+$")).true_count:
        text = pc.if_else(is_full_width, pc.utf8_normalize(text, "NFKC"), text)
    text = pc.replace_substring(pc.utf8_lower(text), "−", "-")
    for pattern, replacement in _REPLACEMENTS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    thousands = f"[{THOUSANDS_SEPARATORS[decimal]}{EXTRA_SEPARATORS}]"
    grouped_number = rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+({re.escape(decimal)}\d*)?$"
    ungrouped = pc.replace_substring_regex(text, thousands, "")
    text = pc.if_else(pc.match_substring_regex(text, grouped_number), ungrouped, text)
    is_valid = pc.match_substring_regex(text, _NUMBER.replace(r"\.", re.escape(decimal)))
    other = pc.if_else(pc.match_substring_regex(text, _EMPTY), None, str(INVALID))
    return pc.if_else(is_valid, _normalize_decimal(text, decimal), other).cast(pa.float64())


def _normalize_decimal(text: pa.Array, decimal: str) -> pa.Array:
    return text if decimal == "." else pc.replace_substring(text, decimal, ".")
