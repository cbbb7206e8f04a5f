"""A target network, updated by Polyak averaging."""

from copy import deepcopy

import torch
from torch import Tensor, nn


class TargetNetwork(nn.Module):
    def __init__(self, source: nn.Module, rate: float) -> None:
        super().__init__()
        self.net, self.rate = deepcopy(source).requires_grad_(False), rate

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(*inputs)

    @torch.no_grad()
    def soft_update(self, source: nn.Module) -> None:
        for target_weight, weight in zip(self.net.parameters(), source.parameters(), strict=True):
            target_weight.lerp_(weight, self.rate)
