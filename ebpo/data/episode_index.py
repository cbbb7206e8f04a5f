"""Episode indexing. `done` is a boolean array [transitions] whose last element is true."""

import numpy as np


def get_episode_bounds(done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each episode's first index and the index after its last."""
    stops = np.flatnonzero(done) + 1
    return np.append(0, stops[:-1]), stops


def get_episode_ids(done: np.ndarray) -> np.ndarray:
    """Return each transition's episode number, from 0."""
    return np.cumsum(done) - done


def get_step_indices(done: np.ndarray) -> np.ndarray:
    """Return each transition's index in its episode. The last episode may be unfinished."""
    indices = np.arange(len(done))
    return indices - np.maximum.accumulate(np.where(np.roll(done, 1), indices, 0))
