"""Evaluation of arithmetic expressions. simpleeval interprets them; `eval` is never called."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any

import numpy as np
from simpleeval import SimpleEval

from ebpo.data.alignment import ROW_FUNCTIONS
from ebpo.errors import UserError

COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "pow",
    ast.USub: "negative",
    ast.UAdd: "positive",
}
UNARY_FUNCTIONS = ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh")
FUNCTION_NAMES = (*UNARY_FUNCTIONS, "min", "max", "clip", "where", *ROW_FUNCTIONS)
_NODE_TYPES = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Name, ast.Load)


class Evaluator:
    """Evaluates with NumPy. A subclass may replace `library` by another with the same names."""

    library: Any = np

    def __init__(self) -> None:
        xp = self.library
        operators: dict[Any, Callable] = {op: getattr(xp, name) for op, name in ARITHMETIC.items()}
        operators |= {op: lambda a, b, op=op: self.compare(op, a, b) for op in COMPARISONS}
        functions: dict[str, Callable] = {
            # NumPy would take a second argument as `out`.
            **{name: _make_unary(getattr(xp, name)) for name in UNARY_FUNCTIONS},
            "min": lambda first, second, *others: reduce(xp.minimum, (first, second, *others)),
            "max": lambda first, second, *others: reduce(xp.maximum, (first, second, *others)),
            "clip": lambda value, low, high: xp.minimum(xp.maximum(value, low), high),
            "where": self.select,
        }
        for name in ROW_FUNCTIONS:  # the caller selects the rows
            functions[name] = lambda value: value
        self.operators = {key: self.wrap(value) for key, value in operators.items()}
        self.functions = {key: self.wrap(value) for key, value in functions.items()}

    def __call__(self, expression: str, variables: Mapping[str, Any]) -> Any:
        with np.errstate(all="ignore"):  # callers handle non-finite results
            interpreter = SimpleEval(self.operators, self.functions, variables)
            return interpreter.eval(expression, parse_expression(expression))

    def wrap(self, function: Callable) -> Callable:
        return function

    def compare(self, comparison: Any, left: Any, right: Any) -> Any:
        return COMPARISONS[comparison](left, right) * 1.0

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return np.where(condition, if_true, if_false)


def is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    is_chained = len(getattr(node, "ops", ())) > 1
    return isinstance(node, (*_NODE_TYPES, *ARITHMETIC, *COMPARISONS)) and not is_chained


@cache
def parse_expression(expression: str) -> ast.expr:
    """Parse and validate `expression`, which may come from a stored run."""
    message = f"invalid expression {expression!r:.100}"
    try:
        tree = ast.parse(expression, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(message) from error
    if not all(map(is_allowed, ast.walk(tree))):
        raise UserError(message)
    return tree


def get_variables(expression: str) -> set[str]:
    names = (node for node in ast.walk(parse_expression(expression)) if isinstance(node, ast.Name))
    return {node.id for node in names} - set(FUNCTION_NAMES)


def _make_unary(function: Callable) -> Callable:
    return lambda value: function(value)


evaluate_expression = Evaluator()
