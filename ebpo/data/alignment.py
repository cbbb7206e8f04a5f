"""Selection of the row from which each column in a reward formula is read."""

import ast
from collections.abc import Iterator, Mapping

from ebpo.config.schema import Columns

ROW_FUNCTIONS = ("now", "next", "prev")


class Alignment:
    """The row functions of a formula. `variables` maps identifiers in `tree` to column names."""

    def __init__(self, tree: ast.expr, variables: Mapping[str, str], columns: Columns) -> None:
        self._tree, self._variables, self._columns = tree, variables, columns
        self._explicit_rows: dict[ast.Name, str] = {}
        self.has_nested_calls = False
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and (row := ast.unparse(node.func)) in ROW_FUNCTIONS:
                references = self._find_references(node)
                self.has_nested_calls |= any(name in self._explicit_rows for name in references)
                self._explicit_rows |= dict.fromkeys(references, row)
        self._terms = list(self._split_terms())

    def get_rows(self) -> dict[ast.Name, str]:
        """Return the row function that applies to each column reference."""
        return {node: self._get_row(node) for node in self._find_references(self._tree)}

    def find_additive_columns(self) -> set[str]:
        """Return the columns that form a term by themselves, such as a recorded reward."""
        return {self._variables[term.id] for term in self._terms if isinstance(term, ast.Name)}

    def find_ambiguous_columns(self) -> list[str]:
        """Return the columns that need a row function and lack one."""
        if self.find_additive_columns() and len(self._terms) == 1:  # a multiple of one column
            return []
        columns, ambiguous = self._columns, []
        explicit_columns = {self._variables[node.id] for node in self._explicit_rows}
        for term in self._terms:
            names = {node: self._variables[node.id] for node in self._find_references(term)}
            names = {node: name for node, name in names.items() if name != columns.terminal}
            mixes_rows = any(self._get_row(node) != "next" for node in names)
            for node, name in names.items():
                if node in self._explicit_rows or name in columns.actions:
                    continue
                if name not in columns.observations or mixes_rows or name in explicit_columns:
                    ambiguous.append(name)
        return list(dict.fromkeys(ambiguous))

    def _get_row(self, node: ast.Name) -> str:
        is_observation = self._variables[node.id] in self._columns.observations
        return self._explicit_rows.get(node, "next" if is_observation else "now")

    def _find_references(self, tree: ast.AST) -> list[ast.Name]:
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        return [node for node in names if node.id in self._variables]

    def _is_constant(self, node: ast.expr) -> bool:
        return not self._find_references(node)

    def _split_terms(self) -> Iterator[ast.expr]:
        """Yield the terms of the formula as a weighted sum, without their constant weights."""
        pending = [self._tree]
        while pending:
            match node := pending.pop():
                case ast.UnaryOp(operand=operand):
                    pending.append(operand)
                case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                    pending += [right, left]
                case ast.BinOp(left, ast.Mult(), right) if self._is_constant(left):
                    pending.append(right)
                case ast.BinOp(left, ast.Mult() | ast.Div(), right) if self._is_constant(right):
                    pending.append(left)
                case ast.Call(ast.Name(function), [argument]) if function in ROW_FUNCTIONS:
                    pending.append(argument)
                case _:
                    yield node
