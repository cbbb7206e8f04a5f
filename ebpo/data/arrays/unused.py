"""Rejection of unused arrays that may encode episode boundaries or terminations."""

import math
import re

import numpy as np

from ebpo.data.arrays.boundaries import BOUNDARY_ROLES
from ebpo.data.arrays.resets import are_resets
from ebpo.data.arrays.store import Arrays, ArrayStore
from ebpo.data.dataset import compare_rows
from ebpo.errors import UserError

_STRUCTURE_NAME = re.compile(
    r"done|termin|trunc|time_?(out|limit)|episod|traj|reset|discount|mask|valid"
    r"|(^|_)(eps?|first|last|starts?|ends?|steps?|timesteps?|lens?|lengths?)(_|$)",
    re.IGNORECASE,
)


def select_unused_keys(store: ArrayStore, keys: dict[str, list[str]], row_count: int) -> list[str]:
    """Return the arrays without a role that have at most one value per row.

    Nested ones are selected only by name. If nothing marks truncations, such a name is an error on
    a value that cannot be inspected.
    """
    used = {name for names in keys.values() for name in names}
    shapes = {key: shape for key, shape in store.shapes.items() if key not in used}
    if keys.keys().isdisjoint(("timeouts", "dones", *BOUNDARY_ROLES)):
        for key, shape in shapes.items():
            if shape is None and "/" not in key and _has_structure_name(key):
                raise _make_error(key, "give it a role in data.keys", store.origin)
    return [
        key
        for key, shape in shapes.items()
        if shape and 1 < math.prod(shape) <= row_count
        if "/" not in key or _has_structure_name(key)
    ]


def check_unused_arrays(unused: Arrays, arrays: Arrays, has_terminals: bool, origin: str) -> None:
    """Raise UserError if an unused array marks episode ends or terminations that `arrays` lack."""
    if not unused:
        return
    observations, has_next = arrays["observations"], "next_observations" in arrays
    ends = np.zeros(len(observations), bool)
    for role in ("terminals", "timeouts"):
        ends |= arrays.get(role, False)
    has_structure = has_next or "timeouts" in arrays or ends[:-1].any()
    flagged_ends = ends.copy()
    if has_next:
        following = arrays["next_observations"].reshape(len(ends), -1)
        ends[:-1] |= ~compare_rows(following[:-1], observations[1:])
    for key, values in unused.items():
        is_named = _has_structure_name(key)
        readings = _list_readings(np.squeeze(values), len(ends), is_named)
        matches = [role for role, marks in readings.items() if not (marks & ~ends)[:-1].any()]
        flag_roles = [role for role in matches if role in ("terminals", "inverted")]
        if flag_roles and not has_terminals:
            role = flag_roles[0]
            if (readings[role] == flagged_ends)[:-1].all():  # it only repeats the known ends
                continue
        elif matches or not readings:
            continue
        else:
            candidates = () if has_next else readings  # next observations show every reset
            resets = (r for r in candidates if are_resets(observations, readings[r] & ~ends))
            role = next(resets, next(iter(readings)) if is_named or not has_structure else "")
            if not role:
                continue
        hint = f"set data.keys.{role}={key}"
        if role == "terminals":
            hint += " (or .timeouts, or .dones for both)"
        elif role == "inclusive":
            hint = "add 1 to it, and store it as 'episode_ends'"
        elif role == "inverted":
            hint = "store its inverse as 'terminals' or 'timeouts'"
        raise _make_error(key, hint, origin)


def _make_error(key: str, hint: str, origin: str) -> UserError:
    return UserError(
        f"{origin}: {key!r} is not used, but looks like episode structure; "
        f"if it is, {hint}; otherwise add it to data.keys.ignored"
    )


def _has_structure_name(key: str) -> bool:
    return bool(_STRUCTURE_NAME.search(key.rpartition("/")[2]))


def _list_readings(values: np.ndarray, row_count: int, is_named: bool) -> Arrays:
    """Return the episode ends that `values` would mark under each role that it could have."""
    if values.dtype.kind in "SU":
        values = np.unique(values, return_inverse=True)[1]
    values = values.astype(np.float64)
    if values.ndim != 1 or not np.isfinite(values).all():
        return {}
    changes, is_integer = np.diff(values), (values % 1 == 0).all()
    if len(values) != row_count:
        stops, spans_rows = {}, (0 if is_named else row_count / 2) <= values[-1] <= row_count
        if is_integer and values.min() > 0 and values.sum() == row_count:
            stops["episode_lengths"] = values.cumsum()
        elif is_integer and (changes > 0).all() and values[0] >= 0 and spans_rows:
            stops["episode_starts" if values[0] == 0 else "episode_ends"] = values
            stops["inclusive"] = values + 1
        return {role: np.isin(np.arange(1, row_count + 1), stops[role]) for role in stops}
    if not changes.any():
        return {}
    if values.min() == 0 and np.isin(values, (0, values.max())).all():
        flags = values != 0
        if flags.mean() > 0.5:
            return {"inverted": ~flags}
        readings = {"terminals": flags, "episode_starts": np.append(flags[1:], False)}
        return dict(reversed(readings.items())) if flags[0] else readings
    is_restart = np.append(values[1:] == values.min(), False)
    if is_restart.any() and (changes > 0)[~is_restart[:-1]].all() and is_restart.mean() < 0.5:
        return {"step_indices": is_restart}
    run_count = np.count_nonzero(changes) + 1
    if is_integer and run_count == len(np.unique(values)) <= row_count / 2:
        return {"episode_ids": np.append(changes != 0, False)}
    return {}
