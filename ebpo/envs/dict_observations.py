"""Flattening of an environment's dict observations, in the order that datasets use."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation


def flatten_dict_observations(env: gymnasium.Env) -> gymnasium.Env:
    """Wrap `env` if its observation is a dict of numbers and vectors.

    Gymnasium's `FlattenObservation` keeps a space's insertion order, which files do not store.
    """
    if not isinstance(env.observation_space, Dict):
        return env
    spaces = dict(_iter_leaves(env.observation_space))
    if not all(isinstance(space, Box) and len(space.shape) <= 1 for space in spaces.values()):
        return env

    def flatten_observation(observation: Any) -> np.ndarray:
        return np.hstack([reduce(getitem, path, observation) for path in spaces], dtype=np.float64)

    low, high = (np.hstack([getattr(s, n) for s in spaces.values()]) for n in ("low", "high"))
    return TransformObservation(env, flatten_observation, Box(low, high, dtype=np.float64))


def _iter_leaves(space: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(space, Dict):
        for key in sorted(space):
            yield from _iter_leaves(space[key], (*path, key))
    else:
        yield path, space
