"""`ArrayStore`, the interface between array file formats and layouts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ebpo.data.memory import count_loaded_bytes, require_memory
from ebpo.errors import UserError

Arrays = dict[str, np.ndarray]
VALUE_KINDS = "biufSU"  # numbers and fixed-length strings
MAX_DEPTH = 8
MAX_KEY_COUNT = 1_000_000


@dataclass(frozen=True)
class ArrayStore:
    """Arrays that are read on demand. Nested keys are joined by `/`."""

    origin: str  # labels errors
    shapes: dict[str, tuple[int, ...] | None]  # None if unknown, or not of VALUE_KINDS
    read: Callable[[list[str]], Arrays]
    default_keys: dict[str, Any] = field(default_factory=dict)  # the layout's `data.keys`
    is_next_exact: bool = False  # whether each episode's final observation is stored
    time_axis: int | None = None  # if there is an environment axis

    def find_leaves(self, key: str) -> list[str]:
        """Return `key` if it is an array, or else the arrays in that group, in flattening order."""
        if key in self.shapes:
            return [key]
        return sort_keys(name for name in self.shapes if name.startswith(f"{key}/"))

    def add_arrays(self, arrays: Arrays, **default_keys: Any) -> "ArrayStore":
        """Return a store that also has `arrays`, which replace any under the same keys."""

        def read(keys: list[str]) -> Arrays:
            stored = self.read([key for key in keys if key not in arrays])
            return stored | {key: arrays[key] for key in keys if key in arrays}

        shapes = self.shapes | {key: array.shape for key, array in arrays.items()}
        default_keys = self.default_keys | default_keys
        return replace(self, shapes=shapes, read=read, default_keys=default_keys)


def open_mapping(source: Mapping[Any, Any], origin: str) -> ArrayStore:
    """Return a store of the arrays, tensors and lists in a nested mapping."""
    items = list(islice(_iter_nodes(source, origin), MAX_KEY_COUNT + 1))
    check_key_count(len(items), origin)
    arrays = {key: _to_array(value) for key, value in items if not isinstance(value, Mapping)}
    shapes = {key: a.shape if a.dtype.kind in VALUE_KINDS else None for key, a in arrays.items()}
    return ArrayStore(origin, shapes, lambda keys: {key: arrays[key] for key in keys})


def check_key_count(key_count: int, origin: object) -> None:
    if key_count > MAX_KEY_COUNT:
        raise UserError(f"{origin} has more than {MAX_KEY_COUNT:,} keys")


def sort_keys(keys: Iterable[str]) -> list[str]:
    """Return nested keys in flattening order, which datasets and environments share."""
    return sorted(keys, key=lambda key: key.split("/"))


def flatten_observations(
    leaves: Arrays, batch_ndim: int, origin: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Concatenate the entries of a dict observation, and name each feature `key` or `key[i]`."""
    batch_shape, names = next(iter(leaves.values())).shape[:batch_ndim], []
    require_memory(sum(count_loaded_bytes(a.shape, a.dtype) for a in leaves.values()), origin)
    for key, array in leaves.items():
        is_vector = array.dtype.kind in "biuf" and batch_ndim <= array.ndim <= batch_ndim + 1
        if not is_vector or array.shape[:batch_ndim] != batch_shape:
            raise UserError(
                f"{origin}: the observation {key!r} must have one number or vector for each of "
                f"{batch_shape} steps, got {array.dtype} of shape {array.shape}; images are not "
                "supported, and data.keys.observations selects the other entries"
            )
        is_scalar = array.ndim == batch_ndim
        names += [key] if is_scalar else [f"{key}[{i}]" for i in range(array.shape[-1])]
    columns = [a[..., None] if a.ndim == batch_ndim else a for a in leaves.values()]
    return np.concatenate(columns, -1), tuple(names)


def _iter_nodes(
    mapping: Mapping[Any, Any], origin: str, parents: tuple[str, ...] = ()
) -> Iterator[tuple[str, Any]]:
    if len(parents) == MAX_DEPTH:
        raise UserError(f"{origin} is nested more than {MAX_DEPTH} levels deep")
    for name, value in mapping.items():
        path = (*parents, str(name))
        yield "/".join(path), value
        if isinstance(value, Mapping):
            yield from _iter_nodes(value, origin, path)


def _to_array(value: Any) -> np.ndarray:
    """Return an object array if `value` is not an array. It is an error only if it is used."""
    try:
        if hasattr(value, "detach"):  # a tensor, on any device; NumPy has no bfloat16
            is_half = value.is_floating_point() and value.element_size() < 4
            return (value.float() if is_half else value).numpy(force=True)
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.array(None)
