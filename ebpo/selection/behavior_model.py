"""A stochastic model of a plant's logging controller, whose true return the dataset records."""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional

from ebpo import keys
from ebpo.data.spec import Spec
from ebpo.nets.whitening import MAX_ROWS

RIDGE_WEIGHT = 1e-7  # per row
NEWTON_STEPS = 12


def fit_behavior_model(transitions: TensorDictBase, spec: Spec) -> Callable[[Tensor], Tensor]:
    """Return a linear law on the history with resampled residuals; logistic for on/off actions."""
    sample = transitions[:: -(-len(transitions) // MAX_ROWS)]
    inputs = functional.pad(sample[keys.OBSERVATION], (0, 1), value=1).double()
    actions, is_binary = sample[keys.ACTION].double(), torch.from_numpy(spec.is_binary)
    ridge = RIDGE_WEIGHT * len(inputs) * torch.eye(inputs.shape[1])
    weights = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ actions)
    residuals = actions - inputs @ weights
    for index in is_binary.nonzero()[:, 0]:
        weight, labels = torch.zeros_like(weights[:, 0]), (actions[:, index] > 0).double()
        for _ in range(NEWTON_STEPS):
            probabilities = (inputs @ weight).sigmoid()
            hessian = inputs.T * (probabilities * (1 - probabilities)) @ inputs + ridge
            gradient = inputs.T @ (probabilities - labels) + ridge.double() @ weight
            weight -= torch.linalg.solve(hessian, gradient)
        weights[:, index] = weight

    def sample_action(observation: Tensor) -> Tensor:
        mean = observation.double() @ weights[:-1] + weights[-1]
        continuous = mean + residuals[torch.randint(len(residuals), mean.shape[:-1])]
        binary = 2 * mean.sigmoid().bernoulli() - 1
        return torch.where(is_binary, binary, continuous).clamp(-1, 1).float()

    return sample_action
