"""Detection of environment resets from the size of observation changes."""

import numpy as np

SAMPLE_ROWS = 2000
TYPICAL_QUANTILE = 0.9


def are_resets(
    observations: np.ndarray, is_selected: np.ndarray, following: np.ndarray | None = None
) -> bool:
    """Return whether the selected rows' median change exceeds most changes of the other rows.

    A row changes to its row of `following`, by default the next row of `observations`.
    """
    following = observations[1:] if following is None else following
    masks = is_selected[: len(following)], ~is_selected[: len(following)]
    if not all(mask.any() for mask in masks):
        return False
    changes = [_compute_squared_changes(observations, following, mask) for mask in masks]
    scale = np.concatenate(changes).mean(0)
    selected, others = ((change / np.where(scale > 0, scale, 1)).sum(1) for change in changes)
    return bool(np.median(selected) > np.quantile(others, TYPICAL_QUANTILE))


def are_ordinary_steps(observations: np.ndarray, is_selected: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether the changes after the selected rows look like those inside episodes."""
    if not is_selected.any() or ends[:-1].all() or are_resets(observations, is_selected):
        return False
    selected, others = (
        _compute_squared_changes(observations, observations[1:], mask[:-1])
        for mask in (is_selected, ~ends)
    )
    return bool((selected <= others.max(0)).all(1).mean() >= TYPICAL_QUANTILE)


def _compute_squared_changes(
    observations: np.ndarray, following: np.ndarray, is_selected: np.ndarray
) -> np.ndarray:
    indices = np.flatnonzero(is_selected)
    sample = indices[:: 1 + len(indices) // SAMPLE_ROWS]
    return np.square(following[sample].astype(np.float64) - observations[sample])
