"""Conversion of each encoding of episode boundaries to `terminals` and `timeouts`."""

import logging

import numpy as np

from ebpo.data.arrays.store import Arrays
from ebpo.data.arrays.validation import to_flags, to_matrix
from ebpo.data.episode_index import get_step_indices
from ebpo.errors import UserError

log = logging.getLogger(__name__)

FLAG_ROLES = ("terminals", "timeouts", "dones")
BOUNDARY_ROLES = (
    "episode_ids",
    "episode_starts",
    "episode_ends",
    "episode_lengths",
    "step_indices",
)
ENVIRONMENT_IDS = "environment_ids"  # the index on a merged environment axis


def compute_flags(arrays: Arrays, keys: dict[str, list[str]], origin: str) -> Arrays:
    """Return `terminals`, and `timeouts` if any of `arrays` can mark a truncation."""
    row_count = len(arrays["actions"])
    flags = {
        role: to_flags(arrays[role], row_count, keys[role][0], origin)
        for role in FLAG_ROLES
        if role in arrays
    }
    boundaries = [
        decode_ends(role, arrays[role], row_count, keys.get(role, [role])[0], origin)
        for role in (*BOUNDARY_ROLES, ENVIRONMENT_IDS)
        if role in arrays
    ]
    if not boundaries and "dones" not in flags:
        return flags
    ends = np.logical_or.reduce([*boundaries, *flags.values()])
    terminals = flags.get("terminals", flags.get("dones", np.zeros_like(ends)))
    if "terminals" not in flags and "dones" in flags:
        timeouts = flags["timeouts"] if "timeouts" in flags else _mark_time_limit(ends, origin)
        terminals = terminals & ~timeouts
    return {"terminals": terminals, "timeouts": ends & ~terminals | flags.get("timeouts", False)}


def decode_ends(role: str, values: np.ndarray, row_count: int, key: str, origin: str) -> np.ndarray:
    """Return whether each row ends an episode, according to an array with a boundary role."""
    if values.dtype.kind in "SUO" and role == "episode_ids":
        values = np.unique(values.astype(str), return_inverse=True)[1]
    if role in ("episode_starts", "episode_ends") and values.shape[:1] == (row_count,):
        flags = to_flags(values, row_count, key, origin)
        return np.append(flags[1:], False) if role == "episode_starts" else flags
    values = to_matrix(values, key, origin).ravel()
    if role in ("episode_ids", ENVIRONMENT_IDS, "step_indices"):
        if len(values) != row_count or not np.isfinite(values).all():
            raise UserError(f"{origin}: {key} must be {row_count:,} finite numbers, one per action")
        is_end = values[1:] <= values[:-1] if role == "step_indices" else values[1:] != values[:-1]
        return np.append(is_end, False)
    stops = np.cumsum(values) if role == "episode_lengths" else values
    is_valid = (stops % 1 == 0).all() and (stops[1:] >= stops[:-1]).all() and stops[0] >= 0
    # Otherwise indices could be inclusive, which is off by one row.
    is_complete = role == "episode_starts" and stops[0] == 0 and stops[-1] <= row_count
    if not (is_valid and (is_complete or stops[-1] == row_count)):
        requirement = {
            "episode_starts": "flags, or ascending row indices from 0",
            "episode_ends": f"flags, or ascending exclusive row indices up to {row_count}",
            "episode_lengths": f"lengths whose sum is the number of actions, {row_count}",
        }[role]
        raise UserError(
            f"{origin}: {key} must be {requirement}, got {np.array2string(values, threshold=8)}"
        )
    return np.isin(np.arange(1, row_count + 1), stops)


def _mark_time_limit(ends: np.ndarray, origin: str) -> np.ndarray:
    """Mark the ends of the longest episodes, if there are several."""
    steps = get_step_indices(ends)
    is_at_limit = steps == steps.max()
    if is_at_limit.sum() < 2:
        return np.zeros_like(ends)
    message = "%s has no timeouts; %d episodes end at step %d, which is read as a time limit."
    log.info(message, origin, is_at_limit.sum(), steps.max() + 1)
    return is_at_limit
