"""The behavior policies of the generated datasets."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ebpo.envs.collect import CollectionPhase
from ebpo.envs.industrial import FRAME_COUNT, FRAME_SIZE

# One file per task, written by scripts/train_behavior_policies.py. It has the float16 layers of
# several snapshots (`weight0` [snapshots, inputs, outputs], `bias0`, ...) and, under each tier's
# name, the relative number of transitions that each snapshot collects [snapshots].
SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
LAYER_COUNT = 3
LOG_STD_RANGE = (-5.0, 2.0)  # the range with which the snapshots were trained

# Constants of the optimized policy, not statistics of any dataset.
_FRAME_MEAN = np.array([55.0, 48.75, 50.53, 49.45, 37.51, 166.33])
_FRAME_STD = np.array([28.72, 12.31, 29.91, 29.22, 31.17, 139.44])


class SnapshotPolicy:
    """A SAC actor in NumPy, for unscaled observations: a = tanh(μ(s) + σ(s)·ε)."""

    def __init__(self, parameters: Mapping[str, np.ndarray]) -> None:
        self.layers = [
            (parameters[f"weight{i}"].astype(np.float32), parameters[f"bias{i}"].astype(np.float32))
            for i in range(LAYER_COUNT)
        ]

    def __call__(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        features = observations
        for weight, bias in self.layers[:-1]:
            features = np.maximum(features.dot(weight) + bias, 0)
        weight, bias = self.layers[-1]
        outputs, action_size = features.dot(weight) + bias, len(bias) // 2
        std = np.exp(outputs[..., action_size:].clip(*LOG_STD_RANGE))
        return np.tanh(outputs[..., :action_size] + std * rng.standard_normal(std.shape))


def load_tier_phases(task_name: str, tier: str, row_count: int) -> list[CollectionPhase]:
    """Divide `row_count` transitions among the snapshots of `tier`, in training order."""
    with np.load(SNAPSHOT_DIRECTORY / f"{task_name}.npz") as file:
        arrays = dict(file)
    weights = arrays[tier].astype(np.int64)
    counts = np.diff(row_count * weights.cumsum() // weights.sum(), prepend=0).tolist()
    return [
        CollectionPhase(SnapshotPolicy({key: array[index] for key, array in arrays.items()}), count)
        for index, count in enumerate(counts)
        if count
    ]


def _compute_optimized_actions(observations: np.ndarray) -> np.ndarray:
    frames = observations.reshape(*observations.shape[:-1], FRAME_COUNT, FRAME_SIZE)
    # Each feature is indexed by lag.
    set_point, velocity, _, shift, fatigue, _ = ((frames - _FRAME_MEAN) / _FRAME_STD).T
    actions = [
        -velocity[5] - 0.91,
        2 * fatigue[3] - set_point[0] + 1.43,
        -3.48 * shift[3] - shift[4] + 2 * set_point[0] + 0.81,
    ]
    return np.array(actions).T.clip(-1, 1)


# From observations [..., 180] to actions [..., 3]. Swazinna et al., Comparing Model-free and
# Model-based Algorithms for Offline Reinforcement Learning, eq. 19.
INDUSTRIAL_POLICIES = {
    "bad": lambda observations: (100 - observations[..., 1:4]).clip(-1, 1),
    "mediocre": lambda observations: (25 - observations[..., 1:4]).clip(-1, 1),
    "optimized": _compute_optimized_actions,
}
