"""Actuator limits: bounds, rate limits and on/off outputs."""

import numpy as np
import torch
from torch import Tensor, nn


class ActionLimits(nn.Module):
    """All arguments have one item per action, in the units and the dtype of the actions.

    `max_change` is infinite for an action without a rate limit. Bounds take precedence over it.
    """

    low: Tensor
    high: Tensor
    max_change: Tensor
    is_binary: Tensor

    def __init__(
        self, low: np.ndarray, high: np.ndarray, max_change: np.ndarray, is_binary: np.ndarray
    ) -> None:
        super().__init__()
        self.has_rate_limits, self.has_binary = np.isfinite(max_change).any(), is_binary.any()
        values = {"low": low, "high": high, "max_change": max_change, "is_binary": is_binary}
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def forward(self, action: Tensor, previous: Tensor) -> Tensor:
        if self.has_rate_limits:
            action = action.clamp(previous - self.max_change, previous + self.max_change)
        action = action.clamp(self.low, self.high)
        if not self.has_binary:
            return action
        rounded = torch.where(2 * action > self.low + self.high, self.high, self.low)
        return torch.where(self.is_binary, rounded + (action - action.detach()), action)
