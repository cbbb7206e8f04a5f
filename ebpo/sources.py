"""Dispatch of `data.source` to its reader. Readers are slow to import, so imports are lazy."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ebpo.config.build import ConfigBuilder
from ebpo.config.read import Overrides
from ebpo.config.schema import DataConfig
from ebpo.data.dataset import Dataset
from ebpo.data.history import stack_history
from ebpo.data.outliers import screen_dataset
from ebpo.data.readers.paths import find_table_files, reject_lfs_pointer
from ebpo.errors import UserError

SOURCE_HINT = (
    "data.source must be a file (.hdf5, .npz, .csv, .xlsx, .mat, .parquet, .pickle), a directory "
    "or glob of tables, a Minari directory, "
    "d4rl:ID, minari:ID, generated:NAME, a dict of arrays, a TensorDict or a DataFrame"
)


def load_dataset(source: Any, overrides: Overrides = None) -> Dataset:
    """Load any `data.source`, a dict of arrays under D4RL's keys, or a DataFrame.

    `overrides` are as in `ebpo.train`: `["data.history=4"]` or `{"data.history": 4}`.
    """
    return open_source(source, ConfigBuilder(None, overrides).build_shared().data)


def open_source(source: Any, config: DataConfig) -> Dataset:
    try:
        data = _read_source(source, config)
    except OSError as error:
        raise UserError(f"cannot read {source}: {error.strerror or error}") from error
    # "auto" is resolved when the dataset is prepared for training.
    return data if config.history in ("auto", 1) else stack_history(data, int(config.history))


def _read_source(source: Any, config: DataConfig) -> Dataset:
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Mapping | list) or _import_reader("objects:is_replay_buffer")(source):
        data = _import_reader("objects:read_object")(source, config, "the dataset")
        return screen_dataset(data, config, "the dataset")
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return _read_table(_import_reader("dataframe:DataFrameTable")(source), config)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"{SOURCE_HINT}, got {type(source).__name__}")
    match str(source).split(":", 1):
        case ["generated", name]:
            from ebpo.envs.generated import load_generated

            return load_generated(name)
        case ["d4rl", name]:
            data = _import_reader("d4rl:read_d4rl")(name, config)
            return screen_dataset(data, config, str(source))
        case ["minari", name]:
            return screen_dataset(
                _import_reader("minari:read_minari_id")(name, config), config, str(source)
            )
    return _read_path(Path(source).expanduser(), config)


def _read_path(path: Path, config: DataConfig) -> Dataset:
    if files := find_table_files(path):
        return _read_table(_import_reader("file_set:open_tables")(path, files, config), config)
    if not path.exists():
        hint = "" if path.suffix else f"; {SOURCE_HINT}"
        raise UserError(f"the dataset {path} does not exist{hint}")
    reject_lfs_pointer(path)
    match path.suffix.lower():
        case _ if (path / "state.json").is_file():
            reader = "imitation:read_imitation"
        case _ if path.is_dir():
            reader = "minari:read_minari"
        case ".hdf5" | ".h5" | ".hdf":
            reader = "hdf5:read_hdf5"
        case ".npz":
            reader = "npz:read_npz"
        case ".pickle" | ".pkl":
            reader = "pickles:read_pickle"
        case suffix:
            raise UserError(f"{path} has the unsupported suffix {suffix!r}; {SOURCE_HINT}")
    return screen_dataset(_import_reader(reader)(path, config), config, str(path))


def _read_table(table: Any, config: DataConfig) -> Dataset:
    from ebpo.data.tabular.transitions import read_transitions

    return read_transitions(table, config)


def _import_reader(name: str) -> Any:
    return resolve_name(f"ebpo.data.readers.{name}")
