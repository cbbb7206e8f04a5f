"""A Stable-Baselines3 replay buffer: a ring of [time, environment, ...] arrays."""

from dataclasses import replace

import numpy as np

from ebpo.data.arrays.store import ArrayStore, open_mapping


def open_replay_buffer(attributes: ArrayStore) -> ArrayStore:
    """Return the filled rows in time order, with actions in the environment's units."""
    values = attributes.read(list(attributes.shapes))
    position, size = int(values["pos"]), len(values["rewards"])
    indices = np.roll(np.arange(size), -position) if values["full"] else np.arange(size)[:position]
    if values["optimize_memory_usage"] and values["full"]:
        indices = indices[1:]  # the oldest observation is overwritten by the newest next one
    fields = ["observations", "next_observations", "actions", "rewards", "dones"]
    if values.get("handle_timeout_termination"):
        fields.append("timeouts")
    arrays = {key: values[key][indices] for name in fields for key in attributes.find_leaves(name)}
    # The algorithms store actions scaled to [-1, 1]. A buffer that a user filled may not.
    actions = arrays["actions"]
    low, high = values.get("action_space/low"), values.get("action_space/high")
    if low is not None and high is not None and np.abs(actions).max(initial=0) <= 1 + 1e-6:
        is_scaled = np.isfinite(high - low) & ((low != -1) | (high != 1))
        arrays["actions"] = np.where(is_scaled, low + (actions + 1) * (high - low) / 2, actions)
    return replace(open_mapping(arrays, attributes.origin), is_next_exact=True, time_axis=0)
