"""Frame stacking (`data.history`), for partially observable systems."""

from dataclasses import replace

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.episode_index import get_step_indices
from ebpo.data.memory import require_memory
from ebpo.errors import UserError


def stack_history(data: Dataset, frames: int, past_actions: bool = True) -> Dataset:
    """Stack `frames` frames, newest first, padding with each episode's first frame.

    With `past_actions`, each frame ends with the action that preceded it. An episode's first frame
    has its own action instead.
    """
    if (data.frames, data.past_actions) == (frames, past_actions):
        return data
    data = remove_history(data)
    if data.frames > 1 and frames in (1, data.frames):
        return data
    if data.frames > 1:
        raise UserError(
            f"data.history is {frames}, but the observations are already stacks of "
            f"{data.frames} frames; leave it unset"
        )
    if data.ends.all():
        raise UserError(f"data.history={frames} needs rows in time order, but none are consecutive")
    frame_bytes = data.observations.nbytes + data.actions.nbytes
    require_memory(2 * frames * frame_bytes, f"the dataset with data.history={frames}")

    steps, indices = get_step_indices(data.ends), np.arange(len(data))
    current, following, names = data.observations, data.next_observations, data.observation_names
    stacked_names = [f"{name}[t-{lag}]" for lag in range(frames) for name in names]
    if past_actions:
        current = np.hstack([current, data.actions[indices - (steps > 0)]])
        following = np.hstack([following, data.actions])
        lags = [(name, 0) for name in names] + [(name, 1) for name in data.action_names]
        stacked_names = [f"{name}[t-{t + lag}]" for t in range(frames) for name, lag in lags]
    lagged_indices = indices[:, None] - np.minimum(np.arange(frames), steps[:, None])
    observations = current[lagged_indices].reshape(len(data), -1)
    next_observations = np.hstack([following, observations[:, : -current.shape[1]]])
    next_observations[~data.next_known] = observations[~data.next_known]
    return replace(
        data,
        observations=observations,
        next_observations=next_observations,
        frames=frames,
        newest_first=True,
        past_actions=past_actions,
        observation_names=(*names, *stacked_names[len(names) :]),
    )


def remove_history(data: Dataset) -> Dataset:
    """Undo `stack_history` with past actions. Stacks that the source contains are kept."""
    if not data.past_actions:
        return data
    size = data.measurement_size
    return replace(
        data,
        observations=data.observations[:, :size],
        next_observations=data.next_observations[:, :size],
        observation_names=data.observation_names[:size],
        frames=1,
        past_actions=False,
    )


def apply_layout(data: Dataset, frames: int, past_actions: bool) -> Dataset:
    """Return `data` with the observations of a run that has `frames` and `past_actions`."""
    if (data.frames, data.past_actions) == (frames, past_actions):
        return data
    data = remove_history(data)
    needs_stack = data.frames == 1 and (frames > 1 or past_actions)
    return stack_history(data, frames, past_actions) if needs_stack else data
