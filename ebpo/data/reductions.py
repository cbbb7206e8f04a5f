"""Helpers for reducing an array [rows, columns] over millions of rows."""

from collections.abc import Iterator

import numpy as np

CHUNK_VALUES, MIN_CHUNK_ROWS = 40_000, 100


def iter_chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive rows of `values`, few enough to stay in a CPU's cache."""
    row_count = max(MIN_CHUNK_ROWS, CHUNK_VALUES // values.shape[1])
    return (values[start : start + row_count] for start in range(0, len(values), row_count))


def reduce_rows(function: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Reduce blocks of rows first, because NumPy is slow along the long axis of a narrow array."""
    split = len(values) // 256 * 256
    if split and values.flags.c_contiguous:
        blocks = function.reduce(values[:split].reshape(-1, 256, values.shape[1]))
        values = np.concatenate([blocks, values[split:]])
    return function.reduce(values)
