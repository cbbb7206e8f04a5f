"""Formatting of user-supplied strings and tables for a terminal."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def escape_unprintable(value: object) -> str:
    """Return `value` as one line, with control characters and undecodable bytes escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def format_table(header: Sequence[str], rows: Iterable[Iterable], label_count: int = 1) -> str:
    """Escape all cells, left-align the first `label_count` columns and right-align the rest."""
    cells = [list(map(escape_unprintable, row)) for row in rows]
    alignments = ["left"] * label_count + ["right"] * (len(header) - label_count)
    return tabulate(cells, header, "plain", disable_numparse=True, colalign=alignments)
