"""Small pure functions that several algorithms share."""

import torch
from torch import Tensor

from ebpo.distributed import all_reduce_mean


def compute_td_target(
    reward: Tensor, terminated: Tensor, next_value: Tensor, discount: float
) -> Tensor:
    """Return r + γ·V′. Termination disables bootstrapping; truncation does not."""
    return reward + discount * next_value.masked_fill(terminated, 0)


def compute_ensemble_mse(values: Tensor, target: Tensor) -> Tensor:
    """Return the sum of the critics' mean squared errors, for values [critics, batch, 1]."""
    return (values - target.detach()).square().mean((-2, -1)).sum()


def compute_bc_loss(action: Tensor, dataset_action: Tensor) -> Tensor:
    return (action - dataset_action).square().mean()


def compute_squared_distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().sum(-1, keepdim=True)


def normalize_q(value: Tensor) -> Tensor:
    """Return mean(Q) / mean(|Q|), whose gradient is independent of the reward scale."""
    (scale,) = all_reduce_mean(value.detach().abs().mean())
    return value.mean() / scale.clamp_min(1e-6)


def compute_best_candidate_value(values: Tensor, pessimism: float) -> Tensor:
    """Return maxₐ (λ·min Q + (1 − λ)·max Q), for values [critics, candidates, batch, 1]."""
    return torch.lerp(values.amax(0), values.amin(0), pessimism).amax(0)


def select_best_candidate(candidates: Tensor, values: Tensor) -> Tensor:
    """Return each row's highest-valued action, from [candidates, batch, action]."""
    index = values.argmax(0, keepdim=True).expand(1, *candidates.shape[1:])
    return candidates.gather(0, index)[0]


def compute_gae(td_errors: Tensor, decay: float) -> Tensor:
    """Return the generalized advantage Aₜ = δₜ + decay·Aₜ₊₁, for δ [..., time, 1]."""
    advantage, advantages = torch.zeros_like(td_errors[..., 0, :]), []
    for td_error in reversed(td_errors.unbind(-2)):
        advantage = td_error + decay * advantage
        advantages.append(advantage)
    return torch.stack(advantages[::-1], dim=-2)


def compute_batch_mean(values: Tensor) -> Tensor:
    """Return the mean of [..., batch, features] over the batch of all ranks, without gradient."""
    return all_reduce_mean(values.detach().mean(-2))[0]
