"""Candidate action selection for BCQ and BEAR in float32, where the policy uses float64.

The values of similar candidates can be equal in float32. Their differences from one reference
candidate are small, so propagating those differences through the critic preserves the precision.
"""

import torch
from torch import Tensor

from ebpo.losses import select_best_candidate
from ebpo.nets.mlp import MLP

LAYER_NORM_EPSILON = 1e-5  # torch's default


def select_best_action(critic: MLP, observation: Tensor, actions: Tensor) -> Tensor:
    """Return the best of `actions` [candidates, batch, action] under the first ReLU critic."""
    weights = [weight[0] for weight in critic.weights]
    reference = torch.cat([observation, actions[0]], -1) @ weights[0] + critic.biases[0][0]
    delta = (actions - actions[0]) @ weights[0][observation.shape[-1] :]
    for index in range(1, len(weights)):
        # relu(x + δ) − relu(x) = max(min(x, 0) + δ, −relu(x))
        delta = (reference.clamp(max=0) + delta).maximum(-reference.relu())
        reference = reference.relu()
        if critic.norm:
            reference, delta = _apply_layer_norm(reference, delta)
        reference = reference @ weights[index] + critic.biases[index][0]
        delta = delta @ weights[index]
    return select_best_candidate(actions, delta)


def _apply_layer_norm(reference: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
    """Return norm(reference) and norm(reference + delta) − norm(reference)."""
    reference, delta = (values - values.mean(-1, keepdim=True) for values in (reference, delta))
    reference_std, std = (
        (values.square().mean(-1, keepdim=True) + LAYER_NORM_EPSILON).sqrt()
        for values in (reference, reference + delta)
    )
    std_delta = (delta * (2 * reference + delta)).mean(-1, keepdim=True) / (std + reference_std)
    normalized = reference / reference_std
    return normalized, (delta - normalized * std_delta) / std
