"""Identifies the observation features that are actuator positions, each integrating one action.

A deterministic behavior policy takes one action per state, so a network cannot learn the effect of
other actions from its data. The data does show the plant's response at each actuator position.
"""

import torch
from torch import Tensor, nn

TOLERANCE = 0.05  # of the RMS error, relative to the standard deviation of a feature's change


class Actuators(nn.Module):
    """position′ = position + gain·action + drift, each [actions].

    Saturation is left to the out-of-range penalty. If it were modeled, the action would have no
    effect at a limit, and the policy would get no gradient away from it.
    """

    position_mask: Tensor  # [frame, actions]: 1 where a feature is the position of an action
    gain: Tensor
    drift: Tensor

    def __init__(self, frame_size: int, action_size: int) -> None:
        super().__init__()
        self.register_buffer("position_mask", torch.zeros(frame_size, action_size))
        for name in ("gain", "drift"):
            self.register_buffer(name, torch.zeros(action_size))

    def forward(self, frame: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions with increments replaced by new positions, and the frame's change."""
        # Sums instead of matrix multiplications, which might run in bfloat16.
        position = (frame[..., None] * self.position_mask).sum(-2)
        step = self.gain * action + self.drift
        change = (step[..., None, :] * self.position_mask).sum(-1)
        return torch.where(self.position_mask.sum(0) > 0, position + step, action), change

    def identify(self, frame: Tensor, actions: Tensor, next_frame: Tensor) -> None:
        """Fit an integrator from each action to the feature whose change correlates most."""
        if len(frame) < 2:
            return
        frame, actions, next_frame = (
            table.cpu().double() for table in (frame, actions, next_frame)
        )
        size = frame.shape[1]
        correlation = torch.cat([next_frame - frame, actions], 1).T.corrcoef()[:size, size:]
        self.position_mask.zero_()
        for action, scores in enumerate(correlation.nan_to_num().abs().T):
            feature = int(scores.argmax())
            if scores[feature] > 0 and not self.position_mask[feature].any():
                fit = _fit_integrator(frame[:, feature], actions[:, action], next_frame[:, feature])
                if fit is not None:
                    self.position_mask[feature, action] = 1
                    self.gain[action], self.drift[action] = fit


def _fit_integrator(position: Tensor, action: Tensor, next_position: Tensor) -> Tensor | None:
    """Return gain and drift, if they predict the position within TOLERANCE between its limits."""
    change = next_position - position
    low, high = float(next_position.min()), float(next_position.max())
    # Under proportional control, the change of any first-order lag is proportional to the action.
    if 1 - torch.stack([position, change]).corrcoef()[0, 1].square() <= TOLERANCE**2:
        return None
    # A transition that ends at a limit may be saturated, so it gets a negligible weight.
    weight = torch.where((next_position > low) & (next_position < high), 1, 1e-3)[:, None]
    inputs = torch.stack([action, torch.ones_like(action)], 1)
    fit = torch.linalg.lstsq(inputs * weight, change[:, None] * weight).solution[:, 0]
    error = (position + inputs @ fit).clamp(low, high) - next_position
    return fit if error.square().mean().sqrt() <= TOLERANCE * change.std() else None
