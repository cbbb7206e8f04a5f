"""A natural-gradient step (Kakade, 2001), solved by conjugate gradients."""

import torch
from torch import Tensor, nn

from ebpo.distributed import all_reduce_mean

DAMPING = 1e-3


def apply_natural_gradient(
    network: nn.Module, objective: Tensor, kl: Tensor, step_size: float, solver_steps: int
) -> None:
    """Set θ ← θ + √(step_size / gᵀF⁻¹g)·F⁻¹g, where g = ∇objective and F = ∇²kl."""
    weights = list(network.parameters())

    def compute_gradient(scalar: Tensor, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(scalar, weights, retain_graph=True, create_graph=create_graph)
        return torch.cat([part.flatten() for part in parts])

    (gradient,) = all_reduce_mean(compute_gradient(objective))
    kl_gradient = compute_gradient(kl, create_graph=True)

    # Conjugate gradients solve F·x = g using only Hessian-vector products.
    solution, residual, direction = torch.zeros_like(gradient), gradient, gradient
    for _ in range(solver_steps):
        (product,) = all_reduce_mean(compute_gradient(kl_gradient @ direction))
        product = product + DAMPING * direction
        squared_norm = residual @ residual + 1e-20
        alpha = squared_norm / (direction @ product + 1e-20)
        solution, residual = solution + alpha * direction, residual - alpha * product
        direction = residual + (residual @ residual / squared_norm) * direction

    step = solution * (step_size / (gradient @ solution + 1e-20)).abs().sqrt()
    with torch.no_grad():
        for weight, part in zip(weights, step.split([w.numel() for w in weights]), strict=True):
            weight.add_(part.view_as(weight))
