"""The description of a controlled process: the roles of its columns, its formulas and its limits.

Indices refer to one row: the observations followed by the actions. In an expression, `now3`,
`next3` and `prev3` are column 3 in the action's own row, the next row and the previous row.
"""

import re
from dataclasses import asdict, dataclass
from typing import Any

from ebpo.data.expression import get_variables


@dataclass(frozen=True)
class Process:
    # Known once a table is read.
    reward: str | None = None  # an expression, if the reward can be computed from the columns
    formulas: tuple[int, ...] = ()  # observations that are formulas over columns
    derived: tuple[tuple[int, str], ...] = ()  # those that need only other observations
    sample_period: float | None = None  # in seconds, or in the unit of a numeric time column
    setpoints: tuple[int, ...] = ()
    disturbances: tuple[int, ...] = ()
    # Known once the dataset is prepared for training. Limits have one item per action.
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    rate_limits: tuple[float | None, ...] = ()
    binary_actions: tuple[int, ...] = ()  # on/off actuators, by their index among the actions
    constraints: tuple[tuple[str, str], ...] = ()  # the text and the excess, > 0 if violated
    # [observations + 1][actions]: estimates the actuators' values from a scaled first frame.
    initial_action_weights: tuple[tuple[float, ...], ...] = ()
    row_count: int = 0
    settling_time: int | None = None  # in steps; None unless a plant has been identified

    @property
    def exogenous(self) -> list[int]:
        """The observations that no action affects."""
        return sorted({*self.setpoints, *self.disturbances})

    @property
    def uses_previous_row(self) -> bool:
        expressions = [self.reward or "0", *(margin for _, margin in self.constraints)]
        return any(name.startswith("prev") for e in expressions for name in get_variables(e))

    def get_outputs(self, observation_count: int) -> list[int]:
        """Return the observations that a dynamics model predicts."""
        excluded = {*self.exogenous, *dict(self.derived)}
        return [index for index in range(observation_count) if index not in excluded]

    def get_causes(self, observation_count: int) -> list[int]:
        """Return the observations that a dynamics model reads."""
        return sorted({*self.get_outputs(observation_count), *self.disturbances})

    def to_dict(self) -> dict[str, Any]:
        return {key: _convert_sequences(value, list) for key, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Process":
        return cls(**{key: _convert_sequences(value, tuple) for key, value in stored.items()})


def split_variable(name: str) -> tuple[str, int]:
    """Return the row and the column of a variable, such as ("next", 3) for `next3`."""
    row, index = re.split(r"(?=\d)", name, maxsplit=1)
    return row, int(index)


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    if isinstance(value, list | tuple):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value
