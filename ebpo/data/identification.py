"""System identification by least squares, which chooses the length of the history.

An ARX model predicts each output's change from past outputs, disturbances and actions. It never
reads a set point.
"""

from dataclasses import dataclass

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.episode_index import get_step_indices
from ebpo.data.history import remove_history
from ebpo.data.process import Process
from ebpo.data.spec import compute_mean_and_std

HISTORY_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_ROWS, MAX_REGRESSORS, MIN_ROWS_PER_REGRESSOR = 20_000, 768, 15
BLOCK_COUNT, FOLD_COUNT = 20, 4  # folds and bootstrap samples consist of contiguous blocks
RIDGE_WEIGHT = 1e-7  # per row, on standardized columns
# Random features of the newest row. Without them, lags would help a nonlinear Markov system.
FEATURE_COUNT, MARKOV_FEATURE_COUNT = 48, 256
VALIDATION_HORIZON, VALIDATION_STARTS = 50, 400
# A history must lower one frame's error by this fraction and, without set points, this amount.
MIN_RELATIVE_GAIN, MIN_ABSOLUTE_GAIN = 0.1, 1e-3
ERROR_TOLERANCE = 0.01  # the shortest history within this fraction of the lowest error is chosen


@dataclass(frozen=True)
class Regression:
    """The normal equations of each block of rows. Regressors are ordered by lag."""

    grams: np.ndarray  # [blocks, regressors, regressors]
    moments: np.ndarray  # [blocks, regressors, outputs]

    def solve(self, block_weights: np.ndarray, size: int | None = None) -> np.ndarray:
        """Return the coefficients of the first `size` regressors."""
        gram = np.tensordot(block_weights, self.grams[:, :size, :size], 1)
        moment = np.tensordot(block_weights, self.moments[:, :size], 1)
        ridge = RIDGE_WEIGHT * max(gram.diagonal().max(), 1) * np.eye(len(gram))
        return np.linalg.solve(gram + ridge, moment)

    @classmethod
    def from_blocks(cls, blocks: list[tuple[np.ndarray, np.ndarray]]) -> "Regression":
        return cls(np.stack([x.T @ x for x, _ in blocks]), np.stack([x.T @ y for x, y in blocks]))


class PlantLog:
    """A dataset's standardized outputs, disturbances and actions, in that order."""

    def __init__(self, data: Dataset) -> None:
        data, process = remove_history(data), data.process or Process()
        self.outputs = process.get_outputs(data.observations.shape[1])
        causes = [*self.outputs, *process.disturbances]
        rows = np.hstack([data.observations[:, causes], data.actions])
        mean, std = compute_mean_and_std(rows)
        self.scale, count = np.where(std > 0, std, 1), len(self.outputs)
        self.rows, self.output_count = (rows - mean) / self.scale, count
        next_outputs = data.next_observations[:, self.outputs]
        self.next_outputs = (next_outputs - mean[:count]) / self.scale[:count]
        self.steps, self.next_known = get_step_indices(data.ends), data.next_known

    def get_max_history(self) -> int:
        """Return the longest of HISTORY_LENGTHS that the number of rows can support."""
        for frames in reversed(HISTORY_LENGTHS):
            row_count = np.count_nonzero(self.steps >= frames - 1)
            limit = min(MAX_REGRESSORS, row_count / MIN_ROWS_PER_REGRESSOR)
            if frames * self.rows.shape[1] <= limit and row_count >= 0.6 * len(self.rows):
                return frames
        return 1

    def split_blocks(self, frames: int) -> list[np.ndarray]:
        """Return the indices of up to MAX_ROWS rows with a complete history, in blocks."""
        indices = np.flatnonzero((self.steps >= frames - 1) & self.next_known)
        indices = np.sort(np.random.default_rng(0).permutation(indices)[:MAX_ROWS])
        return np.array_split(indices, BLOCK_COUNT)

    def get_windows(self, indices: np.ndarray, frames: int) -> np.ndarray:
        """Return [rows, frames, columns], newest first."""
        return self.rows[indices[:, None] - np.arange(frames)]

    def build_regression(
        self, blocks: list[np.ndarray], frames: int, feature_count: int = 0
    ) -> Regression:
        return Regression.from_blocks(
            [
                (
                    build_regressors(self.get_windows(indices, frames), feature_count),
                    self.next_outputs[indices] - self.rows[indices, : self.output_count],
                )
                for indices in blocks
            ]
        )


