"""TorchRL storages that gather rows quickly, and never wait for the device."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import LazyTensorStorage, RoundRobinWriter, TensorStorage

from ebpo import keys


def select_rows(rows: TensorDictBase, index: Any) -> Any:
    """Return `rows[index]`. For a vector of indices, index_select is several times faster."""
    if not _is_index_vector(index):
        return rows[index]
    return rows.apply(lambda column: column.index_select(0, index), batch_size=index.shape)


def _is_index_vector(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 1 and index.dtype == torch.int64


class DatasetStorage(TensorStorage):
    def get(self, index: Any) -> TensorDictBase:
        return select_rows(self._storage, index)


class RingStorage(LazyTensorStorage):
    """A FIFO storage whose length and cursor are tensors. Only `len` and slices read them."""

    rows: Any = None  # [capacity + 1] after the first write; the last row absorbs the padding

    def __init__(self, capacity: int, device: torch.device) -> None:
        super().__init__(capacity, device=device)
        self.length = torch.zeros((), dtype=torch.int64, device=device)
        self.cursor = torch.zeros_like(self.length)

    def __len__(self) -> int:
        return int(self.length)

    def get(self, index: Any) -> TensorDictBase:
        return select_rows(self.rows if _is_index_vector(index) else self.rows[: len(self)], index)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        self.rows[: len(self)][cursor] = data

    def _empty(self) -> None:
        self.rows = None
        self.length.zero_()
        self.cursor.zero_()

    def get_padded(self) -> tuple[TensorDictBase, Tensor]:
        """Return a view of the whole capacity, and the mask [capacity] of the filled rows."""
        return self.rows[:-1], torch.arange(self.max_size, device=self.device) < self.length

    def append(self, transitions: TensorDictBase) -> Tensor:
        """Write the rows whose VALID_MASK is true or absent, and return all rows' indices."""
        is_valid = torch.ones(len(transitions), dtype=torch.bool, device=self.device)
        is_valid &= transitions.get(keys.VALID_MASK, is_valid).flatten()
        transitions = transitions.exclude(keys.VALID_MASK)
        if self.rows is None:
            self.rows, self.initialized = transitions.new_zeros(self.max_size + 1), True
        counts = is_valid.cumsum(0)
        indices = ((self.cursor + counts - 1) % self.max_size).where(is_valid, self.max_size)
        for key, column in self.rows.items(True, leaves_only=True):
            column.index_copy_(0, indices, transitions[key])
        self.cursor.add_(counts[-1]).remainder_(self.max_size)
        self.length.add_(counts[-1]).clamp_max_(self.max_size)
        return indices


class RingWriter(RoundRobinWriter):
    def add(self, data: Any) -> Tensor:
        return self.extend(data.unsqueeze(0))[0]

    def extend(self, data: Any) -> Tensor:
        return self._storage.append(data)
