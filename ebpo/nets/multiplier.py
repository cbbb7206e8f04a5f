"""A learned positive weight, such as SAC's temperature."""

import math

import torch
from torch import Tensor, nn


class LagrangeMultiplier(nn.Module):
    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        """Return the multiplier, detached for use in other losses."""
        return self.log.detach().exp()

    def compute_loss(self, violation: Tensor) -> Tensor:
        """Return a loss whose gradient increases the multiplier while `violation` is positive."""
        return -self.log * violation.detach().mean()
