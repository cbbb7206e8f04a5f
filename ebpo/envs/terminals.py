"""Detection and correction of timeouts that are mislabeled as terminations.

A single mislabeled terminal flag can change `Spec.reward_shift` and enable the failure penalty.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.episode_index import get_episode_ids
from ebpo.errors import UserError

MIN_TIME_LIMIT = 20  # in shorter episodes, a real failure is often on the last step by chance
MAX_MISLABELED_FRACTION = 0.01  # of episodes; a count of 1 is always allowed


def has_only_mislabeled_timeouts(dataset: Dataset) -> bool:
    """Return whether terminal transitions are rare, all at the time limit, and not outliers."""
    is_terminal = dataset.terminals[dataset.ends]  # [episodes]
    max_count = max(1, MAX_MISLABELED_FRACTION * len(is_terminal))
    if is_terminal.all() or not 0 < is_terminal.sum() <= max_count:
        return False
    # Without a next observation, loading drops a truncated transition but keeps a terminal one.
    lengths = np.bincount(get_episode_ids(dataset.ends), weights=dataset.next_known)
    is_at_limit = lengths == max(lengths.max(), MIN_TIME_LIMIT)
    if not is_at_limit[is_terminal].all() or is_at_limit[~is_terminal].mean() <= 0.5:
        return False
    # A reward or an observation outside the nonterminal range is evidence of a real termination.
    is_nonterminal = ~dataset.terminals[:, None]
    for values in (dataset.rewards[:, None], dataset.next_observations):
        low = values.min(0, where=is_nonterminal, initial=np.inf)
        high = values.max(0, where=is_nonterminal, initial=-np.inf)
        if ((values[dataset.terminals] < low) | (values[dataset.terminals] > high)).any():
            return False
    return True


def convert_terminals_to_timeouts(dataset: Dataset) -> Dataset:
    """Clear the terminal flags, and drop transitions with no next observation to bootstrap from."""
    is_kept = dataset.next_known
    timeouts = dataset.ends | np.roll(~is_kept, -1)
    dataset = replace(dataset, terminals=np.zeros_like(timeouts), timeouts=timeouts)
    if is_kept.all():
        return dataset
    if (count := is_kept.sum()) < 2:
        raise UserError(f"the dataset needs >= 2 transitions with a next observation, got {count}")
    arrays: dict[str, Any] = {
        name: value[is_kept]
        for name, value in vars(dataset).items()
        if isinstance(value, np.ndarray)
    }
    return replace(dataset, **arrays)
