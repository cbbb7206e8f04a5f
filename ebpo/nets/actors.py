"""Policy networks. `forward` returns the deterministic action, in [−1, 1]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebpo.nets.mlp import MLP
from ebpo.nets.shard import normal_like

LOG_STD_RANGE = (-5.0, 2.0)
ACTION_EPSILON = 1e-3  # distance from ±1 at which actions are clamped, to keep atanh finite


def compute_normal_log_prob(noise: Tensor, log_std: Tensor) -> Tensor:
    """Return the elementwise log density at mean + std·noise."""
    return -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)


def compute_tanh_log_det(pre_tanh: Tensor) -> Tensor:
    """Return log(1 − tanh²), in a form that stays finite for large inputs."""
    return 2 * (math.log(2) - pre_tanh - functional.softplus(-2 * pre_tanh))


def unsquash_action(action: Tensor) -> Tensor:
    return action.clamp(ACTION_EPSILON - 1, 1 - ACTION_EPSILON).atanh()


class DeterministicActor(nn.Module):
    def __init__(self, observation_size: int, action_size: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.net = MLP(observation_size, hidden, action_size)

    def forward(self, observation: Tensor) -> Tensor:
        return self.net(observation).tanh()


class TanhGaussianActor(nn.Module):
    """a = tanh(μ(s) + σ(s)·ε)."""

    def __init__(self, observation_size: int, action_size: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.action_size = action_size
        self.net = MLP(observation_size, hidden, 2 * action_size)

    def forward(self, observation: Tensor) -> Tensor:
        return self.net(observation)[..., : self.action_size].tanh()

    def compute_distribution(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log standard deviation before the tanh."""
        mean, log_std = self.net(observation).chunk(2, dim=-1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def sample(self, observation: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
        """Return an action [*shape, batch, action] and its log density [*shape, batch, 1]."""
        pre_tanh, log_prob = self.sample_pre_tanh(observation, *shape)
        return pre_tanh.tanh(), (log_prob - compute_tanh_log_det(pre_tanh)).sum(-1, keepdim=True)

    def sample_pre_tanh(self, observation: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
        """Return a Gaussian sample and its elementwise log density."""
        mean, log_std = self.compute_distribution(observation)
        noise = normal_like(mean.expand(*shape, *mean.shape))
        return torch.addcmul(mean, log_std.exp(), noise), compute_normal_log_prob(noise, log_std)

    def sample_action(self, observation: Tensor) -> Tensor:
        return self.sample_pre_tanh(observation)[0].tanh()

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        mean, log_std = self.compute_distribution(observation)
        pre_tanh = unsquash_action(action)
        log_prob = compute_normal_log_prob((pre_tanh - mean) / log_std.exp(), log_std)
        return (log_prob - compute_tanh_log_det(pre_tanh)).sum(-1, keepdim=True)


class GaussianActor(DeterministicActor):
    """A Gaussian around the deterministic action, with a state-independent standard deviation."""

    def __init__(
        self, observation_size: int, action_size: int, hidden: Sequence[int], log_std: float = 0.0
    ) -> None:
        super().__init__(observation_size, action_size, hidden)
        self.log_std = nn.Parameter(torch.full((action_size,), log_std))

    def sample_action(self, observation: Tensor) -> Tensor:
        mean = self(observation)
        return mean + self.log_std.clamp(*LOG_STD_RANGE).exp() * normal_like(mean)

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        log_std = self.log_std.clamp(*LOG_STD_RANGE)
        noise = (action - self(observation)) / log_std.exp()
        return compute_normal_log_prob(noise, log_std).sum(-1, keepdim=True)


class MixtureActor(nn.Module):
    """A mixture of tanh-Gaussians for each action dimension. It only estimates densities."""

    def __init__(
        self, observation_size: int, action_size: int, hidden: Sequence[int], components: int = 5
    ) -> None:
        super().__init__()
        self.components = components
        self.net = MLP(observation_size, hidden, 3 * components * action_size)

    def compute_distribution(self, observation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pre-tanh log weights, means and log stds: [components, batch, action]."""
        output = self.net(observation).unflatten(-1, (3, self.components, -1))
        logits, mean, log_std = output.movedim((-3, -2), (0, 1))
        return logits.log_softmax(0), mean, log_std.clamp(*LOG_STD_RANGE)

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        log_probs = self._compute_log_probs(
            self.compute_distribution(observation), unsquash_action(action)
        )
        return log_probs.sum(-1, keepdim=True)

    def estimate_entropy(self, observation: Tensor) -> Tensor:
        """Use one sample per component, so that the mixture weights receive gradients too."""
        parameters = log_weight, mean, log_std = self.compute_distribution(observation)
        pre_tanh = mean + log_std.exp() * normal_like(mean)
        log_probs = self._compute_log_probs([value[:, None] for value in parameters], pre_tanh)
        return -(log_weight.exp() * log_probs).sum(0).sum(-1, keepdim=True)

    @staticmethod
    def _compute_log_probs(parameters: Sequence[Tensor], pre_tanh: Tensor) -> Tensor:
        log_weight, mean, log_std = parameters
        noise = (pre_tanh - mean) / log_std.exp()
        components = log_weight + compute_normal_log_prob(noise, log_std)
        return components.logsumexp(0) - compute_tanh_log_det(pre_tanh)
