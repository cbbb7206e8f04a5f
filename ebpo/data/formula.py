"""Formulas over named columns: rewards, derived observations and constraints."""

import ast
import re
from collections.abc import Mapping, Sequence

import numpy as np
from simpleeval import InvalidExpression

from ebpo.config.schema import Columns
from ebpo.data.alignment import ROW_FUNCTIONS, Alignment
from ebpo.data.expression import FUNCTION_NAMES, evaluate_expression, is_allowed
from ebpo.data.names import find_column, normalize_name
from ebpo.errors import UserError, make_unknown_name_error

MAX_LENGTH = 2000  # characters


class Formula:
    """A column name, or a formula over the columns `names`. `key` is the setting that holds it.

    `columns` decides the row from which a column without a row function is read. `quoted_names`
    match only in backticks: `a - b` is not a factor of `2*a - b`.
    """

    def __init__(
        self,
        text: str,
        names: Sequence[str],
        origin: str,
        key: str,
        columns: Columns,
        quoted_names: Sequence[str] = (),
    ) -> None:
        if len(text) > MAX_LENGTH:
            raise UserError(f"{key} must have at most {MAX_LENGTH:,} characters, got {len(text):,}")
        self.text, self._names, self._origin, self._key = text, names, origin, key
        self._quoted_names = quoted_names
        self._identifiers: dict[str, str] = {}  # by column name
        try:
            self.tree = ast.parse(self._substitute_columns(text).strip(), mode="eval").body
            self._validate_tree()
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
            name_error = make_unknown_name_error("column", text, filter(None, names))
            raise self.make_error(f"invalid formula or {name_error}") from error
        self.columns = list(self._identifiers)
        self._bind_rows(columns)

    def require_explicit_rows(self) -> None:
        if ambiguous := self._ambiguous_columns:
            name = ambiguous[0] if ambiguous[0].isidentifier() else f"`{ambiguous[0]}`"
            raise self.make_error(
                f"the row of {', '.join(map(repr, ambiguous))} is ambiguous; write now({name}) for "
                f"the action's own row, next({name}) for the row that shows the action's effect, "
                f"or prev({name}) for the row before the action's"
            )

    def evaluate(
        self, columns: Mapping[str, np.ndarray], order: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """Return the value of each row in `order`. `ends` marks each episode's last row."""
        rows = {  # at an episode boundary, `next` and `prev` fall back to the current row
            "now": order,
            "next": np.where(ends, order, np.roll(order, -1)),
            "prev": np.where(np.roll(ends, 1), order, np.roll(order, 1)),
        }
        variables = {key: columns[name][rows[row]] for key, (name, row) in self.inputs.items()}
        try:
            return evaluate_expression(self._expression, variables)
        except RecursionError as error:
            raise self.make_error("it is nested too deeply") from error
        except (TypeError, InvalidExpression) as error:
            raise self.make_error("a function has the wrong number of arguments") from error

    def to_expression(self, observations: Sequence[str], actions: Sequence[str]) -> str | None:
        """Return the formula over the variables of `Process`, or None if it needs other values."""
        names, variables = [*observations, *actions], {}
        for identifier, (name, row) in self.inputs.items():
            if name not in names or (row == "next" and name in actions):
                return None
            variables[identifier] = f"{row}{names.index(name)}"
        return re.sub(r"\w+", lambda match: variables.get(match[0], match[0]), self._expression)

    def make_error(self, reason: object) -> UserError:
        return UserError(f"{self._origin}: {self._key} is {self.text!r}: {reason}")

    def _substitute_columns(self, text: str) -> str:
        """Return the text with each column name replaced by an identifier."""
        normalized_names = set(map(normalize_name, self._names))
        if normalize_name(text) in normalized_names:
            text = f"`{text}`"
        # Try the longest name first, so that `Heater 1 (%)` does not match as `Heater 1`.
        names = [name for name in {*self._names, *normalized_names} if re.match(r"[^\W\d]", name)]
        excluded = set(map(normalize_name, self._quoted_names))
        names = [name for name in names if normalize_name(name) not in excluded]
        names.sort(key=len, reverse=True)
        unquoted = "|".join(r"\s+".join(map(re.escape, name.split())) for name in names) or "(?!)"
        call = rf"(?:{'|'.join(FUNCTION_NAMES)})\("
        pattern = rf"`([^`]+)`|(?<![\w.])(?!{call})({unquoted})(?!\w)"
        return re.sub(pattern, self._get_identifier, text, flags=re.IGNORECASE)

    def _get_identifier(self, match: re.Match[str]) -> str:
        name = find_column(match[1] or match[2], self._names, self._origin)
        return f" {self._identifiers.setdefault(name, f'column{len(self._identifiers)}_')} "

    def _bind_rows(self, columns: Columns) -> None:
        """Give each pair of a column and a row function its own identifier in the syntax tree."""
        names = {identifier: name for name, identifier in self._identifiers.items()}
        alignment = Alignment(self.tree, names, columns)
        if alignment.has_nested_calls:
            raise self.make_error("now, next and prev cannot be nested")
        self._ambiguous_columns = alignment.find_ambiguous_columns()
        self.additive_columns = alignment.find_additive_columns()
        self.inputs: dict[str, tuple[str, str]] = {}  # the column and the row of each identifier
        for node, row in alignment.get_rows().items():
            self.inputs[node.id + row] = names[node.id], row
            node.id += row
        try:
            self._expression = ast.unparse(self.tree)
        except RecursionError as error:
            raise self.make_error("it is nested too deeply") from error

    def _validate_tree(self) -> None:
        nodes = list(ast.walk(self.tree))
        callees = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            if not is_allowed(node):
                syntax = f"+ - * / **, single comparisons and {', '.join(FUNCTION_NAMES)}"
                raise self.make_error(f"it may contain only numbers, columns, {syntax}")
            if isinstance(node, ast.Constant):
                node.value = float(node.value)  # type: ignore[arg-type]
            elif node in callees:
                if (name := ast.unparse(node)) in self._identifiers.values():
                    raise self.make_error("unexpected parentheses after a column name")
                if name not in FUNCTION_NAMES:
                    raise self.make_error(make_unknown_name_error("function", name, FUNCTION_NAMES))
            elif isinstance(node, ast.Name) and node.id not in self._identifiers.values():
                names = filter(None, self._names)
                raise self.make_error(make_unknown_name_error("column", node.id, names))
        if not self._identifiers:
            raise self.make_error("it uses no column")


def parse_observation(text: str, names: Sequence[str], origin: str) -> Formula:
    """Parse an item of `data.columns.observations` that is not a column name."""
    formula = Formula(text, names, origin, "an item of data.columns.observations", Columns())
    if re.search(rf"\b({'|'.join(ROW_FUNCTIONS)})\(", ast.unparse(formula.tree)):
        raise formula.make_error("an observation can use only its own row")
    return formula
