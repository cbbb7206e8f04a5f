"""NumPy archives."""

import zlib
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from ebpo.config.schema import DataConfig
from ebpo.data.arrays.load import load_store
from ebpo.data.arrays.store import VALUE_KINDS, Arrays, ArrayStore
from ebpo.data.dataset import Dataset
from ebpo.data.memory import count_loaded_bytes, require_memory
from ebpo.data.readers import wrap_parse_errors

_ERRORS = (BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError)


def read_npz(path: Path, config: DataConfig) -> Dataset:
    def read_arrays(keys: list[str]) -> Arrays:
        require_memory(sum(abs(count_loaded_bytes(*headers[key])) for key in keys), path)
        return {key: npy.read_array(archive.open(f"{key}.npy"), allow_pickle=False) for key in keys}

    with wrap_parse_errors(path, "numeric NPZ", *_ERRORS), ZipFile(path) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        headers = {member.removesuffix(".npy"): _read_header(archive, member) for member in members}
        shapes = {
            k: shape if dtype.kind in VALUE_KINDS else None for k, (shape, dtype) in headers.items()
        }
        return load_store(ArrayStore(str(path), shapes, read_arrays), config)


def _read_header(archive: ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        is_v1 = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0)(file)
    return shape, dtype
