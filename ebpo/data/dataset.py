"""The `Dataset` class, and its construction from arrays in D4RL's layout."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebpo.data.arrays.resets import are_ordinary_steps, are_resets
from ebpo.data.arrays.validation import validate_arrays
from ebpo.data.episode_index import get_step_indices
from ebpo.data.frames import detect_frame_stack, get_newest_frame
from ebpo.data.process import Process
from ebpo.data.reductions import reduce_rows
from ebpo.errors import UserError

log = logging.getLogger(__name__)

Bounds = tuple[np.ndarray, np.ndarray]  # low and high

REQUIRED_KEYS = ("observations", "actions", "rewards")
OPTIONAL_KEYS = ("next_observations", "terminals", "timeouts")
LOCOMOTION_SIZES = ((11, 3), (17, 6), (111, 8))  # D4RL's observation and action sizes
LOCOMOTION_TIME_LIMIT = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Unscaled transitions in time order, one per row, with contiguous episodes.

    Values are float32 if the source's are, and otherwise float64, which preserves large offsets.
    The last row of every episode has exactly one of `terminals` and `timeouts` set.
    """

    observations: np.ndarray  # [rows, observation]
    actions: np.ndarray  # [rows, action]
    rewards: np.ndarray  # [rows]
    next_observations: np.ndarray  # [rows, observation]
    terminals: np.ndarray  # [rows], bool: the episode terminated
    timeouts: np.ndarray  # [rows], bool: the episode was truncated
    next_known: np.ndarray  # [rows], bool: false for a terminal row without a next observation
    task: str | None = None  # the task that the source specifies
    frames: int = 1  # the number of equal-sized frames in an observation
    newest_first: bool = True  # the order of those frames
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    discontinuity_count: int = 0  # episode ends that the source did not flag
    source_rows: np.ndarray | None = None  # [rows]: indices in the source, if rows were dropped
    times: np.ndarray | None = None  # [rows]: seconds since the epoch, or a numeric time column
    process: Process | None = None  # set if the columns are named
    past_actions: bool = False  # whether each frame ends with the action that preceded it

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self):,} transitions, {int(self.ends.sum()):,} episodes, "
            f"{self.observations.shape[1]} observations, {self.actions.shape[1]} actions)"
        )

    @property
    def ends(self) -> np.ndarray:
        return self.terminals | self.timeouts

    @property
    def newest_frame(self) -> slice:
        return get_newest_frame(self.observations.shape[1], self.frames, self.newest_first)

    @property
    def measurement_size(self) -> int:
        """The number of observations in one frame, without the preceding action."""
        return self.observations.shape[1] // self.frames - self.past_actions * self.actions.shape[1]

    @property
    def is_plant(self) -> bool:
        """Whether `identify_plant` has found a history, set points or disturbances."""
        return bool(self.process and self.process.settling_time)

    def compute_action_bounds(self, task_bounds: Bounds | None) -> Bounds:
        """Return `task_bounds` where they are finite, and the actions' extremes elsewhere."""
        low, high = task_bounds or (-np.inf, np.inf)
        return (
            np.where(np.isfinite(low), low, reduce_rows(np.minimum, self.actions).astype(float)),
            np.where(np.isfinite(high), high, reduce_rows(np.maximum, self.actions).astype(float)),
        )

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest of the arrays, independent of the file format and the history."""
        digest = hashlib.sha256()
        for key in (*REQUIRED_KEYS, *OPTIONAL_KEYS):
            is_stacked = self.past_actions and key.endswith("observations")
            array = getattr(self, key)
            array = np.ascontiguousarray(array[:, : self.measurement_size] if is_stacked else array)
            digest.update(str(array.shape).encode())
            digest.update(array.data)
        return digest.hexdigest()


def from_arrays(
    arrays: Mapping[str, Any], origin: str, is_next_exact: bool = False, is_legacy: bool = False
) -> Dataset:
    """Build a dataset from arrays under D4RL's keys; `origin` labels errors.

    With `is_next_exact`, a next observation that starts the next episode is valid. `is_legacy`
    reproduces the fingerprints of stored runs: it never is, and a timeout overrides a termination.
    """
    arrays = validate_arrays(arrays, origin)
    observations, actions = arrays["observations"], arrays["actions"]
    terminals = arrays.get("terminals", np.zeros(len(observations), bool))
    timeouts = arrays.get("timeouts", np.zeros_like(terminals)).copy()
    if not (is_legacy or _are_done_flags(terminals, timeouts, origin)):
        timeouts &= ~terminals
    next_observations, discontinuity_count = arrays.get("next_observations"), 0
    if next_observations is not None:
        is_continuous = np.append(compare_rows(next_observations[:-1], observations[1:]), False)
        is_discontinuity = ~(is_continuous | terminals | timeouts)[:-1]
        timeouts[:-1] |= is_discontinuity
        discontinuity_count = int(is_discontinuity.sum())
        # At an episode's end, a next observation that equals the next row may follow a reset.
        ends = terminals | timeouts
        lacks_next = is_continuous & ends & (is_legacy or not is_next_exact)
        indices = np.flatnonzero(lacks_next)  # unless it also equals the row's own observation
        lacks_next[indices] = ~compare_rows(next_observations[indices], observations[indices])
        if "timeouts" not in arrays and lacks_next.any():
            lacks_next |= terminals  # D4RL's qlearning_dataset does this at every termination
        if not is_legacy:
            if are_ordinary_steps(observations, lacks_next & timeouts, ends):
                lacks_next &= ~timeouts  # the process continues into the next episode
            is_flagged = ends & ~np.append(is_discontinuity, False)
            if not next_observations[is_flagged].any():  # TorchRL's D4RL loader writes zeros
                lacks_next |= is_flagged & are_resets(observations, is_flagged, next_observations)
    elif "timeouts" not in arrays:
        timeouts = _infer_timeouts(terminals, (observations.shape[1], actions.shape[1]), origin)
    terminals = terminals & ~timeouts
    timeouts[-1] = not terminals[-1]
    if next_observations is None:
        lacks_next = terminals | timeouts

    # Only a terminal row may lack a next observation. Otherwise, truncate one row earlier.
    is_dropped = lacks_next & timeouts
    timeouts |= np.roll(is_dropped, -1) & ~terminals
    keep: Any = ~is_dropped if is_dropped.any() else slice(None)
    if next_observations is None:
        next_observations = observations[(np.arange(len(observations)) + ~lacks_next)[keep]]
    elif lacks_next.any():
        next_observations = next_observations[~is_dropped]  # copies the caller's array
        next_observations[lacks_next[keep]] = observations[lacks_next & terminals]
    observations, has_next = observations[keep], ~lacks_next[keep]
    require_transitions(has_next, origin)
    frames, newest_first = detect_frame_stack(observations, next_observations, has_next)
    return Dataset(
        observations,
        actions[keep],
        arrays["rewards"][keep, 0],
        next_observations,
        terminals[keep],
        timeouts[keep],
        has_next,
        frames=frames,
        newest_first=newest_first,
        discontinuity_count=discontinuity_count,
        source_rows=np.flatnonzero(keep).astype(np.uint32) if is_dropped.any() else None,
    )


def require_transitions(has_next: np.ndarray, origin: str) -> None:
    if (count := has_next.sum()) < 2:
        raise UserError(f"{origin} must have at least 2 complete transitions, got {count}")


def _are_done_flags(terminals: np.ndarray, timeouts: np.ndarray, origin: str) -> bool:
    """Return whether `terminals` is Gym's `done`, which is also set at every time limit."""
    has_both = terminals & timeouts
    if has_both.sum() < 2 or (timeouts & ~terminals)[:-1].any():
        return False
    steps = get_step_indices(terminals)
    if is_done := bool((steps[has_both] == steps.max()).all()):
        log.info("%s sets terminals at every time limit; those rows are read as timeouts.", origin)
    return is_done


def compare_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each pair of rows is equal at the lower of the two precisions."""
    dtype = first.dtype if first.itemsize <= second.itemsize else second.dtype
    return (first.astype(dtype, copy=False) == second.astype(dtype, copy=False)).all(1)


def _infer_timeouts(terminals: np.ndarray, sizes: tuple[int, int], origin: str) -> np.ndarray:
    """Count the steps since the last termination, as D4RL does for its files without timeouts."""
    if sizes not in LOCOMOTION_SIZES:
        log.warning("%s has no timeouts, so only a terminal row ends an episode.", origin)
        return np.zeros_like(terminals)
    log.info("%s has no timeouts; using D4RL's time limit of %d.", origin, LOCOMOTION_TIME_LIMIT)
    return (get_step_indices(terminals) + 1) % LOCOMOTION_TIME_LIMIT == 0
