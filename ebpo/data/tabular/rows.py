"""The parsed rows of a table, which each step of loading reorders, filters or completes."""

from dataclasses import dataclass

import numpy as np

from ebpo.data.episode_index import get_episode_ids
from ebpo.data.tabular.table import RowIndex, TableView
from ebpo.errors import UserError

Arrays = dict[str, np.ndarray]  # by column name: [rows], or [rows, size] for a column of lists


@dataclass
class Rows:
    """Methods modify the instance one column at a time, which limits the peak memory."""

    table: TableView
    values: Arrays
    indices: np.ndarray  # [rows]: each row's index in `table`
    ids: np.ndarray  # [rows]: episode IDs, numbered in order of first appearance
    ends: np.ndarray  # [rows], bool: the row is the last of its episode
    times: np.ndarray | None = None  # [rows]; until the rows are ordered, [rows, date orders]
    time_kind: str = "number"  # see `Times.kind`

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def starts(self) -> np.ndarray:
        return np.roll(self.ends, 1)

    def take_rows(self, selection: np.ndarray) -> None:
        """Keep the rows that a mask or an array of indices selects."""
        for name in self.values:
            self.values[name] = self.values[name][selection]
        self.indices, self.ids = self.indices[selection], self.ids[selection]
        self.ends = self.ends[selection]
        if self.times is not None:
            self.times = self.times[selection]

    def drop_rows(self, is_dropped: np.ndarray, truncates: bool = True) -> None:
        """Remove rows. With `truncates`, an episode ends before each of them."""
        if not is_dropped.any():
            return
        if is_dropped.all():
            raise UserError(f"{self.table.origin} must have at least 2 complete transitions, got 0")
        episodes = get_episode_ids(self.ends | is_dropped if truncates else self.ends)[~is_dropped]
        self.take_rows(~is_dropped)
        self.ends = mark_ends(episodes)

    def make_error(self, row: RowIndex, column: str, reason: str) -> UserError:
        return self.table.make_cell_error(self.indices[row], column, reason)

    def read_cell(self, row: RowIndex, column: str) -> object:
        return self.table.read_cell(self.indices[row], column)


def mark_ends(groups: np.ndarray) -> np.ndarray:
    """Mark the last row of each run of equal `groups`."""
    return np.append(groups[1:] != groups[:-1], True)
