"""Equal-length segments of a dataset, on which policies are compared with the behavior policy."""

from dataclasses import dataclass

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.episode_index import get_episode_bounds, get_step_indices
from ebpo.errors import UserError

MAX_HORIZON = 1000
MIN_SEGMENTS = 20
# The fraction of transitions that must be in episodes with a segment. Terminated episodes always
# have one, so at a lower coverage they would be overrepresented.
MIN_COVERAGE = 0.8
# Bounds on the number of segments, and the rollout steps per ensemble member that they aim for.
MAX_SEGMENTS, ROLLOUT_STEPS = 1000, 32_000


@dataclass(frozen=True)
class Segments:
    """Each segment has `horizon` steps, unless its episode terminates earlier."""

    horizon: int
    discounts: np.ndarray  # [horizon]: the weight of each step
    starts: np.ndarray  # [segments]: transition indices
    episode_stops: np.ndarray  # [segments]: the index after the episode's last transition

    def get_indices(self) -> np.ndarray:
        """Return [segments, horizon]. The last index repeats after a termination."""
        indices = self.starts[:, None] + np.arange(self.horizon)
        return np.minimum(indices, self.episode_stops[:, None] - 1)

    def compute_returns(self, rewards: np.ndarray, absorbing_reward: float) -> np.ndarray:
        """Return each segment's return, with `absorbing_reward` for steps after a termination."""
        is_valid = np.arange(self.horizon) < (self.episode_stops - self.starts)[:, None]
        return np.where(is_valid, rewards[self.get_indices()], absorbing_reward) @ self.discounts


def sample_segments(dataset: Dataset, discount: float, horizon: int | None) -> Segments:
    """Sample from the episodes' first segments or, if those are too few, from all segments."""
    starts, stops = get_episode_bounds(dataset.ends)
    lengths, terminated = stops - starts, dataset.terminals[stops - 1]
    horizon = horizon or _choose_horizon(lengths, terminated, discount)
    counts = _count_segments(lengths, terminated, horizon)
    if counts.sum() < 2:
        raise UserError(f"the dataset has under two segments of {horizon} steps; lower --horizon")
    if np.count_nonzero(counts) >= MIN_SEGMENTS:
        counts = counts.clip(max=1)
    episodes = np.repeat(np.arange(len(stops)), counts)
    segment_starts = starts[episodes] + horizon * get_step_indices(
        np.diff(episodes, append=-1) != 0
    )
    size = np.clip(ROLLOUT_STEPS // horizon, MIN_SEGMENTS, MAX_SEGMENTS)
    sample = np.random.default_rng(0).permutation(len(episodes))[:size]
    discounts = discount ** np.arange(horizon)
    return Segments(horizon, discounts, segment_starts[sample], stops[episodes[sample]])


def _choose_horizon(lengths: np.ndarray, terminated: np.ndarray, discount: float) -> int:
    """Return the longest horizon at which the behavior policy's return can be estimated."""
    max_horizon = MAX_HORIZON
    if discount < 1:  # three time constants have 95% of the weight
        max_horizon = min(max_horizon, round(3 / (1 - discount)))
    if np.count_nonzero(lengths[~terminated] == lengths.max()) > 1:  # the episodes' time limit
        max_horizon = min(max_horizon, int(lengths.max()))
    for horizon in range(max_horizon, 1, -1):
        counts = _count_segments(lengths, terminated, horizon)
        covered_count = lengths[counts > 0].sum()
        if counts.sum() >= MIN_SEGMENTS and covered_count >= MIN_COVERAGE * lengths.sum():
            return horizon
    return 1


def _count_segments(lengths: np.ndarray, terminated: np.ndarray, horizon: int) -> np.ndarray:
    """Count each episode's segments. A shorter last one counts only if the episode terminated."""
    return np.where(terminated, -(-lengths // horizon), lengths // horizon)
