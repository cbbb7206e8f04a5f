"""Parsing of time columns into seconds since the epoch. Numeric times keep their unit."""

import re
from datetime import datetime
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from ebpo.data.tabular.cells import is_string, to_floats

# dateutil is too slow for every cell, so it parses each distinct date, and Arrow the times of day.
_TIMESTAMP = (
    r"(?i)^(?:(?P<date>.*?)[\sT_,]+)??"
    r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s*(?P<am_pm>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?$"
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)(?:\2(\d\d|\d{4})\b|\.?$)")
_DURATION = re.compile(r"P[\dT][\d.DTHMS]+|(\d[\d.]* ?(days?|h|min|m?s|sec) ?)+")
_COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[T_ ]?([0-2]\d)([0-5]\d)([0-5]\d)?)?$"
DAY = 86_400  # seconds
EPOCH = datetime(1970, 1, 1)
_YEARLESS_DEFAULT = datetime(1804, 1, 1)  # a leap year that precedes any log
YEARLESS_START = (_YEARLESS_DEFAULT - EPOCH).total_seconds()
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class Times(NamedTuple):
    candidates: list[np.ndarray]  # day-first and month-first; not finite for an invalid cell
    kind: Literal["number", "date", "time of day", "date without year"]  # that of the first cell


def parse_times(cells: pa.Array, decimal: str, date_order: str) -> Times:
    """Parse one batch. Dates without a year are in the leap year that begins at YEARLESS_START."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("s"))
    if pa.types.is_temporal(cells.type):
        ticks = cells.cast(pa.int64() if cells.type.bit_width == 64 else pa.int32())
        seconds = to_floats(ticks, decimal) / _TICKS_PER_SECOND[cells.type.unit]
        return Times([seconds] * 2, "date" if pa.types.is_timestamp(cells.type) else "time of day")
    if pa.types.is_nested(cells.type):
        return Times([np.full(len(cells), np.nan)] * 2, "number")
    if not is_string(cells):
        return Times([to_floats(cells, decimal).astype(np.float64)] * 2, "number")
    starts_compact = re.match(_COMPACT, cells[0].as_py() or "")
    if starts_compact and pc.match_substring_regex(cells, _COMPACT).true_count == len(cells):
        cells = pc.replace_substring_regex(cells, _COMPACT, r"\1-\2-\3 \4:\5:\6")
        cells = pc.replace_substring_regex(cells, "( ::|:)$", "")
    if np.isfinite(to_floats(cells[:1], decimal)[0]):
        return Times([to_floats(cells, decimal)] * 2, "number")
    for zone in (None, "UTC"):
        try:
            cells[:1].cast(pa.timestamp("ns", zone))  # fails fast: Arrow tries every cell first
            nanoseconds = cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())
            return Times([to_floats(nanoseconds, decimal) / 1e9] * 2, "date")
        except pa.ArrowInvalid:
            pass  # some cell is not ISO 8601

    dates, seconds = _split_timestamps(cells.fill_null(""))
    unique_dates, candidates = dates.dictionary.to_pylist(), []
    for day_first in (date_order != "month-first", date_order == "day-first"):
        midnights = np.array([_parse_date(date, day_first, date_order) for date in unique_dates])
        candidates.append(midnights[dates.indices.to_numpy()] + seconds)
    if unique_dates[0] == "" or _DURATION.fullmatch(unique_dates[0]):
        return Times(candidates, "time of day")
    is_yearless = 0 <= np.fmax(*candidates)[0] - YEARLESS_START <= 366 * DAY
    return Times(candidates, "date without year" if is_yearless else "date")


def combine_times(first: Times, second: Times) -> Times | None:
    """Add a date and a time of day, in either order. Return None for other kinds."""
    date, time = (second, first) if first.kind == "time of day" else (first, second)
    if time.kind != "time of day" or not date.kind.startswith("date"):
        return None
    return Times([days // DAY * DAY + time.candidates[0] for days in date.candidates], date.kind)


def _split_timestamps(cells: pa.Array) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Return each cell's date string, and its seconds since that date's midnight in UTC."""
    matches = pc.extract_regex(cells, _TIMESTAMP)
    groups = {f.name: pc.struct_field(matches, f.name).fill_null("") for f in matches.type}

    def parse_number(group: str) -> np.ndarray:
        digits = pc.utf8_lpad(pc.replace_substring(groups[group], ",", "."), 1, "0")
        return digits.cast(pa.float64()).to_numpy()

    def is_equal(group: str, value: str) -> np.ndarray:
        return pc.equal(pc.ascii_lower(groups[group]), value).to_numpy(zero_copy_only=False)

    hours = parse_number("hour")
    hours = np.where(is_equal("am_pm", ""), hours, hours % 12) + 12 * is_equal("am_pm", "pm")
    offset = 60 * parse_number("zone_hours") + parse_number("zone_minutes")
    minutes = 60 * hours + parse_number("minute") - np.where(is_equal("sign", "-"), -offset, offset)
    # A cell without a time of day is parsed as a date, and an empty cell is invalid.
    dates = pc.if_else(matches.is_valid(), groups["date"], pc.utf8_rpad(cells, 1, "?"))
    return dates.dictionary_encode(), 60 * minutes + parse_number("second")


def _parse_date(text: str, day_first: bool, date_order: str) -> float:
    """Return seconds since the epoch, or NaN if `text` is invalid in the given order."""
    if not text:
        return 0
    try:
        if _DURATION.fullmatch(text):
            return pd.Timedelta(text).total_seconds()
        numeric = _DAY_AND_MONTH.search(text) if not re.match(r"\d{4}", text) else None
        if numeric and numeric[2] == "." and date_order == "auto":
            day_first = True  # dates separated by periods are conventionally day-first
        day_first = day_first and bool(numeric)
        date = parser.parse(text, default=_YEARLESS_DEFAULT, ignoretz=True, dayfirst=day_first)
    except (ValueError, ArithmeticError):
        return np.nan
    # dateutil silently swaps day and month if the requested order is impossible.
    if numeric and date.day != int(numeric[1 if day_first else 3]):
        return np.nan
    return (date - EPOCH).total_seconds()
