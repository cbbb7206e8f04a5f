"""MATLAB files. Numeric variables are columns; no other variable is loaded."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.io import matlab

from ebpo.data.memory import require_memory
from ebpo.data.names import normalize_name
from ebpo.data.readers import wrap_library_errors
from ebpo.data.tabular.table import Batch, Table
from ebpo.errors import UserError

MAX_COLUMNS = 10_000  # of one matrix
_NUMERIC_CLASSES = ("double", "single", "logical", "int", "uint")


class MatlabTable(Table):
    """A matrix `x` gives the columns `x`, `x[0]`, `x[1]`, ...; the only one also `0`, `1`, ..."""

    def __init__(self, path: Path) -> None:
        self.origin = str(path)
        with wrap_library_errors(path, "a MATLAB file"):
            if matlab.matfile_version(self.origin)[0] == 2:
                raise UserError(f"{path} has MATLAB's format 7.3; save it with the option -v7")
            self._shapes = {
                name: shape
                for name, shape, class_name in matlab.whosmat(self.origin)
                if class_name.startswith(_NUMERIC_CLASSES) and len(shape) == 2 and max(shape) > 1
            }
        if not self._shapes:
            raise UserError(f"{path} has no numeric matrix; structs and tables are not supported")
        self._columns: dict[str, tuple[str, int | None]] = {n: (n, None) for n in self._shapes}
        for name, shape in self._shapes.items():
            for index in range(min(shape) if 1 < min(shape) <= MAX_COLUMNS else 0):
                self._columns[f"{name}[{index}]"] = name, index
                if len(self._shapes) == 1:
                    self._columns[str(index)] = name, index
        self.names = list(self._columns)

    def get_label_columns(self) -> list[str]:
        return []

    def expand_columns(self, requested: list[str]) -> list[str]:
        names = []
        for name in requested:
            prefix = f"{normalize_name(name)}["
            names += [n for n in self.names if normalize_name(n).startswith(prefix)] or [name]
        return names

    def estimate_bytes(self, names: list[str]) -> float:
        return 8 * sum(math.prod(self._shapes[name]) for name in self._get_variables(names))

    def iter_batches(self, names: list[str]) -> Iterator[Batch]:
        lengths = {name: max(self._shapes[name]) for name in self._get_variables(names)}
        if len(set(lengths.values())) > 1:
            raise UserError(f"{self.origin}: the variables differ in length: {lengths}")
        require_memory(self.estimate_bytes(names), self.origin)
        with wrap_library_errors(self.origin, "a MATLAB file"):
            matrices = matlab.loadmat(self.origin, variable_names=list(lengths), spmatrix=False)
            columns = zip(names, map(self._columns.__getitem__, names), strict=True)
            yield {
                name: _to_arrow(matrices[variable], index) for name, (variable, index) in columns
            }

    def _get_variables(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(self._columns[name][0] for name in names))


def _to_arrow(matrix: np.ndarray, index: int | None) -> pa.Array:
    """Return one column or, if `index` is None, all. Time runs along the longer axis."""
    matrix = matrix.T if matrix.shape[0] < matrix.shape[1] else matrix
    matrix = matrix if index is None else matrix[:, [index]]
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    values = pa.array(matrix.astype(dtype, casting="same_kind").ravel())
    return (
        pa.FixedSizeListArray.from_arrays(values, matrix.shape[1])
        if matrix.shape[1] > 1
        else values
    )
