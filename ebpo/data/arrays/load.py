"""Conversion of an `ArrayStore` in any supported layout to a `Dataset`."""

import math
import posixpath
from dataclasses import replace

import numpy as np

from ebpo.config.schema import DataConfig
from ebpo.data.arrays.boundaries import compute_flags
from ebpo.data.arrays.environment_axis import merge_environment_axis
from ebpo.data.arrays.keys import resolve_keys
from ebpo.data.arrays.libraries import adapt_layout
from ebpo.data.arrays.store import Arrays, ArrayStore, flatten_observations
from ebpo.data.arrays.unused import check_unused_arrays, select_unused_keys
from ebpo.data.arrays.validation import to_matrix
from ebpo.data.dataset import OPTIONAL_KEYS, REQUIRED_KEYS, Dataset, from_arrays
from ebpo.data.episode_index import get_episode_ids
from ebpo.errors import UserError

_UNUSED = "unused:"  # the prefix of arrays without a role, which are reordered with the others
_NEORL2_KEYS = ("obs", "action", "reward", "next_obs", "done", "truncated")


def load_store(store: ArrayStore, config: DataConfig) -> Dataset:
    origin, is_legacy = store.origin, not config.is_strict
    if is_legacy and (arrays := _read_legacy_arrays(store)):
        return from_arrays(arrays, origin, is_legacy=True)
    store = adapt_layout(store, config.keys)
    keys = resolve_keys(store, config.keys)
    arrays, names, batch_ndim = _read_roles(store, keys)
    if batch_ndim == 2:
        time_axis = store.time_axis if config.time_axis is None else config.time_axis
        arrays = merge_environment_axis(arrays, time_axis, origin)
    for role in ("observations", "actions"):
        arrays[role] = to_matrix(arrays[role], role, origin)
    if "episode_ids" in arrays:
        arrays = _group_episodes(arrays, keys["episode_ids"][0], origin)
    unused = {key.removeprefix(_UNUSED): a for key, a in arrays.items() if key.startswith(_UNUSED)}
    arrays |= compute_flags(arrays, keys, origin)
    is_next_exact = _split_final_observations(arrays) or store.is_next_exact
    arrays = {key: arrays[key] for key in (*REQUIRED_KEYS, *OPTIONAL_KEYS) if key in arrays}
    data = from_arrays(arrays, origin, is_next_exact=is_next_exact, is_legacy=is_legacy)
    check_unused_arrays(unused, arrays, "terminals" in keys or "dones" in keys, origin)
    return replace(data, observation_names=names)


def _read_legacy_arrays(store: ArrayStore) -> Arrays:
    """Return only D4RL's or NeoRL-2's arrays, as stored runs may have read them."""
    roles = (*REQUIRED_KEYS, *OPTIONAL_KEYS)
    names = roles if "observations" in store.shapes else _NEORL2_KEYS
    if not store.shapes.keys() >= set(names[:3]):
        return {}
    arrays = store.read([name for name in names if name in store.shapes])
    return {role: arrays[name] for role, name in zip(roles, names, strict=True) if name in arrays}


def _read_roles(
    store: ArrayStore, keys: dict[str, list[str]]
) -> tuple[Arrays, tuple[str, ...], int]:
    """Return the arrays by role, the observation names, and the number of batch dimensions."""
    roles = {role: names for role, names in keys.items() if role != "ignored"}
    actions, rewards, observations = (
        store.shapes[keys[role][0]] or () for role in ("actions", "rewards", "observations")
    )
    is_batched = len(actions) == 3 or (len(observations) == 3 and rewards[1:2] > (1,))
    batch_ndim = 2 if is_batched and len(actions) > 1 and rewards[:2] == actions[:2] else 1
    unused = select_unused_keys(store, keys, math.prod(actions[:batch_ndim]))
    stored = store.read(sorted({name for names in roles.values() for name in names}) + unused)
    arrays = {role: stored[names[0]] for role, names in roles.items()}
    feature_names: tuple[str, ...] = ()
    for role in ("next_observations", "observations"):
        names = keys.get(role, [])
        if len(names) > 1 or (names and "/" in names[0].removeprefix("next/")):
            group = posixpath.commonpath([posixpath.dirname(name) for name in names])
            leaves = {name.removeprefix(f"{group}/"): stored[name] for name in names}
            arrays[role], feature_names = flatten_observations(leaves, batch_ndim, store.origin)
    return arrays | {_UNUSED + key: stored[key] for key in unused}, feature_names, batch_ndim


def _group_episodes(arrays: Arrays, key: str, origin: str) -> Arrays:
    """Make interleaved episodes contiguous. Next observations then show where an ID is reused."""
    ids, row_count = arrays["episode_ids"].ravel(), len(arrays["actions"])
    run_count = np.count_nonzero(ids[1:] != ids[:-1]) + 1
    if len(ids) != row_count or run_count == len(np.unique(ids.astype(str))):
        return arrays
    if "next_observations" in arrays:
        order = np.argsort(ids, kind="stable")
        return {name: a[order] if a.shape[:1] == (row_count,) else a for name, a in arrays.items()}
    if run_count > row_count / 2:
        raise UserError(
            f"{origin}: the episodes in {key!r} are interleaved; store next_observations, or "
            "each episode's rows contiguously"
        )
    return arrays


def _split_final_observations(arrays: Arrays) -> bool:
    """Derive `next_observations` from extra observations; return whether every episode has one."""
    states, row_count = arrays["observations"], len(arrays["actions"])
    if "next_observations" in arrays or len(states) <= row_count:
        return False
    ends = np.zeros(row_count, bool)
    for key in ("terminals", "timeouts"):
        ends |= arrays.get(key, False)
    episode_indices = get_episode_ids(ends)
    if "episode_lengths" in arrays:  # a flag may also be set inside an episode
        lengths = arrays["episode_lengths"].ravel().astype(int)
        episode_indices = np.repeat(np.arange(len(lengths)), lengths)
    if is_exact := bool(len(states) == row_count + episode_indices[-1] + 1):
        indices = np.arange(row_count) + episode_indices
        arrays |= {"observations": states[indices], "next_observations": states[indices + 1]}
    elif len(states) == row_count + 1:
        arrays |= {"observations": states[:-1], "next_observations": states[1:]}
    return is_exact
