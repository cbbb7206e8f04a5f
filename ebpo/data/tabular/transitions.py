"""Transitions from a table with one time step per row: an observation and the action taken."""

from dataclasses import replace

import numpy as np

from ebpo.config.schema import Columns, DataConfig
from ebpo.data.arrays.keys import SYNONYMS
from ebpo.data.arrays.load import load_store
from ebpo.data.arrays.store import ArrayStore
from ebpo.data.dataset import REQUIRED_KEYS, Dataset, from_arrays, require_transitions
from ebpo.data.outliers import screen_dataset
from ebpo.data.roles import declare_roles
from ebpo.data.tabular.cells import to_array, to_floats
from ebpo.data.tabular.cleaning import mark_missing_rows
from ebpo.data.tabular.columns import iter_normalized_batches, read_rows, read_typed_columns
from ebpo.data.tabular.layout import Layout
from ebpo.data.tabular.observations import describe_formulas, evaluate_observation
from ebpo.data.tabular.pairing import reject_reversed_causality
from ebpo.data.tabular.rows import Arrays, Rows
from ebpo.data.tabular.steps import mark_terminal_rows, read_steps
from ebpo.data.tabular.table import Table
from ebpo.errors import UserError


def read_transitions(table: Table, config: DataConfig) -> Dataset:
    if config.columns == Columns() and set(REQUIRED_KEYS) <= set(table.names):
        return _read_d4rl_layout(table, config)
    layout = Layout(table, config)
    data = _build_dataset(read_steps(layout, config), layout)
    if config.alignment == "auto" and config.is_strict:
        reject_reversed_causality(data, table.origin)
    return declare_roles(data, config.columns)


def _read_d4rl_layout(table: Table, config: DataConfig) -> Dataset:
    if config.filter or config.forward_fill or config.resample or config.alignment != "auto":
        raise UserError("data.filter, .forward_fill, .resample and .alignment need data.columns")

    def read_arrays(keys: list[str]) -> Arrays:
        id_keys = [
            key for key in keys if key in (config.keys.episode_ids, *SYNONYMS["episode_ids"])
        ]
        keys = [key for key in keys if key not in id_keys]
        if (arrays := read_typed_columns(table, keys)) is None:
            rows = read_rows(table, dict.fromkeys(keys, to_floats), Columns(), config)
            mark_missing_rows(rows, {}, replace(config, missing="refuse"))
            arrays = rows.values
        for key in id_keys:  # IDs may be strings
            batches = iter_normalized_batches(table, [key])
            arrays[key] = np.concatenate([to_array(batch[key]) for _, batch in batches])
        return arrays

    data = load_store(ArrayStore(table.origin, dict.fromkeys(table.names), read_arrays), config)
    return screen_dataset(data, config, table.origin, table.format_row)


def _build_dataset(rows: Rows, layout: Layout) -> Dataset:
    columns, values, ends, origin = layout.columns, rows.values, rows.ends, rows.table.origin
    require_transitions(~ends, origin)
    # A terminal row is followed by its resulting observation if the flag was logged beside that.
    terminals = mark_terminal_rows(rows, columns.terminal)
    arrays = {"terminals": terminals & ends, "timeouts": ends & ~terminals}
    rewards = arrays["rewards"] = layout.reward.evaluate(values, np.arange(len(rows)), ends)
    rewards[arrays["timeouts"]] = 0  # these rows only supply a next observation
    if not (is_finite := np.isfinite(rewards)).all():
        row = is_finite.argmin()
        raise rows.make_error(row, layout.reward.text, f"the reward is {rewards[row]}")
    values |= {name: evaluate_observation(rows, item) for name, item in layout.derived.items()}
    observation_names = _expand_names(columns.observations, values)
    action_names = _expand_names(columns.actions, values)
    for key in ("observations", "actions"):
        arrays[key] = np.column_stack([values.pop(name) for name in getattr(columns, key)])
    arrays["actions"][arrays["timeouts"]] = 0
    process = describe_formulas(layout.reward, layout.derived, observation_names, action_names)
    if rows.times is not None:
        process = replace(process, sample_period=float(np.median(np.diff(rows.times)[~ends[:-1]])))
    values.clear()  # lowers the peak memory
    data = from_arrays(arrays, origin)
    kept = slice(None) if data.source_rows is None else data.source_rows
    return replace(
        data,
        terminals=terminals[kept],
        timeouts=data.timeouts & ~terminals[kept],
        times=None if rows.times is None else rows.times[kept],
        process=process,
        observation_names=observation_names,
        action_names=action_names,
    )


def _expand_names(columns: list[str], arrays: Arrays) -> tuple[str, ...]:
    """Return one name per feature: a column `x` of lists gives `x[0]`, `x[1]` and so on."""
    names: list[str] = []
    for name in columns:
        shape = arrays[name].shape
        names += [f"{name}[{index}]" for index in range(shape[1])] if shape[1:] else [name]
    return tuple(names)
