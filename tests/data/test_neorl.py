"""Arrays under NeoRL-2's keys."""

import numpy as np
import pytest

from ebpo import load_dataset

ARRAYS = {
    "obs": [[0.0], [1.0], [5.0], [6.0], [8.0]],
    "action": [[0.1], [0.2], [0.3], [0.4], [0.5]],
    "next_obs": [[1.0], [2.0], [6.0], [7.0], [9.0]],
    "reward": [1.0, 2.0, 3.0, 4.0, 5.0],
    "done": [0.0, 1.0, 0.0, 0.0, 1.0],
    "truncated": [0.0, 0.0, 0.0, 1.0, 1.0],
}


def test_done_is_a_termination_unless_truncated_is_set(tmp_path):
    np.savez(tmp_path / "data.npz", **ARRAYS)
    for source in (ARRAYS, tmp_path / "data.npz"):
        data = load_dataset(source)
        assert data.next_observations.tolist() == ARRAYS["next_obs"]
        assert np.flatnonzero(data.terminals).tolist() == [1]
        assert np.flatnonzero(data.timeouts).tolist() == [3, 4]


def test_index_marks_episode_starts():
    arrays = {key: value for key, value in ARRAYS.items() if key != "truncated"}
    states = np.arange(6.0)[:, None]
    data = load_dataset(
        arrays | {"obs": states[:-1], "next_obs": states[1:], "done": [0] * 5, "index": [0, 2]}
    )
    assert (len(data), np.flatnonzero(data.timeouts).tolist()) == (5, [1, 4])


@pytest.mark.parametrize(
    ("name", "episode_count", "mean_return"),
    [("DMSD", 1000, 494.45), ("SafetyHalfCheetah", 18, 1769.31)],
)
def test_published_files_have_the_published_returns(
    name, episode_count, mean_return, reference_data
):
    path = reference_data / "neorl2" / f"{name}-high-100000-train.npz"
    with np.load(path) as archive:
        for source in (path, dict(archive)):
            data = load_dataset(source)
            assert (data.timeouts.sum(), data.terminals.sum()) == (episode_count, 0)
            assert data.rewards.sum() / episode_count == pytest.approx(mean_return, abs=0.005)
