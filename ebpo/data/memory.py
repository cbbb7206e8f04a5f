"""Memory checks that run before a dataset is read."""

import math
import resource
from pathlib import Path

import numpy as np
import psutil

from ebpo.errors import UserError

PEAK_RATIO = 2.5  # upper bound on the peak memory of loading, relative to the data's size
MAX_EXPANSION_RATIO = 200  # of a compressed table's content to its file size
MIN_EXPANSION_LIMIT = 32_000_000  # bytes that any file may expand to
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def require_memory(byte_count: float, origin: object) -> None:
    """Raise UserError if loading `byte_count` bytes of data could exceed the memory limit."""
    limit, peak = psutil.virtual_memory().total, byte_count * PEAK_RATIO
    if _CGROUP_LIMIT_PATH.exists() and (text := _CGROUP_LIMIT_PATH.read_text().strip()).isdigit():
        limit = min(limit, int(text))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limit = min(limit, address_space - psutil.Process().memory_info().vms)
    if peak > limit:
        raise UserError(
            f"{origin} is too large: its {byte_count / 1e9:,.1f} GB of data need up to "
            f"{peak / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB"
        )


def check_expansion(byte_count: int, file_size: int, origin: object) -> None:
    """Raise UserError if `byte_count` bytes of content indicate a decompression bomb."""
    if byte_count > max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * file_size):
        raise UserError(
            f"{origin} expands to more than {MAX_EXPANSION_RATIO} times its {file_size:,} bytes; "
            "if you trust it, save it uncompressed, as CSV"
        )


def count_table_bytes(row_count: int, value_count: int) -> int:
    """Return the size to pass to `require_memory` for a table's parsed values.

    A `Dataset` holds most values twice, and each row adds a time, a reward, flags and indices.
    """
    return 14 * value_count + 40 * row_count


def count_loaded_bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return an array's size in a `Dataset`, where every dtype but float32 becomes float64."""
    return math.prod(shape) * (4 if dtype == np.float32 else max(8, dtype.itemsize))
