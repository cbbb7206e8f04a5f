"""Out-of-distribution (OOD) detection for an exported policy.

The trained energy is not sufficient. Its threshold is calibrated on the dataset's actions, which a
better policy does not take, and a classifier is unreliable far from its training data. So the
threshold is recalibrated on the policy's actions and combined with a nearest-neighbor distance.
A run without an energy model uses the distance alone.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ebpo.data.dataset import Dataset
from ebpo.errors import UserError
from ebpo.nets.mlp import apply_in_chunks
from ebpo.runs.run import Run

THRESHOLD_QUANTILE = 0.995  # for each of the two thresholds, so 99% of dataset states pass both
THRESHOLD_MARGIN = 1e-3  # so that rounding cannot reject duplicate dataset states
REFERENCE_SIZE, CALIBRATION_SIZE = 1024, 10_000  # states
BLOCK_SIZE = 50  # consecutive transitions


class OODDetector(nn.Module):
    def __init__(self, run: Run, dataset: Dataset) -> None:
        super().__init__()
        if len(dataset) < 2 * BLOCK_SIZE:
            raise UserError(f"--energy needs >= {2 * BLOCK_SIZE} transitions, got {len(dataset)}")
        # Consecutive states are correlated, so reference and calibration states come from different
        # blocks. Blocks are assigned at random, because alternating ones could align with episodes.
        generator, block_ids = np.random.default_rng(0), np.arange(len(dataset)) // BLOCK_SIZE
        is_reference = generator.permutation(block_ids[-1] + 1)[block_ids] % 2 == 0
        reference, calibration = (
            dataset.observations[generator.permutation(np.flatnonzero(mask))[:size]]
            for mask, size in ((is_reference, REFERENCE_SIZE), (~is_reference, CALIBRATION_SIZE))
        )
        spec, self.energy = run.spec, run.models.get("energy")
        # Over a long history, one outlying reading would hardly change the distance.
        self.feature_count = spec.measurement_size if spec.past_actions else spec.observation_size
        states = spec.scale_observations(reference)[:, : self.feature_count]
        self.reference_states = torch.from_numpy(np.ascontiguousarray(states))
        scaled = torch.from_numpy(spec.scale_observations(calibration))
        scores = {"distance": apply_in_chunks(self.compute_distance, scaled)}
        if self.energy:
            energies = run.energy(calibration, run.policy(calibration))
            scores = {"energy": torch.from_numpy(energies)} | scores
        self.thresholds = {
            name: float(values.quantile(THRESHOLD_QUANTILE)) + THRESHOLD_MARGIN
            for name, values in scores.items()
        }

    def forward(self, observation: Tensor, action: Tensor) -> dict[str, Tensor]:
        """Return the ONNX outputs, of shape [batch], for scaled inputs."""
        distance = self.compute_distance(observation)[:, 0]
        outputs = {"distance": distance, "familiar": distance <= self.thresholds["distance"]}
        if self.energy is None:
            return outputs
        energy = (self.energy(observation, action) - self.energy.threshold)[:, 0]
        outputs["familiar"] = outputs["familiar"] & (energy <= self.thresholds["energy"])
        return {"energy": energy} | outputs

    def compute_distance(self, observation: Tensor) -> Tensor:
        """Return the distance to the nearest reference state in standard deviations: [batch, 1]."""
        # |s − r|² = |s|² + |r|² − 2·s·r finds the nearest with one matrix product. It suffers from
        # catastrophic cancellation in float32, so the distance is computed from the difference.
        states, observation = self.reference_states, observation[:, : self.feature_count]
        index = (states.square().sum(1) - 2 * observation @ states.T).argmin(1)
        return (observation - states.index_select(0, index)).square().sum(1, keepdim=True).sqrt()
