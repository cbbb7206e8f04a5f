"""Resolution of `data.columns` and the related settings against a table's names."""

from collections import defaultdict

from ebpo.config.read import parse_yaml
from ebpo.config.schema import Columns, DataConfig
from ebpo.data.formula import Formula
from ebpo.data.names import normalize_name
from ebpo.data.tabular.cells import to_floats
from ebpo.data.tabular.columns import Converter
from ebpo.data.tabular.long_format import LongTable
from ebpo.data.tabular.observations import resolve_observations
from ebpo.data.tabular.row_filter import RowFilter
from ebpo.data.tabular.table import Table
from ebpo.errors import UserError


class Layout:
    """The role of each column that is read. In `columns`, names are exact and `time` is a list."""

    def __init__(self, source: Table, config: DataConfig) -> None:
        requested, is_long = config.columns, config.columns.tag or config.columns.value
        self.table: Table | LongTable = LongTable(source, requested) if is_long else source
        table = self.table
        required = ("observations", "actions", "reward")
        if unset := [f"data.columns.{key}" for key in required if not getattr(requested, key)]:
            raise UserError(
                f"set {', '.join(unset)}; {table.origin} has columns {table.names[:50]}"
            )
        if config.resample and not requested.time:
            raise UserError("data.resample needs data.columns.time")
        observations, self.derived = resolve_observations(table, requested)
        columns = self.columns = Columns(
            observations=observations,
            actions=[table.find_column(name) for name in table.expand_columns(requested.actions)],
            episode=requested.episode and source.find_column(requested.episode),
            time=_resolve_time(source, requested.time),
            terminal=requested.terminal and table.find_column(requested.terminal),
        )
        names = columns.observations + columns.actions
        for name in (name for name in names if names.count(name) > 1):
            raise UserError(f"{name!r} is listed twice in data.columns.observations and .actions")
        reward = str(requested.reward)
        self.reward = Formula(reward, table.names, table.origin, "data.columns.reward", columns)
        if config.is_strict:
            self.reward.require_explicit_rows()
        derived_inputs = [name for formula in self.derived.values() for name in formula.columns]
        self.scalar_names = [
            *self.reward.columns,
            *derived_inputs,
            *filter(None, [columns.terminal]),
        ]
        vector_names = [name for name in names if name not in self.derived]
        self.numeric_names = list(dict.fromkeys(vector_names + self.scalar_names))
        self.additive_names = self.reward.additive_columns - set(vector_names)
        self._classify_by_row({*observations, *derived_inputs})
        self._resolve_filter(source, config)
        episode = normalize_name(columns.episode or "")
        filled = [table.find_column(n) for n in config.forward_fill if normalize_name(n) != episode]
        self.filled_names = [name for name in filled if name in self.converters]

    def _classify_by_row(self, observed: set[str]) -> None:
        """Find the unobserved columns that are read only in the action's row, or only after it."""
        rows = defaultdict(set, {name: {"now"} for name in self.columns.actions})
        for name, row in self.reward.inputs.values():
            if name not in observed and name != self.columns.terminal:
                rows[name].add(row)
        self.next_row_names = [name for name in rows if rows[name] == {"next"}]
        others = [n for n in rows if rows[n] == {"now"} and n not in self.columns.actions]
        self.action_row_names = [*self.columns.actions, *others]
        self.recorded_rewards = [name for name in others if name in self.additive_names]

    def _resolve_filter(self, source: Table, config: DataConfig) -> None:
        """Set `row_filter` or, for the long format's own columns, `cell_filter`."""
        self.row_filter: RowFilter | None = None
        self.cell_filter: RowFilter | None = None
        self.converters: dict[str, Converter] = dict.fromkeys(self.numeric_names, to_floats)
        if not config.filter:
            return
        tags = set(self.table.names)
        names = [*self.table.names, *(name for name in source.names if name not in tags)]
        row_filter = RowFilter(names, source.origin, config)
        if tags.issuperset(row_filter.columns):
            self.row_filter, self.converters = row_filter, row_filter.converters | self.converters
        elif tags.isdisjoint(row_filter.columns):
            self.cell_filter = row_filter
        else:
            raise row_filter.make_error("it must use either tags or the table's own columns")
        self.scalar_names += [name for name in row_filter.columns if name in tags]


def _resolve_time(table: Table, requested: str | list[str] | None) -> list[str]:
    """A string is a column's name if possible, and otherwise a list, as on the command line."""
    names = requested or []
    if isinstance(names, str):
        is_name = normalize_name(names) in map(normalize_name, table.names)
        is_list = not is_name and (names.startswith("[") or "," in names)
        text = names if names.startswith("[") else f"[{names}]"
        names = parse_yaml(text, "data.columns.time") if is_list else [names]
    if len(names) > 2:
        raise UserError(f"data.columns.time must have one or two columns, got {names}")
    return [table.find_column(str(name)) for name in names]
