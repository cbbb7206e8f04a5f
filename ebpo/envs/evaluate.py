"""Policy evaluation in a task."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from ebpo.envs.tasks import Task


def compute_episode_returns(
    task: Task, policy: Callable[[np.ndarray], np.ndarray], episode_count: int, seed: int
) -> np.ndarray:
    """Return each episode's return. `policy` receives all episodes as one batch."""
    # Gymnasium's vector environments would keep stepping the episodes that have finished.
    with ExitStack() as stack:
        envs = [stack.enter_context(task.make()) for _ in range(episode_count)]
        seeds = np.random.SeedSequence(seed).generate_state(episode_count).tolist()
        observations = [env.reset(seed=seeds[index])[0] for index, env in enumerate(envs)]
        unfinished = set(range(episode_count))
        returns, discount = np.zeros(episode_count), 1.0
        for _ in range(task.max_steps):
            actions = policy(np.stack(observations))
            for index in sorted(unfinished):
                action = actions[index]
                observations[index], reward, is_terminal, is_truncated, _ = envs[index].step(action)
                returns[index] += discount * float(reward)
                if is_terminal or is_truncated:
                    unfinished.remove(index)
            discount *= task.discount
            if not unfinished:
                break
    return returns
