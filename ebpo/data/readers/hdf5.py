"""HDF5 files, and validated array reading that the Minari reader also uses."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from ebpo.config.schema import DataConfig
from ebpo.data.arrays.load import load_store
from ebpo.data.arrays.store import ArrayStore, check_key_count
from ebpo.data.dataset import Dataset
from ebpo.data.memory import count_loaded_bytes, require_memory
from ebpo.data.readers import wrap_parse_errors
from ebpo.data.readers.paths import reject_lfs_pointer
from ebpo.errors import UserError


def read_hdf5(path: Path, config: DataConfig | None = None) -> Dataset:
    with open_hdf5(path) as file:
        store = ArrayStore(str(path), _read_shapes(file), partial(read_arrays, file))
        return load_store(store, config or DataConfig())


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    reject_lfs_pointer(path)  # such as in a clone of a Minari dataset
    errors = (OSError, KeyError, RuntimeError, TypeError, ValueError)
    with wrap_parse_errors(path, "HDF5", *errors), h5py.File(path, "r") as file:
        yield file


def read_arrays(file: h5py.File, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Read the arrays, after checking that all are stored inside `file` and fit in memory."""
    nodes = {key: _get_array_node(file, key) for key in keys}
    # A compressed chunk is decompressed in full, even if it is larger than its array.
    chunk_bytes = [math.prod(node.chunks or ()) * node.dtype.itemsize for node in nodes.values()]
    total_bytes = sum(count_loaded_bytes(node.shape, node.dtype) for node in nodes.values())
    require_memory(max([total_bytes, *chunk_bytes]), file.filename)
    return {key: np.asarray(node[()]) for key, node in nodes.items()}


def _read_shapes(file: h5py.File) -> dict[str, tuple[int, ...] | None]:
    shapes: dict[str, tuple[int, ...] | None] = {}

    def add_link(key: str, link: object) -> None:
        node = file[key] if isinstance(link, h5py.HardLink) else None
        if not isinstance(node, h5py.Group):
            is_numeric = isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf"
            shapes[key] = node.shape if node is not None and is_numeric else None
        check_key_count(len(shapes), file.filename)

    file.visititems_links(add_link)
    return shapes


def _get_array_node(file: h5py.File, key: str) -> h5py.Dataset:
    label, node = f"{file.filename}: {key}", file
    for part in key.split("/"):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise UserError(f"{label} is missing")
        if not isinstance(link, h5py.HardLink):  # a soft link may point to an external link
            raise UserError(f"{label} is a link, which is not followed; store the array itself")
        node = node[part]
    if not isinstance(node, h5py.Dataset) or node.shape is None or node.dtype.kind not in "biuf":
        raise UserError(f"{label} must be a numeric array, got {node}")
    if node.external or node.is_virtual:
        raise UserError(f"{label} is stored in external files, which are not read")
    return node
