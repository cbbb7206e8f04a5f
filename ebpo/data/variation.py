"""Action variation given the state, without which an action's effect is not identifiable."""

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.episode_index import get_step_indices
from ebpo.data.history import remove_history
from ebpo.data.spec import compute_mean_and_std

MIN_ACTION_VARIATION = 0.2  # the minimum variation at which an action's effect can be learned
# A plant's history predicts a linear controller exactly, and set point changes dominate its range.
MIN_PLANT_VARIATION, CONTROLLER_LAGS = 0.05, 3
MAX_SAMPLE_SIZE = 16_000
FEATURE_COUNT = 384
FOLD_COUNT, SEGMENT_COUNT = 4, 20
RIDGE_WEIGHTS = (1e-8, 1e-5, 1e-3, 1e-1)
SOLVER_BLOCK_SIZE = 32


def get_min_variation(data: Dataset) -> float:
    return MIN_PLANT_VARIATION if data.is_plant else MIN_ACTION_VARIATION


def action_variation(data: Dataset, use_setpoints: bool = True) -> np.ndarray:
    """Return the fraction of each action's std that the state and other actions do not explain.

    The result is 1 for a random action and 0 for a constant or deterministic one. It is an upper
    estimate, from cross-validated ridge regression on the state and on random ReLU features of it.
    A plant's state includes the CONTROLLER_LAGS previous rows, which determine a PID's action.
    """
    data = remove_history(data)
    rng = np.random.default_rng(0)
    indices = np.sort(rng.permutation(len(data))[:MAX_SAMPLE_SIZE])
    states, actions = data.observations[indices], _normalize(data.actions[indices])
    if data.process and data.is_plant:
        size = data.observations.shape[1]
        causes = list(range(size)) if use_setpoints else data.process.get_causes(size)
        lags = np.minimum(
            np.arange(CONTROLLER_LAGS + 1), get_step_indices(data.ends)[indices, None]
        )
        is_complete = lags[:, -1] == lags[:, -1].max()
        rows, actions = (indices[:, None] - lags)[is_complete], actions[is_complete]
        parts = data.observations[rows][..., causes], data.actions[rows[:, 1:]]
        states = np.hstack([part.reshape(len(rows), -1) for part in parts])
    states = _normalize(states)
    sample_size, state_size = states.shape
    weights = rng.normal(size=(state_size, FEATURE_COUNT)) / np.sqrt(state_size)
    biases = rng.normal(size=FEATURE_COUNT)

    # Consecutive transitions are correlated, so folds consist of contiguous segments.
    fold_ids = np.arange(sample_size) * SEGMENT_COUNT // sample_size % FOLD_COUNT
    if state_size > sample_size:  # ridge regression is invariant to this rotation
        basis = np.linalg.qr(states.T)[0]
        states, weights = states @ basis, basis.T @ weights
    folds = [
        _build_columns(states[fold_ids == i], weights, biases, actions[fold_ids == i])
        for i in range(FOLD_COUNT)
    ]
    grams = [columns.T @ columns for columns in folds]
    total, action_count, errors = sum(grams), actions.shape[1], []
    for columns, gram in zip(folds, grams, strict=True):
        fits = _fit_ridge_models(total - gram, sample_size, action_count)
        predictions = columns[:, :-action_count] @ np.hstack(fits)
        errors.append(np.tile(columns[:, -action_count:], len(fits)) - predictions)
    model_errors = np.hsplit(np.concatenate(errors), len(fits))
    return np.min([_compute_conditional_std(item) for item in (actions, *model_errors)], 0).round(4)


def _build_columns(
    states: np.ndarray, weights: np.ndarray, biases: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Return a constant, the states, their random features and the actions, side by side."""
    state_size, action_count = states.shape[1], actions.shape[1]
    columns = np.empty((1 + state_size + FEATURE_COUNT + action_count, len(states)))
    inputs, hidden, targets = np.split(columns, [1 + state_size, -action_count])
    inputs[0], inputs[1:], targets[:] = 1, states.T, actions.T
    np.matmul(np.vstack([biases, weights]).T, inputs, out=hidden)
    np.maximum(hidden, 0, out=hidden)
    return columns.T


def _fit_ridge_models(gram: np.ndarray, sample_size: int, action_count: int) -> list[np.ndarray]:
    """Return the coefficients for each ridge weight, without and with the random features.

    `gram` is that of `_build_columns`, and is overwritten. Both models share a Cholesky factor L,
    whose rows for the actions are the solution of the forward substitution.
    """
    size, diagonal, fits = len(gram) - action_count, gram.diagonal().copy(), []
    for ridge_weight in RIDGE_WEIGHTS:
        np.fill_diagonal(gram, diagonal + ridge_weight * sample_size)
        upper = np.linalg.cholesky(gram.T).T  # LAPACK's column order saves a transposition
        full = upper[:size, size:]
        linear = np.where(np.arange(size)[:, None] < size - FEATURE_COUNT, full, 0)
        fits += np.hsplit(_solve_upper(upper[:size, :size], np.hstack([linear, full])), 2)
    return fits


def _solve_upper(upper: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Solve a triangular system by blocks. Importing SciPy's solver takes longer than an audit."""
    solution = np.empty_like(values)
    for start in reversed(range(0, len(upper), SOLVER_BLOCK_SIZE)):
        stop = start + SOLVER_BLOCK_SIZE
        remainder = values[start:stop] - upper[start:stop, stop:] @ solution[stop:]
        solution[start:stop] = np.linalg.solve(upper[start:stop, start:stop], remainder)
    return solution


def _normalize(values: np.ndarray) -> np.ndarray:
    mean, std = compute_mean_and_std(values)
    return (values - mean) / np.where(std > 0, std, 1)


def _compute_conditional_std(errors: np.ndarray) -> np.ndarray:
    """Return each column's std given the others: 1/√ of the precision matrix's diagonal."""
    covariance = errors.T @ errors / len(errors) + 1e-10 * np.eye(errors.shape[1])
    return np.diag(np.linalg.inv(covariance)) ** -0.5
