"""`ebpo inspect`, and action variation given the state."""

import json

import numpy as np
import pytest

from ebpo import load_dataset
from ebpo.cli import main
from ebpo.data.variation import MIN_ACTION_VARIATION, action_variation

ROW_COUNT = 2000


def make_arrays():
    """Return four 500-step episodes of Pendulum's sizes, with returns 0, 500, 1000 and 1500."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(4, 501, 3))
    return {
        "observations": states[:, :-1].reshape(ROW_COUNT, 3).copy(),
        "next_observations": states[:, 1:].reshape(ROW_COUNT, 3).copy(),
        "actions": rng.uniform(-2, 2, (ROW_COUNT, 1)),
        "rewards": np.arange(ROW_COUNT) // 500,
        "timeouts": np.arange(ROW_COUNT) % 500 == 499,
    }


@pytest.fixture
def run_inspect(tmp_path, capsys):
    def run_inspect(arrays, *arguments):
        np.savez(tmp_path / "a.npz", **arrays)
        assert main(["inspect", str(tmp_path / "a.npz"), *arguments]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run_inspect


def test_valid_dataset_has_no_warnings(run_inspect):
    output = " ".join(run_inspect(make_arrays(), "task=Pendulum-v1", "data.history=2").split())
    assert "transitions: 2,000 episodes: 4 (0 terminated, 4 truncated)" in output
    assert "observations: 8 (2 frames of 3 and the previous action, newest first)" in output
    assert "episode return 0 1500 750 559.017" in output
    assert output.endswith("No warnings.")


def test_data_problems_produce_warnings(run_inspect):
    arrays = make_arrays()
    arrays["observations"][:, 1] = arrays["next_observations"][:, 1] = 0.1
    arrays["actions"][:100], arrays["actions"][100:1300] = 3, -2
    arrays["timeouts"][499] = False
    result = run_inspect(arrays, "task=Pendulum-v1", "--json")
    assert (result["actions"][0]["past_bounds"], result["actions"][0]["at_bounds"]) == (0.05, 0.6)
    assert [get_first_clause(warning) for warning in result["warnings"]] == [
        "Constant: observation 1",
        "Past the task's bounds: action 0",
        "Mostly at the bounds: action 0",
        "Broken continuity: after 1 rows with no end flag",
    ]


def get_first_clause(warning):
    return warning.split(".")[0].split(",")[0]


def test_unflagged_resets_and_deterministic_policy_produce_warnings(run_inspect):
    level = np.arange(ROW_COUNT) % 400 / 10
    output = run_inspect({"observations": level, "actions": 50 - 2 * level, "rewards": -level})
    assert "jumps in 4 transitions, first in transition 399" in output
    assert "Too little variation: action 0" in output


def test_task_mismatch_exits_with_error_message(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", **make_arrays())
    assert main(["inspect", str(tmp_path / "a.npz"), "task=hopper"]) == 1
    assert "observations of shape (11,)" in capsys.readouterr().err


def test_variation_is_noise_fraction_of_action_std():
    arrays, rng = make_arrays(), np.random.default_rng(1)
    x, y, z = arrays["observations"].T
    noise = rng.normal(size=(3, ROW_COUNT))
    actions = [noise[0], 0.8 * x + 0.6 * noise[1], np.clip(2 * y - z, -1, 1), x * y, 0 * x + 7]
    arrays["actions"] = 1e6 + np.column_stack([*actions, noise[2], 3 * noise[2]])
    independent, stochastic, *deterministic = action_variation(load_dataset(arrays))
    assert (independent, stochastic) == pytest.approx((1, 0.6), abs=0.03)
    assert max(deterministic) < MIN_ACTION_VARIATION