def build_regressors(windows: np.ndarray, feature_count: int = 0) -> np.ndarray:
    """Map [rows, frames, columns] to a constant, optional nonlinear features, and the lags."""
    row_count, frames, width = windows.shape
    parts = [np.ones((row_count, 1)), windows.reshape(row_count, frames * width)]
    if feature_count:
        weights = np.random.default_rng(0).normal(size=(width + 1, feature_count))
        parts.insert(1, np.maximum(windows[:, 0] @ weights[1:] / width**0.5 + weights[0], 0))
    return np.hstack(parts)


def compute_history_errors(data: Dataset) -> dict[int, float]:
    """Return the held-out multi-step error, in output variances, for each feasible length."""
    log = PlantLog(data)
    if (max_frames := log.get_max_history()) == 1:
        return {}
    lengths = [length for length in HISTORY_LENGTHS if length <= max_frames]
    blocks = log.split_blocks(max_frames)
    errors = _cross_validate(log, blocks, lengths, FEATURE_COUNT)
    if not (data.process and data.process.setpoints):  # one frame keeps the simpler interface
        errors[1] = min(errors[1], _cross_validate(log, blocks, [1], MARKOV_FEATURE_COUNT)[1])
    return errors


def choose_history(data: Dataset) -> int:
    """Return the number of frames, which is 1 unless more lower the multi-step error."""
    errors = compute_history_errors(data) or {1: 0.0}
    lowest = min(errors.values())
    min_gain = 0 if data.process and data.process.setpoints else MIN_ABSOLUTE_GAIN
    if errors[1] - lowest <= max(MIN_RELATIVE_GAIN * errors[1], min_gain):
        return 1
    return min(n for n, error in errors.items() if error <= (1 + ERROR_TOLERANCE) * lowest)


def _cross_validate(
    log: PlantLog, blocks: list[np.ndarray], lengths: list[int], feature_count: int
) -> dict[int, float]:
    regression = log.build_regression(blocks, lengths[-1], feature_count)
    errors = dict.fromkeys(lengths, 0.0)
    for fold in range(FOLD_COUNT):
        starts = np.concatenate(blocks[fold::FOLD_COUNT])
        starts = starts[:: -(-len(starts) * FOLD_COUNT // VALIDATION_STARTS)]
        is_training = (np.arange(BLOCK_COUNT) % FOLD_COUNT != fold).astype(float)
        for frames in lengths:
            weights = regression.solve(is_training, 1 + feature_count + frames * log.rows.shape[1])
            errors[frames] += _simulate_error(log, weights, starts, frames) / FOLD_COUNT
    return errors


def _simulate_error(log: PlantLog, weights: np.ndarray, starts: np.ndarray, frames: int) -> float:
    """Return the mean squared error of open-loop simulations under the logged inputs."""
    windows, count = log.get_windows(starts, frames), log.output_count
    low, high = log.next_outputs.min(0) - 1, log.next_outputs.max(0) + 1
    feature_count = len(weights) - 1 - windows[0].size
    errors, is_valid = [], np.ones(len(starts), bool)
    for step in range(VALIDATION_HORIZON):
        indices = np.minimum(starts + step, len(log.rows) - 1)
        is_valid &= (log.steps[indices] == log.steps[starts] + step) & log.next_known[indices]
        outputs = windows[:, 0, :count] + build_regressors(windows, feature_count) @ weights
        outputs = outputs.clip(low, high)
        errors.append((outputs - log.next_outputs[indices])[is_valid] ** 2)
        inputs = log.rows[np.minimum(indices + 1, len(log.rows) - 1), count:]
        windows = np.concatenate([np.hstack([outputs, inputs])[:, None], windows[:, :-1]], 1)
    return float(np.concatenate(errors).mean())
