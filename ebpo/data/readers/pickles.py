"""Pickles of a dict of arrays, a list of such episodes, a Stable-Baselines3 replay buffer, or the
Industrial Benchmark's list of (state, action, reward, done, next state)."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ebpo.config.schema import DataConfig
from ebpo.data.arrays.load import load_store
from ebpo.data.arrays.store import MAX_DEPTH, check_key_count, open_mapping
from ebpo.data.dataset import Dataset, from_arrays
from ebpo.data.memory import require_memory
from ebpo.data.readers import wrap_parse_errors
from ebpo.data.readers.stable_baselines import open_replay_buffer
from ebpo.data.readers.unpickler import ArrayStub, ObjectStub, ReplayBufferStub, RestrictedUnpickler
from ebpo.errors import UserError

MAX_KEY_LENGTH = 100
EPISODE_LENGTH = 1000
# Each array's index in a tuple, and its size. `done` is omitted, because no episode terminates.
LAYOUT = {"observations": (0, 180), "actions": (1, 3), "rewards": (2, 1)}
LAYOUT["next_observations"] = (4, 180)


def read_pickle(path: Path, config: DataConfig) -> Dataset:
    require_memory(path.stat().st_size, path)
    # Invalid input can make pickle raise any exception.
    with path.open("rb") as file, wrap_parse_errors(path, "a pickle of arrays", Exception):
        content = RestrictedUnpickler(file, encoding="latin1").load()
    if isinstance(content, list) and all(isinstance(row, tuple | list) for row in content):
        return _read_industrial_rows(content, path)
    if not isinstance(content, dict | list | ReplayBufferStub):
        raise UserError(f"{path} must contain a dict, a list or a Stable-Baselines3 replay buffer")
    items = _replace_stubs(dict(enumerate(content)) if isinstance(content, list) else content, path)
    store = open_mapping(items or {}, str(path))
    if isinstance(content, ReplayBufferStub):
        with wrap_parse_errors(path, "a replay buffer", LookupError, TypeError, ValueError):
            store = open_replay_buffer(store)
    return load_store(store, config)


def _replace_stubs(content: Any, path: Path) -> Any:
    """Return nested dicts of arrays and numbers. Other values, which may be cyclic, become None."""
    counter = count()

    def convert_value(value: Any, depth: int) -> Any:
        check_key_count(next(counter), path)
        if isinstance(value, ArrayStub):
            return value.values
        value = value.state if isinstance(value, ObjectStub) else value
        if isinstance(value, dict) and depth <= MAX_DEPTH:
            keys = [key for key in value if isinstance(key, int) or _is_short_string(key)]
            return {key: convert_value(value[key], depth + 1) for key in keys}
        return value if isinstance(value, int | float) and depth else None

    return convert_value(content, 0)


def _is_short_string(key: Any) -> bool:
    return isinstance(key, str) and len(key) <= MAX_KEY_LENGTH


def _read_industrial_rows(rows: list[Any], path: Path) -> Dataset:
    # Tuples can share arrays, so the data can be larger than the file.
    require_memory(len(rows) * sum(size for _, size in LAYOUT.values()) * 8, path)

    arrays = {key: np.empty((len(rows), size)) for key, (_, size) in LAYOUT.items()}
    for row_index, row in enumerate(rows):
        for key, (index, size) in LAYOUT.items():
            values = _flatten_numbers(row[index]) if len(row) == 5 else ()
            if len(values) != size:
                raise UserError(
                    f"{path}: row {row_index} is not the Industrial Benchmark's (state, action, "
                    f"reward, done, next state): {key} must have {size} numbers, got {len(values)}"
                )
            arrays[key][row_index] = values
    data = from_arrays(arrays, str(path))
    data.timeouts[EPISODE_LENGTH - 1 :: EPISODE_LENGTH] = True
    return replace(data, actions=data.actions.clip(-1, 1), task="ib", discontinuity_count=0)


def _flatten_numbers(value: Any) -> Any:
    if isinstance(value, ArrayStub):
        return value.values.ravel()
    items = value if isinstance(value, list | tuple) else [value]
    return items if all(isinstance(item, int | float) for item in items) else ()
