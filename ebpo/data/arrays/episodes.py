"""Stores with separate arrays for each episode."""

import re
from collections import defaultdict

import numpy as np

from ebpo.data.arrays.boundaries import FLAG_ROLES
from ebpo.data.arrays.keys import SYNONYMS
from ebpo.data.arrays.store import Arrays, ArrayStore, check_key_count
from ebpo.data.memory import count_loaded_bytes, require_memory
from ebpo.errors import UserError

GROUP_KEY = re.compile(r"(?P<prefix>\D*)(?P<episode>\d{1,18})/(?P<field>.+)")
_FLAG_KEYS = {key for role in FLAG_ROLES for key in SYNONYMS[role]}


def concatenate_episodes(
    store: ArrayStore, pattern: re.Pattern[str], action_key: str | None
) -> ArrayStore | None:
    """Return a store of each field over all episodes, or None if no episode has actions.

    `pattern` matches the `episode` number and the `field` in a key, and optionally a tuple `item`.
    """
    groups: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(pattern.fullmatch, store.shapes)):
        parts = match.groupdict()
        field = "/".join(filter(None, (parts["field"], parts.get("item"))))
        groups[parts.get("prefix", ""), int(parts["episode"])][field] = match.string
    episodes = [groups[name] for name in sorted(groups)]
    fields = dict.fromkeys(field for episode in episodes for field in episode)
    check_key_count(len(fields) * len(episodes), store.origin)
    action_key = next((key for key in (action_key, *SYNONYMS["actions"]) if key in fields), None)
    if action_key is None:
        return None
    lengths = [(store.shapes.get(episode.get(action_key, "")) or (0,))[0] for episode in episodes]
    if 0 in lengths:
        raise UserError(f"{store.origin}: episode {lengths.index(0)} has no numeric {action_key!r}")

    def compute_shape(field: str) -> tuple[int, ...] | None:
        shapes = [store.shapes.get(episode.get(field, "")) for episode in episodes]
        for extra in (0, 1):  # 1 for a final observation
            pairs = zip(shapes, lengths, strict=True)
            if all(shape and shape == (n + extra, *(shapes[0] or ())[1:]) for shape, n in pairs):
                return (sum(lengths) + extra * len(lengths), *(shapes[0] or ())[1:])
        return (sum(lengths),) if field in _FLAG_KEYS and set(shapes) == {()} else None

    def read(names: list[str]) -> Arrays:
        if invalid := [name for name in names if shapes[name] is None]:
            raise UserError(
                f"{store.origin}: every episode's {invalid[0]!r} must be a numeric array with one "
                "row per action, or every episode's must have one more"
            )
        stored = store.read([episode[name] for name in names for episode in episodes])
        require_memory(sum(count_loaded_bytes(a.shape, a.dtype) for a in stored.values()), origin)
        return {
            name: _concatenate_field([stored.pop(episode[name]) for episode in episodes], lengths)
            for name in names
        }

    origin, shapes = store.origin, {field: compute_shape(field) for field in fields}
    merged = ArrayStore(origin, shapes, read, {"episode_ids": []}, is_next_exact=True)
    return merged.add_arrays({"episode_lengths": np.array(lengths)})


def expand_episode_flags(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Expand one flag per episode to one per row, which is set only in an episode's last row."""
    rows = np.zeros(lengths.sum(), flags.dtype)
    rows[lengths.cumsum() - 1] = flags
    return rows


def _concatenate_field(parts: list[np.ndarray], lengths: list[int]) -> np.ndarray:
    if parts[0].ndim == 0:
        return expand_episode_flags(np.array(parts), np.array(lengths))
    return np.concatenate(parts)
