"""A policy that keeps its own history, for closed-loop use."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ebpo.data.spec import Spec
from ebpo.errors import UserError
from ebpo.runs.inputs import validate_array

if TYPE_CHECKING:
    from ebpo.runs.policy import Policy


class Controller:
    """Call `step` once per sample period, for one plant or for a batch of plants."""

    def __init__(self, policy: "Policy") -> None:
        self.policy, self.spec = policy, policy.spec
        self.reset()

    def reset(self, action: Any = None) -> None:
        """Clear the history. `action` is the actuators' current values, for a bumpless start.

        Without it, they are estimated from the first observation.
        """
        spec = self.spec
        if action is not None:
            action = validate_array(action, "action", spec.action_size, spec.action_names)
        self._action: np.ndarray | None = action
        self._frames: np.ndarray | None = None  # [..., frames, features], newest first

    def step(self, observation: Any) -> np.ndarray:
        """Return the action for the newest frame. An invalid observation changes no state."""
        spec, size = self.spec, self.spec.measurement_size
        names = spec.observation_names[:size]
        frame = validate_array(observation, "observation", size, names, spec.process)
        shape = frame.shape[:-1]
        if self._frames is not None and shape != self._frames.shape[:-2]:
            expected = self._frames.shape[:-2]
            raise UserError(f"the batch shape changed from {expected} to {shape}; call reset()")
        if spec.past_actions:
            frame = np.concatenate([frame, self._get_previous_action(frame)], -1)
        frames = frame[..., None, :]
        older = frames.repeat(spec.frames, -2) if self._frames is None else self._frames
        frames = np.concatenate([frames, older[..., :-1, :]], -2)
        ordered = frames if spec.newest_first else frames[..., ::-1, :]
        self._frames, self._action = frames, self.policy(ordered.reshape(*shape, -1))
        return self._action.copy()

    def _get_previous_action(self, frame: np.ndarray) -> np.ndarray:
        if self._action is None:
            return estimate_initial_action(self.spec, frame)
        shape = *frame.shape[:-1], self.spec.action_size
        if self._action.shape == shape:
            return self._action
        if self._action.size != self.spec.action_size:
            raise UserError(f"reset's action has shape {self._action.shape}, expected {shape}")
        return np.broadcast_to(self._action.ravel(), shape)


def estimate_initial_action(spec: Spec, frame: np.ndarray) -> np.ndarray:
    """Return the actuators' values that a linear regression on the dataset predicts."""
    assert spec.process is not None
    weights, size = np.array(spec.process.initial_action_weights), spec.measurement_size
    scaled = (frame - spec.observation_mean[:size]) / spec.observation_scale[:size]
    return spec.unscale_actions((scaled @ weights[:-1] + weights[-1]).clip(-1, 1))
