"""The observation columns of a table: formulas, set points and disturbances."""

from collections.abc import Mapping, Sequence

import numpy as np

from ebpo.config.schema import Columns
from ebpo.data.formula import Formula, parse_observation
from ebpo.data.names import normalize_name
from ebpo.data.process import Process
from ebpo.data.tabular.rows import Rows
from ebpo.data.tabular.table import TableView


def resolve_observations(
    table: TableView, requested: Columns
) -> tuple[list[str], dict[str, Formula]]:
    """Return the observations' exact names, and the formulas among them by name.

    Set points and disturbances that are not listed as observations are appended.
    """
    known, formulas = set(map(normalize_name, table.names)), {}

    def resolve_name(text: str) -> str:
        if normalize_name(text) in known or not set(text) & set("+-*/(<>=`"):
            return table.find_column(text)
        formulas[text] = parse_observation(text, table.names, table.origin)
        return text

    names = [resolve_name(text) for text in table.expand_columns(requested.observations)]
    exogenous = map(resolve_name, [*requested.setpoints, *requested.disturbances])
    return names + [name for name in dict.fromkeys(exogenous) if name not in names], formulas


def evaluate_observation(rows: Rows, formula: Formula) -> np.ndarray:
    result = formula.evaluate(rows.values, np.arange(len(rows)), rows.ends)
    if not (is_finite := np.isfinite(result)).all():
        row = is_finite.argmin()
        raise rows.make_error(row, formula.text, f"the observation is {result[row]}")
    return result


def describe_formulas(
    reward: Formula,
    formulas: Mapping[str, Formula],
    observations: Sequence[str],
    actions: Sequence[str],
) -> Process:
    """Express the formulas over the observations and actions, where they need nothing else."""
    derived = {
        observations.index(name): formula.to_expression(observations, ())
        for name, formula in formulas.items()
    }
    return Process(
        reward=reward.to_expression(observations, actions),
        formulas=tuple(derived),
        derived=tuple((index, expression) for index, expression in derived.items() if expression),
    )
