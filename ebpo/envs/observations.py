"""Adaptation of a task to observations that are zero-padded or stacked over time."""

from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, TransformObservation

from ebpo.envs.tasks import Task


def adapt_observations(
    task: Task, observation_size: int, frame_count: int, newest_first: bool
) -> Task:
    """Pad and stack the observations of `task`, if that gives them `observation_size` features."""
    frame_size = observation_size // frame_count
    if frame_size == task.padded_size:
        task = _pad_observations(task, frame_size)
    if frame_count == 1 or task.get_spaces()[0].shape != (frame_size,):
        return task

    def make_stacked_env() -> gymnasium.Env:
        env: Any = FrameStackObservation(task.make(), frame_count)  # oldest first
        if newest_first:
            env = TransformObservation(env, lambda frames: frames[::-1], None)
        return FlattenObservation(env)

    frame_fn = task.terminated
    newest = slice(frame_size) if newest_first else slice(-frame_size, None)
    stacked_fn = (lambda observations: frame_fn(observations[..., newest])) if frame_fn else None
    if stacked_fn:  # a user's rule must not pass as built in
        stacked_fn.__module__ = getattr(frame_fn, "__module__", "")
    return replace(task, make=make_stacked_env, terminated=stacked_fn)


def _pad_observations(task: Task, size: int) -> Task:
    def append_zeros(observation: np.ndarray) -> np.ndarray:
        return np.pad(observation, (0, size - len(observation)))

    space = Box(-np.inf, np.inf, (size,), np.float64)
    return replace(task, make=lambda: TransformObservation(task.make(), append_zeros, space))
