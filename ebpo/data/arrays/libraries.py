"""Other libraries' layouts, recognized by their keys, where names alone would be misread."""

import re
from dataclasses import replace

import numpy as np

from ebpo.config.schema import ArrayKeys
from ebpo.data.arrays.episodes import GROUP_KEY, concatenate_episodes, expand_episode_flags
from ebpo.data.arrays.store import ArrayStore
from ebpo.data.arrays.validation import to_flags, to_matrix
from ebpo.errors import UserError

_D3RLPY_KEY = re.compile(r"(?P<field>[a-z_]+)_(?P<episode>\d{1,18})(?:_(?P<item>\d+))?")
_GOAL_KEYS = ["achieved_goal", "desired_goal", "observation"]  # in flattening order


def adapt_layout(store: ArrayStore, requested: ArrayKeys) -> ArrayStore:
    """Return `store` with concatenated episodes, and with its library's default keys."""
    keys = store.shapes.keys()
    if keys >= {"num_episodes", "columns"}:  # d3rlpy 2
        return concatenate_episodes(store, _D3RLPY_KEY, requested.actions) or store
    if (requested.actions or "actions") not in keys and (
        merged := concatenate_episodes(store, GROUP_KEY, requested.actions)
    ):
        is_robomimic = "dones" in merged.shapes and any(k.startswith("data/demo_") for k in keys)
        return _adapt_robomimic(merged) if is_robomimic else merged
    if keys >= {"obs", "acts", "indices", "terminal"}:
        return _adapt_imitation(store)
    if keys >= {"obs", "action", "index"} and store.shapes["index"] != _get_row_shape(store):
        return store.add_arrays({}, episode_starts="index")  # NeoRL
    if keys >= {"obs", "episode_starts", "episode_returns"}:  # Stable-Baselines stores `done`
        starts = _read_flags(store, "episode_starts")
        return store.add_arrays({"dones": np.append(starts[1:], True)})
    if "discrete_action" in keys and "version" not in keys and not requested.rewards:
        raise UserError(
            f"{store.origin} is from d3rlpy before 1.0, which stores each reward one row after its "
            "action; if this file does not, set data.keys.rewards=rewards"
        )
    if keys >= {*_GOAL_KEYS, "next/observation"}:  # a goal environment in TorchRL
        return replace(store, default_keys={"observations": _GOAL_KEYS})
    if "timeouts" not in keys and not requested.terminals and _is_ogbench(store):
        return _adapt_ogbench(store, requested)
    return store


def _adapt_robomimic(store: ArrayStore) -> ArrayStore:
    """`dones` is set in every successful step, and the demonstration continues after it."""
    lengths = store.read(["episode_lengths"])["episode_lengths"]
    final_flags = _read_flags(store, "dones")[lengths.cumsum() - 1]
    return store.add_arrays({"dones": expand_episode_flags(final_flags, lengths)})


def _adapt_imitation(store: ArrayStore) -> ArrayStore:
    """`indices` splits the actions, and `terminal` is each episode's final `done`."""
    indices, flags = store.read(["indices"])["indices"], _read_flags(store, "terminal")
    bounds = [0, *(to_matrix(indices, "indices", store.origin).ravel() if indices.size else ())]
    lengths = np.diff([*bounds, (store.shapes["acts"] or (0,))[0]]).astype(int)
    if len(lengths) != len(flags) or lengths.min() < 1:
        raise UserError(f"{store.origin}: indices must split acts into {len(flags)} episodes")
    arrays = {"episode_lengths": lengths, "dones": expand_episode_flags(flags, lengths)}
    return store.add_arrays(arrays, terminals=[])


def _is_ogbench(store: ArrayStore) -> bool:
    keys = store.shapes.keys()
    if keys >= {"terminals", "valids"} or keys >= {"terminals", "masks", "next_observations"}:
        return True
    if not keys >= {"observations", "terminals", "qpos", "qvel"}:
        return False
    # Other files also store the simulator's state. OGBench's episodes all have one length.
    lengths = np.diff(np.flatnonzero(_read_flags(store, "terminals")), prepend=-1)
    return len(lengths) > 1 and len(set(lengths)) == 1


def _adapt_ogbench(store: ArrayStore, requested: ArrayKeys) -> ArrayStore:
    """`terminals` marks every episode's end, and `masks` is 0 where the task is complete."""
    if (requested.rewards or "rewards") not in store.shapes:
        raise UserError(
            f"{store.origin} has OGBench's keys {list(store.shapes)} and no 'rewards'; load the "
            "dict that ogbench.make_env_and_datasets returns for a singletask dataset, or set "
            "data.keys.rewards"
        )
    ends = _read_flags(store, "terminals")
    terminals = ~_read_flags(store, "masks", len(ends)) if "masks" in store.shapes else ends & False
    if "valids" in store.shapes:  # the compact layout also sets `terminals` one row earlier
        ends = ~_read_flags(store, "valids", len(ends))
    if "next_observations" not in store.shapes:  # the last row is only a final observation
        terminals &= ~ends
    adapted = store.add_arrays({"terminals": terminals, "timeouts": ends & ~terminals})
    shapes = {key: shape for key, shape in adapted.shapes.items() if key not in ("masks", "valids")}
    return replace(adapted, shapes=shapes)


def _get_row_shape(store: ArrayStore) -> tuple[int, ...]:
    return (store.shapes["action"] or ())[:1]


def _read_flags(store: ArrayStore, key: str, row_count: int | None = None) -> np.ndarray:
    values = store.read([key])[key]
    return to_flags(values, row_count or values.size, key, store.origin)
