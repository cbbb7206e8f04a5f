"""A feedback controller on a whitened history: a linear law plus a network."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebpo.nets.limits import ActionLimits
from ebpo.nets.whitening import fit_whitening

MOVE_QUANTILE = 0.999  # of the logged changes of an action, which bounds the policy's by default


class IncrementalActor(nn.Module):
    """a = previous + max_move·tanh(linear(z) + network(z)), where z is the whitened observation.

    `previous` locates the previous action in an observation. Without it, and for an on/off
    actuator, the actor outputs the action itself.
    """

    pooling: Tensor
    mean: Tensor
    whitening: Tensor
    max_move: Tensor
    is_incremental: Tensor

    def __init__(
        self, pooling: Tensor, action_size: int, hidden: Sequence[int], previous: slice | None
    ) -> None:
        super().__init__()
        observation_size, feature_count = pooling.shape
        self.previous, self.sizes = previous, [action_size, hidden[0] if hidden else 0]
        self.first = nn.Linear(feature_count, sum(self.sizes))  # the law, then a layer
        pairs = zip(hidden, [*hidden[1:], action_size], strict=False)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairs)
        for parameter in self.layers[-1:].parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("pooling", pooling, persistent=False)
        self.register_buffer("mean", torch.zeros(observation_size))
        self.register_buffer("whitening", pooling.clone())
        self.register_buffer("max_move", torch.ones(action_size))
        self.register_buffer("is_incremental", torch.zeros(action_size))

    def forward(self, observation: Tensor) -> Tensor:
        return self.bind()(observation)

    def bind(self) -> Callable[[Tensor], Tensor]:
        """Return the policy with the whitening folded into its first layer, for many calls."""
        weight = self.first.weight @ self.whitening.T
        bias = self.first.bias - weight @ self.mean

        def act(observation: Tensor) -> Tensor:
            law, values = functional.linear(observation, weight, bias).split(self.sizes, -1)
            for layer in self.layers:
                values = layer(functional.silu(values))
            action = self.max_move * (law + values if self.layers else law).tanh()
            if self.previous:
                action = torch.addcmul(action, observation[..., self.previous], self.is_incremental)
            return action.clamp(-1, 1)

        return act

    @torch.no_grad()
    def initialize(self, observation: Tensor, action: Tensor, limits: ActionLimits | None) -> None:
        """Fit the whitening, and set the linear law to the logging controller's."""
        self.mean = observation.mean(0)
        self.whitening = self.pooling @ fit_whitening(observation @ self.pooling)[1]
        if self.previous:
            self.is_incremental.copy_(~limits.is_binary if limits else torch.tensor(True))
            action = action - observation[:, self.previous] * self.is_incremental
            sizes = action.abs().where(action.abs() > 1e-6, torch.nan)
            moves = sizes.nanquantile(MOVE_QUANTILE, 0).nan_to_num()
            if limits:  # just inside a rate limit, whose clamp would stop the gradient
                moves = moves.where(limits.max_change > 2, 0.9999 * limits.max_change)
            self.max_move = moves.where(self.is_incremental > 0, 1)
        inputs = functional.pad(
            (observation - self.mean) @ self.whitening, (0, 1), value=1
        ).double()
        targets = (action / self.max_move.clamp_min(1e-6)).clamp(-1, 1).double()
        ridge = 1e-3 * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
        fit = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ targets)
        count = self.sizes[0]
        self.first.weight[:count], self.first.bias[:count] = fit[:-1].T, fit[-1]
