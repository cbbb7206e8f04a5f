"""Adam as plain tensor arithmetic, which compiles into the update on every device.

torch.optim keeps its step count on the host unless it runs on a GPU, so it cannot be traced here.
As a module, this one also moves between devices and into checkpoints with the weights.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ebpo.distributed import all_reduce_mean

EPSILON = 1e-8
# Too small to change a weight, but it keeps the moments of a zero gradient from decaying into
# subnormal numbers, on which some processors are a hundred times slower.
GRADIENT_OFFSET = 1e-15


class Adam(nn.Module):
    betas = (0.9, 0.999)
    count: Tensor

    def __init__(self, network: nn.Module, lr: float, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.lr, self.weight_decay = lr, weight_decay
        self._network = (network,)  # not a submodule: the parent module stores the network
        self.register_buffer("count", torch.zeros(()))
        for index, weight in enumerate(network.parameters()):
            for name in ("exp_avg", "exp_avg_sq"):
                self.register_buffer(f"{name}{index}", torch.zeros_like(weight))

    def step(self, loss: Tensor, rate: Tensor | float = 1.0) -> None:
        """Take one step on `loss`, at `rate` times the learning rate. Skip frozen parameters."""
        weights = {i: w for i, w in enumerate(self._network[0].parameters()) if w.requires_grad}
        if not weights:
            return
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        reduced_gradients = self.transform_gradients(all_reduce_mean(*gradients))
        with torch.no_grad():
            self.count += 1
            lr = self.lr * rate
            # Inductor evaluates exp(n·log β) once, but βⁿ once per element.
            bias1, bias2 = (1 - (math.log(beta) * self.count).exp() for beta in self.betas)
            step, correction = lr / bias1, bias2.rsqrt()
            for (index, weight), gradient in zip(weights.items(), reduced_gradients, strict=True):
                if self.weight_decay:
                    weight.mul_(1 - lr * self.weight_decay)
                weight.sub_(step * self.compute_direction(index, gradient, correction))

    def transform_gradients(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return gradients

    def compute_direction(self, index: int, gradient: Tensor, correction: Tensor) -> Tensor:
        """Update the moments of parameter `index`, and return the normalized first moment."""
        gradient = gradient + GRADIENT_OFFSET
        exp_avg, exp_avg_sq = self.get_moments(index)
        exp_avg.lerp_(gradient, 1 - self.betas[0])
        exp_avg_sq.lerp_(gradient * gradient, 1 - self.betas[1])
        return exp_avg / exp_avg_sq.sqrt().mul_(correction).add_(EPSILON)

    def get_moments(self, index: int | str) -> tuple[Tensor, Tensor]:
        return getattr(self, f"exp_avg{index}"), getattr(self, f"exp_avg_sq{index}")

    def on_block_end(self) -> None:
        """Run the computations that are too expensive for every update."""


class ClippedAdam(Adam):
    """Clips the gradient's norm to 1, since a gradient through a long rollout can explode."""

    def transform_gradients(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        return [(gradient / norm.clamp_min(1)).nan_to_num() for gradient in gradients]
