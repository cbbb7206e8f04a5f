"""The audit's chunked statistics and shared factorization, against direct computations."""

import numpy as np
import pytest

from ebpo.data import variation
from ebpo.data.audit import audit_dataset
from ebpo.data.dataset import from_arrays


def make_dataset(row_count, width, offset=0.0):
    rng = np.random.default_rng(1)
    states = rng.normal(size=(row_count + 1, 2)) @ rng.normal(size=(2, width))
    states += 0.01 * rng.normal(size=states.shape)
    actions = np.column_stack([states[:-1, 0], abs(states[:-1, 1])])
    arrays = {
        "observations": states[:-1] + offset,
        "next_observations": states[1:] + offset,
        "actions": actions + 0.2 * rng.normal(size=actions.shape),
        "rewards": np.full(row_count, 0.1),
    }
    return from_arrays(arrays, "test")


def test_column_statistics_span_several_chunks():
    data = make_dataset(30_001, 3, offset=1e9)
    audit = audit_dataset(data, (np.full(2, -0.5), np.full(2, 0.5)))
    for item, values in zip(audit.observations, data.observations.T, strict=True):
        assert (item.low, item.high) == (values.min(), values.max())
        assert item.mean == pytest.approx(values.mean(), abs=1e-5)
        assert item.deviation == pytest.approx(values.std(), rel=1e-9)
    expected = (abs(data.actions) > 0.5 + 1e-6).mean(0)
    assert [item.past_bounds for item in audit.actions] == expected.tolist()
    assert audit.rewards.deviation == 0


@pytest.mark.parametrize(("row_count", "width"), [(600, 3), (80, 150)])
def test_variation_equals_direct_ridge_regression(row_count, width):
    data = make_dataset(row_count, width)
    states, actions = ((x - x.mean(0)) / x.std(0) for x in (data.observations, data.actions))
    rng = np.random.default_rng(0)
    rng.permutation(row_count)
    hidden = states @ rng.normal(size=(width, variation.FEATURE_COUNT)) / width**0.5
    hidden = np.maximum(hidden + rng.normal(size=variation.FEATURE_COUNT), 0)
    linear = np.column_stack([np.ones(row_count), states])
    folds = np.arange(row_count) * variation.SEGMENT_COUNT // row_count % variation.FOLD_COUNT
    residuals = [actions]
    for features in (linear, np.hstack([linear, hidden])):
        for weight in variation.RIDGE_WEIGHTS:
            errors, penalty = actions.copy(), weight * row_count * np.eye(features.shape[1])
            for fold in range(variation.FOLD_COUNT):
                x, y = features[folds != fold], actions[folds != fold]
                fit = np.linalg.solve(x.T @ x + penalty, x.T @ y)
                errors[folds == fold] -= features[folds == fold] @ fit
            residuals.append(errors)
    stds = [np.diag(np.linalg.inv(x.T @ x / row_count)) ** -0.5 for x in residuals]
    np.testing.assert_allclose(variation.action_variation(data), np.min(stds, 0), atol=1e-4)


def test_audit_warns_if_every_observation_is_constant():
    data = make_dataset(100, 2)
    data.observations[:] = data.next_observations[:] = 3
    assert "observation 0, observation 1" in audit_dataset(data).warnings[0]
