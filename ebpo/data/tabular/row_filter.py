"""`data.filter`: a formula with `and`, `or`, `not` and comparisons with strings."""

import ast
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.formula import Formula
from ebpo.data.tabular.cells import to_array, to_floats, to_strings
from ebpo.data.tabular.columns import Converter
from ebpo.data.tabular.rows import Rows
from ebpo.data.tabular.times import parse_times

_FIRST_CODE = 1e15  # strings are compared as numbers from here, which no measurement equals


class RowFilter(Formula, ast.NodeTransformer):
    """`converters` has the function that converts each of the filter's columns to numbers."""

    def __init__(self, names: Sequence[str], origin: str, config: DataConfig) -> None:
        self._dates = config.dates
        self._literals: list[str] = []
        self._codes: dict[str, float] = {}  # by lowercase string
        self.converters: dict[str, Converter] = {}
        super().__init__(str(config.filter), names, origin, "data.filter", Columns())
        self.converters = dict.fromkeys(self.columns, to_floats) | self.converters

    def mark_false_rows(self, rows: Rows) -> np.ndarray:
        if (is_false := self.evaluate(rows.values, np.arange(len(rows)), rows.ends) == 0).all():
            raise self.make_error("it excludes every row")
        return is_false

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        function = ast.Name("min" if isinstance(node.op, ast.And) else "max", ast.Load())
        operands: list[ast.expr] = [
            self._compare_to_zero(item, ast.NotEq()) for item in node.values
        ]
        return ast.Call(function, operands, [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_negation = isinstance(node.op, ast.Not)
        return (
            self._compare_to_zero(node.operand, ast.Eq())
            if is_negation
            else self.generic_visit(node)
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        for column, literal in ((node.left, node.comparators[0]), (node.comparators[0], node.left)):
            if isinstance(literal, ast.Constant) and isinstance(literal.value, str):
                names = [n for n, key in self._identifiers.items() if key in ast.unparse(column)]
                if len(names) != 1:
                    raise self.make_error("a string must be compared with one column")
                text = self._literals[int(literal.value)]
                if isinstance(node.ops[0], ast.Eq | ast.NotEq):
                    literal.value, self.converters[names[0]] = (
                        self._add_code(text),
                        self._encode_strings,
                    )
                else:
                    self.converters[names[0]] = self._parse_times
                    literal.value = float(self._parse_times(pa.array([text]), ".")[0])
                    if not np.isfinite(literal.value):
                        raise self.make_error(f"{text!r} is not a time; use == or != for strings")
        return self.generic_visit(node)

    def _substitute_columns(self, text: str) -> str:
        """Replace each string by its index first, because it may contain a column's name."""

        def replace_literal(match: re.Match[str]) -> str:
            if match[0].startswith("`"):
                return match[0]
            self._literals.append(match[0][1:-1])
            return f'"{len(self._literals) - 1}"'

        return super()._substitute_columns(re.sub(r"""`.*?`|".*?"|'.*?'""", replace_literal, text))

    def _validate_tree(self) -> None:
        self.tree = self.visit(self.tree)
        super()._validate_tree()

    def _compare_to_zero(self, node: ast.expr, comparison: ast.cmpop) -> ast.Compare:
        return ast.Compare(self.visit(node), [comparison], [ast.Constant(0)])

    def _add_code(self, text: str) -> float:
        """A string such as "ON" has its numeric value, because its column may also be an action."""
        number = float(to_floats(pa.array([text]), ".")[0])
        code = number if np.isfinite(number) else _FIRST_CODE + 1 + len(self._codes)
        return self._codes.setdefault(text.strip().lower(), code)

    def _encode_strings(self, cells: pa.Array, decimal: str) -> np.ndarray:
        strings = pc.utf8_lower(to_strings(cells)).dictionary_encode()
        codes = to_floats(strings.dictionary, decimal)
        for index, text in enumerate(strings.dictionary.to_pylist()):
            is_number = np.isfinite(codes[index]) or text in ("", "nan")
            codes[index] = self._codes.get(text, codes[index] if is_number else _FIRST_CODE)
        return codes[to_array(strings.indices)]

    def _parse_times(self, cells: pa.Array, decimal: str) -> np.ndarray:
        first, second = parse_times(cells, decimal, self._dates).candidates
        if (abs(first - second) > 0).any():
            raise self.make_error("a date is ambiguous; set data.dates to day-first or month-first")
        return np.fmax(first, second)
