"""Dataset collection in simulators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium.wrappers import TimeLimit
from joblib import Parallel, delayed
from tqdm import tqdm

from ebpo.data.dataset import OPTIONAL_KEYS, REQUIRED_KEYS, Dataset, from_arrays
from ebpo.data.memory import require_memory
from ebpo.envs.industrial import FRAME_COUNT, FRAME_SIZE, SET_POINT, Noise, Plants
from ebpo.envs.tasks import Task
from ebpo.errors import UserError
from ebpo.io import write_atomically
from ebpo.processes import isolate_child_imports

CHUNK_SIZE = 20_000  # each chunk has its own seed, so the data is independent of the process count
INDUSTRIAL_EPISODE_LENGTH = 1000


@dataclass(frozen=True)
class CollectionPhase:
    """Consecutive transitions from one policy, or from uniform actions if `policy` is None."""

    policy: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None
    row_count: int
    epsilon: float = 0.0  # the probability that a uniform action replaces the policy's


@isolate_child_imports()
def collect_dataset(
    task: Task, phases: Sequence[CollectionPhase], seed: int, job_count: int = -1
) -> Dataset:
    """Simulate `phases` in `job_count` processes (default: one per core), and concatenate them."""
    observation_space, action_space = task.get_spaces()
    if not action_space.is_bounded():
        raise UserError(f"cannot collect in task {task.name}: {action_space} has unbounded actions")
    row_count = sum(phase.row_count for phase in phases)
    arrays = _allocate_arrays(row_count, *observation_space.shape, *action_space.shape)
    chunks = [
        replace(phase, row_count=min(CHUNK_SIZE, phase.row_count - start))
        for phase in phases
        for start in range(0, phase.row_count, CHUNK_SIZE)
    ]
    seeds = np.random.SeedSequence(seed).spawn(len(chunks))
    job_count = job_count if row_count > CHUNK_SIZE else 1
    parallel = Parallel(job_count, return_as="generator", idle_worker_timeout=15)
    jobs = (delayed(_collect_chunk)(task, *pair) for pair in zip(chunks, seeds, strict=True))
    start, label = 0, f"collecting {task.name}"
    with tqdm(desc=label, total=row_count, unit="row", unit_scale=True, disable=None) as progress:
        for chunk_arrays, chunk in zip(parallel(jobs), chunks, strict=True):
            for key, values in chunk_arrays.items():
                arrays[key][start : start + chunk.row_count] = values
            start += chunk.row_count
            progress.update(chunk.row_count)
    return replace(from_arrays(arrays, task.name), task=task.name)


def collect_industrial_dataset(
    policy: Callable[[np.ndarray], np.ndarray], epsilon: float, row_count: int, seed: int
) -> Dataset:
    """Simulate all episodes as one batch. Each action is uniform with probability `epsilon`."""
    rng = np.random.default_rng(seed)
    episode_count = math.ceil(row_count / INDUSTRIAL_EPISODE_LENGTH)
    shape = episode_count, INDUSTRIAL_EPISODE_LENGTH
    arrays = _allocate_arrays(math.prod(shape), FRAME_COUNT * FRAME_SIZE, 3)
    observations, actions, rewards, next_observations, _, timeouts = (
        array.reshape(*shape, *array.shape[1:]) for array in arrays.values()
    )
    actions[:] = rng.uniform(-1, 1, actions.shape)
    plants = Plants(np.full(episode_count, SET_POINT), Noise.draw(rng, episode_count))
    for step in range(INDUSTRIAL_EPISODE_LENGTH):
        observations[:, step] = plants.observations
        uses_policy = rng.random(episode_count) >= epsilon
        actions[uses_policy, step] = policy(plants.observations)[uses_policy]
        rewards[:, step] = plants.step(actions[:, step], Noise.draw(rng, episode_count))
        next_observations[:, step] = plants.observations
    timeouts[:, -1] = arrays["timeouts"][row_count - 1] = True
    dataset = from_arrays({key: array[:row_count] for key, array in arrays.items()}, "ib")
    return replace(dataset, task="ib", frames=FRAME_COUNT, newest_first=True)


def save_dataset(dataset: Dataset, path: Path, **attributes: str | int) -> None:
    """Write HDF5 in D4RL's layout, with the task name and `attributes` as file attributes."""
    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w") as file:
        file.update({name: getattr(dataset, name) for name in (*REQUIRED_KEYS, *OPTIONAL_KEYS)})
        file.attrs.update(task=dataset.task, **attributes)


def _allocate_arrays(length: int, observation_size: int, action_size: int) -> dict[str, np.ndarray]:
    byte_count = 4 * length * (2 * observation_size + action_size + 1)
    require_memory(byte_count, f"a dataset with rows={length:,}")
    return {
        "observations": np.zeros((length, observation_size), np.float32),
        "actions": np.zeros((length, action_size), np.float32),
        "rewards": np.zeros(length, np.float32),
        "next_observations": np.zeros((length, observation_size), np.float32),
        "terminals": np.zeros(length, bool),
        "timeouts": np.zeros(length, bool),
    }


def _collect_chunk(
    task: Task, chunk: CollectionPhase, seed: np.random.SeedSequence
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    with TimeLimit(task.make(), int(task.max_steps)) as env:
        action_space: Any = env.action_space
        observation, _ = env.reset(seed=int(rng.integers(2**63)))
        arrays = _allocate_arrays(chunk.row_count, len(observation), *action_space.shape)
        observations, actions, rewards, next_observations, terminals, timeouts = arrays.values()
        actions[:] = rng.uniform(action_space.low, action_space.high, actions.shape)
        uses_policy = (rng.random(chunk.row_count) >= chunk.epsilon).tolist()
        for index, action in enumerate(actions):
            observations[index] = observation
            if chunk.policy is not None and uses_policy[index]:
                action[:] = chunk.policy(observations[index], rng)
            observation, rewards[index], terminals[index], timeouts[index], _ = env.step(action)
            next_observations[index] = observation
            if terminals[index] or timeouts[index]:
                observation, _ = env.reset()
    timeouts[-1] = True
    timeouts &= ~terminals
    return arrays
