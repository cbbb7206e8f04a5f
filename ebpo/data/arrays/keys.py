"""Resolution of `data.keys`: which stored arrays have each role."""

from collections.abc import Iterable

from ebpo.config.schema import ArrayKeys
from ebpo.data.arrays.store import ArrayStore, sort_keys
from ebpo.data.dataset import REQUIRED_KEYS
from ebpo.errors import MAX_LISTED_CHOICES, UserError, make_unknown_name_error

# By role, in order of precedence. TorchRL's flags outside `next` are the previous step's.
SYNONYMS = {
    "observations": ("observations", "obs", "observation", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("next/reward", "rewards", "reward", "rews", "rew"),
    "terminals": ("next/terminated", "terminals", "terminations", "terminated", "terminal"),
    "timeouts": ("next/truncated", "timeouts", "truncations", "truncated", "timeout"),
    "dones": ("next/done", "dones", "done"),
    "episode_ids": (
        *("collector/traj_ids", "traj_ids", "traj_id"),
        *("episode_ids", "episode_id", "episode_index", "episode"),
    ),
    "episode_starts": ("episode_starts",),
    "episode_ends": ("episode_terminals", "episode_ends"),
    "episode_lengths": ("episode_lengths",),
    "step_indices": (),
}
_NEXT_PATTERNS = ("next_{}", "next/{}", "{}_next")


def resolve_keys(store: ArrayStore, requested: ArrayKeys) -> dict[str, list[str]]:
    """Return the keys of each role that is present. Only observations may have several."""
    explicit = {role: _to_list(names) for role, names in vars(requested).items() if names}
    for role, names in explicit.items():
        for name in names:
            if role != "ignored" and not store.find_leaves(name):
                reason = make_unknown_name_error("key", name, store.shapes)
                raise UserError(f"{store.origin}: data.keys.{role}: {reason}")
    reserved = {name for names in explicit.values() for name in names}
    keys = dict(explicit)
    for role, synonyms in SYNONYMS.items():
        candidates = [store.default_keys[role]] if role in store.default_keys else synonyms
        for names in map(_to_list, candidates):
            if names and reserved.isdisjoint(names) and all(map(store.find_leaves, names)):
                keys.setdefault(role, names)
    if missing := [role for role in REQUIRED_KEYS if role not in keys]:
        example = " ".join(f"data.keys.{role}=KEY" for role in missing)
        raise UserError(
            f"{store.origin} has no {missing[0]!r}; its keys are {format_keys(store.shapes)}. "
            f"Name the arrays with {example}"
        )
    observations = keys["observations"]
    if "next_observations" not in keys and all("/" in name for name in observations):
        keys["observations"] = sort_keys(observations)  # as an environment's dict is flattened
    keys.setdefault("next_observations", _find_next_keys(store, keys["observations"], reserved))
    for role, names in keys.items():
        if role.endswith("observations") or role == "ignored":
            keys[role] = [leaf for name in names for leaf in store.find_leaves(name)]
        elif names[0] not in store.shapes:
            raise UserError(
                f"{store.origin}: {role} must be one array, but {names[0]!r} is a group of "
                f"{format_keys(store.find_leaves(names[0]))}; set data.keys.{role}"
            )
    return {role: names for role, names in keys.items() if names}


def format_keys(keys: Iterable[str]) -> str:
    names = list(keys)
    remainder = len(names) - MAX_LISTED_CHOICES
    return f"{names[:MAX_LISTED_CHOICES]}" + (f" and {remainder:,} more" if remainder > 0 else "")


def _find_next_keys(store: ArrayStore, names: list[str], reserved: set[str]) -> list[str]:
    variants = [names]
    if len(names) == 1:  # such as `observations` with `next_obs`, unless there is also `obs`
        variants += [[name] for name in SYNONYMS["observations"] if not store.find_leaves(name)]
    for variant in variants:
        for pattern in _NEXT_PATTERNS:
            candidates = [pattern.format(name) for name in variant]
            if reserved.isdisjoint(candidates) and all(map(store.find_leaves, candidates)):
                return candidates
    return []


def _to_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names
