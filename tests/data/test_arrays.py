"""Arrays under D4RL's keys: episode ends, validation and stacked frames."""

from itertools import pairwise
from types import MappingProxyType

import numpy as np
import pytest

from ebpo import UserError, load_dataset
from ebpo.data.history import stack_history


def make_arrays(lengths, terminated, sizes=(3, 2)):
    """Return arrays whose observations start with (episode, step), to identify each row."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    is_last = step == np.asarray(lengths)[episode] - 1
    observations = np.zeros((len(step), sizes[0]), np.float32)
    observations[:, 0], observations[:, 1] = episode, step
    return {
        "observations": observations,
        "actions": np.random.default_rng(0).normal(size=(len(step), sizes[1])),
        "rewards": np.arange(len(step), dtype=float),
        "next_observations": observations + np.eye(sizes[0], dtype=np.float32)[1],
        "terminals": is_last & np.asarray(terminated)[episode],
        "timeouts": is_last & ~np.asarray(terminated)[episode],
    }


def drop_keys(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def roll_observations(arrays):
    return arrays | {"next_observations": np.roll(arrays["observations"], -1, axis=0)}


def as_qlearning_dataset(arrays):
    kept = np.flatnonzero(~arrays["timeouts"][:-1])
    return {
        name: array[kept]
        for name, array in drop_keys(roll_observations(arrays), "timeouts").items()
    }


LAYOUTS = {
    "v2": lambda arrays: arrays,
    "v0": lambda arrays: drop_keys(arrays, "next_observations"),
    "no flags": lambda arrays: drop_keys(arrays, "terminals", "timeouts"),
    "qlearning": as_qlearning_dataset,
    "rolled": lambda a: {name: array[:-1] for name, array in roll_observations(a).items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_transition_crosses_an_episode_end(layout):
    for seed in range(100):
        rng = np.random.default_rng(seed)
        lengths = [4, 2, *rng.integers(1, 6, 5)]
        arrays = make_arrays(lengths, [True, *(rng.random(6) < 0.5)])
        if layout in ("qlearning", "rolled"):  # the last row has no next row to be compared with
            arrays = make_arrays(
                [*lengths, 3], [*arrays["terminals"][np.cumsum(lengths) - 1], False]
            )
        inputs = LAYOUTS[layout](arrays)
        originals = {name: array.copy() for name, array in inputs.items()}
        data = load_dataset(inputs)

        step = data.next_observations - data.observations
        assert (step[data.next_known] == [0, 1, 0]).all()
        assert (step[~data.next_known] == 0).all()
        assert data.terminals[~data.next_known].all()
        assert not (data.terminals & data.timeouts).any()
        assert data.ends.tolist() == [a != b for a, b in pairwise([*data.observations[:, 0], -1])]
        source_rows = data.rewards.astype(int)
        assert np.array_equal(data.actions, arrays["actions"][source_rows])
        assert set(source_rows) >= set(np.flatnonzero(~arrays["timeouts"][:-1]))
        if layout != "no flags":
            assert np.array_equal(data.terminals, arrays["terminals"][source_rows])
        assert all(np.array_equal(originals[name], inputs[name]) for name in inputs)


def test_terminal_before_dropped_one_row_episode_has_no_next_observation():
    data = load_dataset(as_qlearning_dataset(make_arrays([3, 2, 1, 4], [True, True, False, False])))
    assert data.next_known.tolist() == [True, True, False, True, False, True, True, True]


def test_termination_takes_precedence_and_keeps_its_reward():
    arrays = drop_keys(make_arrays([3, 3, 3], [True, False, False]), "next_observations")
    arrays["timeouts"][2], arrays["rewards"][2] = True, -100
    data = load_dataset(arrays)
    assert data.rewards.tolist() == [0, 1, -100, 3, 4, 6, 7]
    assert (data.terminals.nonzero()[0].tolist(), data.timeouts.sum()) == ([2], 2)


def test_terminals_that_are_set_at_every_time_limit_are_done_flags():
    arrays = make_arrays([5, 2, 5, 3], [False, True, False, False])
    arrays["terminals"][[4, 11]] = True
    data = load_dataset(arrays)
    assert data.terminals.nonzero()[0].tolist() == [6]
    assert data.timeouts.nonzero()[0].tolist() == [4, 11, 14]


def test_continuing_episodes_keep_their_last_transition():
    states = np.random.default_rng(0).normal(size=(401, 2)).cumsum(0)
    arrays = make_arrays([100] * 4, [False] * 4)
    data = load_dataset(arrays | {"observations": states[:-1], "next_observations": states[1:]})
    assert (len(data), data.timeouts.sum()) == (400, 4)


def test_zeroed_final_observations_are_not_used():
    arrays = make_arrays([20, 20, 20], [True, False, False])
    arrays["next_observations"][[19, 39, 59]] = 0
    data = load_dataset(arrays)
    assert len(data) == 58
    assert ((data.next_observations - data.observations)[data.next_known] == [0, 1, 0]).all()


def test_locomotion_data_lacking_timeouts_is_truncated_at_step_1000():
    arrays = make_arrays([300, 1000, 1000, 50], [True, False, False, False], sizes=(11, 3))
    data = load_dataset(drop_keys(arrays, "timeouts", "next_observations"))
    assert np.diff(data.ends.nonzero()[0], prepend=-1).tolist() == [300, 999, 999, 49]
    assert np.array_equal(data.observations[:, 0], data.next_observations[:, 0])


def test_non_locomotion_data_without_flags_is_one_episode():
    arrays = drop_keys(make_arrays([2500], [False]), "timeouts", "terminals", "next_observations")
    assert load_dataset(arrays).ends.nonzero()[0].tolist() == [2498]


def test_mapping_with_other_dtypes_and_extra_keys_loads():
    arrays = make_arrays([3, 4], [True, False])
    variant = arrays | {
        "rewards": arrays["rewards"][:, None].tolist(),
        "terminals": arrays["terminals"][:, None].astype(float),
        "metadata/algorithm": b"SAC",
    }
    assert (
        load_dataset(MappingProxyType(variant)).compute_fingerprint()
        == load_dataset(arrays).compute_fingerprint()
    )


def test_float32_rounding_is_not_a_discontinuity():
    arrays = make_arrays([9], [False])
    trajectory = np.random.default_rng(0).normal(size=(10, 3))
    arrays |= {
        "observations": trajectory[:-1],
        "next_observations": trajectory[1:].astype(np.float32),
    }
    assert load_dataset(arrays).ends.sum() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [0, 1, 2, np.nan, 4, 5]}, "rewards is nan at row 3"),
        ({"rewards": np.zeros(5)}, r"rewards has shape \(5, 1\)"),
        ({"timeouts": [0, 0, 2, 0, 0, 0]}, "0 or 1"),
        ({"actions": np.arange(6) % 3}, "discrete actions"),
        ({"actions": [[1.0], [1.0, 2.0]]}, "actions must be a non-empty numeric array"),
        ({"observations": np.zeros((6, 8, 8, 3), np.uint8)}, "images"),
        ({"dones": np.full(6, 0.5)}, "dones is 0.5 at row 0"),
    ],
)
def test_invalid_arrays_are_rejected(change, message):
    with pytest.raises(UserError, match=message):
        load_dataset(drop_keys(make_arrays([6], [False]), "terminals") | change)


def test_integer_percentages_are_not_discrete_actions():
    data = load_dataset(make_arrays([4], [False]) | {"actions": np.array([0, 100, 35, 0])})
    assert data.actions.tolist() == [[0], [100], [35], [0]]


def make_arrays_from_observations(observations):
    count = len(observations)
    return {"observations": observations, "actions": np.ones(count), "rewards": np.ones(count)}


@pytest.mark.parametrize("newest_first", [True, False])
def test_stacked_frames_are_detected(newest_first):
    frames = np.random.default_rng(0).normal(size=(300, 3))
    frames[:, 0] = 70
    lagged_frames = [frames[3 - lag : 300 - lag] for lag in range(4)]
    stacked = np.hstack(lagged_frames if newest_first else lagged_frames[::-1])
    data = load_dataset(make_arrays_from_observations(stacked))
    assert (data.frames, data.newest_first) == (4, newest_first)
    stacked[101, 5] += 1
    assert load_dataset(make_arrays_from_observations(stacked)).frames == 1


def test_constant_columns_are_not_frames():
    observations = np.zeros((50, 6))
    assert load_dataset(make_arrays_from_observations(observations)).frames == 1
    observations[:, 0] = np.arange(50)
    assert load_dataset(make_arrays_from_observations(observations)).frames == 1


def test_history_is_newest_first_and_does_not_cross_episodes():
    arrays = make_arrays_from_observations(np.array([1.0, 2, 3, 4, 10, 20, 30])) | {
        "timeouts": np.arange(7) == 3
    }
    data = load_dataset(arrays | {"actions": -np.arange(7.0)}, ["data.history=3"])
    stacks = data.observations[:, ::2].tolist()
    assert stacks == [[1, 1, 1], [2, 1, 1], [3, 2, 1], [10] * 3, [20, 10, 10]]
    assert data.observations[:, 1].tolist() == [0, 0, -1, -4, -4]  # the previous action
    assert data.next_observations[[2, 4]].tolist() == [
        [4, -2, 3, -1, 2, 0],
        [30, -5, 20, -4, 10, -4],
    ]
    assert (data.frames, data.newest_first) == (3, True)
    assert load_dataset(data, {"data.history": 3}) is data
    with pytest.raises(UserError, match="already stacks of 3"):
        load_dataset(stack_history(data, 3, past_actions=False), {"data": {"history": 2}})
