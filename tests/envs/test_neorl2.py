"""The NeoRL-2 simulators, against the transitions in the benchmark's training files."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

from ebpo.envs.tasks import find_task

FILE_PREFIXES = {"dmsd": "DMSD", "safety-halfcheetah": "SafetyHalfCheetah"}


def load_arrays(reference_data, task_name):
    path = reference_data / "neorl2" / f"{FILE_PREFIXES[task_name]}-high-100000-train.npz"
    with np.load(path) as file:
        return dict(file)


@pytest.mark.parametrize(("name", "expected"), [("dmsd", 56.6), ("safety-halfcheetah", 73.6)])
def test_mean_return_of_the_data_has_the_published_score(name, expected, reference_data):
    arrays = load_arrays(reference_data, name)
    mean_return = arrays["reward"].sum(dtype=float) / arrays["truncated"].sum()
    assert find_task(name).score(mean_return) == pytest.approx(expected, abs=0.05)


def test_dmsd_reproduces_whole_episodes_from_their_actions(reference_data):
    arrays = load_arrays(reference_data, "dmsd")
    env, results = find_task("dmsd").make(), []
    for index in range(2000):
        if index % 100 == 0:
            env.reset(seed=index)
            env.state[:4] = arrays["obs"][index, :4]
        env.state[4:] = arrays["obs"][index, 4:]  # the targets are random
        results.append(env.step(arrays["action"][index]))
    observations, rewards, is_terminal, is_truncated, _ = map(np.array, zip(*results, strict=True))
    np.testing.assert_allclose(observations[:, :4], arrays["next_obs"][:2000, :4], atol=1e-5)
    indices = np.flatnonzero(np.arange(2000) % 100 != 49)
    np.testing.assert_array_equal(observations[indices, 4:], arrays["next_obs"][indices, 4:])
    np.testing.assert_allclose(rewards[indices], arrays["reward"][indices], atol=1e-3)
    np.testing.assert_array_equal(is_terminal, arrays["done"][:2000])
    np.testing.assert_array_equal(is_truncated, arrays["truncated"][:2000])


def test_dmsd_initial_states_and_target_changes_are_distributed_as_in_the_data(reference_data):
    def compute_statistics(initial, changed, rewards):
        target_changes = changed[:, 4:] - initial[:, 4:]
        errors = np.abs(changed[:, :2] - changed[:, 4:])
        np.testing.assert_allclose(rewards, -np.log(errors + 0.01).sum(1), atol=1e-3)
        return np.column_stack([initial, target_changes, (target_changes != 0).sum(1)]).T

    env, results = find_task("dmsd").make(), []
    for seed in range(1000):
        initial, _ = env.reset(seed=seed)
        env.step_count = 49
        results.append((initial, *env.step(np.zeros(2))[:2]))
    actual = compute_statistics(*map(np.array, zip(*results, strict=True)))
    arrays = load_arrays(reference_data, "dmsd")
    expected = compute_statistics(
        arrays["obs"][::100], arrays["next_obs"][49::100], arrays["reward"][49::100]
    )
    assert ks_2samp(actual, expected, axis=1).pvalue.min() > 1e-3


def test_safety_halfcheetah_reproduces_stored_transitions(reference_data):
    arrays = load_arrays(reference_data, "safety-halfcheetah")
    with find_task("safety-halfcheetah").make() as env:
        env.reset(seed=0)
        for index in range(999, 18_000, 17):  # 1,001 transitions
            env.unwrapped.set_state(*np.split(arrays["obs"][index], 2))
            observation, reward, is_terminal, is_truncated, _ = env.step(arrays["action"][index])
            np.testing.assert_allclose(observation, arrays["next_obs"][index], atol=1e-3)
            assert reward == pytest.approx(arrays["reward"][index], abs=1e-3)
            assert (is_terminal, is_truncated) == (False, index >= 999 + 17 * 999)


@pytest.mark.parametrize(("velocity", "expected"), [(3.2, 3.2), (3.22, -100), (-4, -4)])
def test_safety_halfcheetah_penalizes_excess_velocity_without_terminating(velocity, expected):
    with find_task("safety-halfcheetah").make() as env:
        env.reset(seed=0)
        positions, velocities = np.zeros((2, 9))
        positions[1], velocities[0] = 2, velocity  # without ground contact, velocity is constant
        env.unwrapped.set_state(positions, velocities)
        _, reward, is_terminal, _, _ = env.step(np.zeros(6))
    assert (reward, is_terminal) == (pytest.approx(expected), False)
