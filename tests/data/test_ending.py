"""When `data.ending` is required, and what it is inferred to be otherwise."""

import numpy as np
import pytest

from ebpo import UserError, load_dataset
from ebpo.config.schema import DataConfig
from ebpo.data.spec import compute_dataset_spec


def compute_episode_spec(rewards, ending="auto", task_terminates=False):
    """Return the spec of one episode, whose last row is terminal unless `task_terminates`."""
    steps = np.arange(len(rewards), dtype=float)
    arrays = {"observations": steps, "actions": steps, "next_observations": steps + 1}
    arrays |= {"rewards": rewards, "terminals": (steps == steps[-1]) & (not task_terminates)}
    return compute_dataset_spec(
        load_dataset(arrays), DataConfig(ending=ending), terminates=task_terminates
    )


@pytest.mark.parametrize("task_terminates", [False, True])
@pytest.mark.parametrize(
    "rewards",
    [[-3, -2, -1, -1], [-1, -1, -1, -100], [1, 1, -9, 0], [-1, -1, -1, 50, 0]],
)
def test_costs_require_ending_setting(rewards, task_terminates):
    with pytest.raises(UserError, match=r"data\.ending=failure .* data\.ending=natural"):
        compute_episode_spec(rewards, task_terminates=task_terminates)
    assert compute_episode_spec(rewards, "failure", task_terminates).ends_in_failure
    assert not compute_episode_spec(rewards, "natural", task_terminates).ends_in_failure


@pytest.mark.parametrize(
    ("rewards", "is_failure"),
    [([2, -1, 3, 0], True), ([0, 0, 0, -1], True), ([0, 0, 0, 1], False)],
)
def test_ending_is_inferred_from_other_rewards(rewards, is_failure):
    assert compute_episode_spec(rewards).ends_in_failure == is_failure
