"""A trained agent as a function on NumPy arrays, in the dataset's units."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ebpo.algorithms.agent import Agent
from ebpo.data.spec import Spec
from ebpo.envs.evaluate import compute_episode_returns
from ebpo.envs.tasks import Task
from ebpo.errors import UserError
from ebpo.nets.limits import ActionLimits
from ebpo.nets.mlp import apply_in_chunks
from ebpo.plugins import is_builtin
from ebpo.runs.controller import Controller
from ebpo.runs.inputs import validate_array
from ebpo.runs.numpy_trace import TracedFunction


class Policy:
    def __init__(self, agent: Agent) -> None:
        self.agent, self.spec, self.device = agent, agent.spec, agent.device
        self.limits = build_limits(self.spec, np.float64) if self.spec.has_limits else None
        # A user's `act` may depend on Python state, which a trace does not record.
        can_trace = (
            is_builtin(type(agent)) and "act" not in vars(agent) and self.device.type == "cpu"
        )
        self._act_on_vector: Callable = TracedFunction(agent.act, self._act, can_trace)
        self._limit_vector: Callable = (
            TracedFunction(self.limits, self._limit) if self.limits else self._limit
        )

    def __call__(self, observations: Any) -> np.ndarray:
        """Return actions within their limits, for one observation or a batch."""
        spec, size = self.spec, self.spec.observation_size
        if size > spec.measurement_size:
            _require_history(observations, spec)
        array = validate_array(
            observations, "observations", size, spec.observation_names, spec.process
        )
        if array.ndim == 1:
            rows, act, limit = array, self._act_on_vector, self._limit_vector
        else:
            rows, act, limit = array.reshape(-1, size), self._act, self._limit
        actions = spec.unscale_actions(act(spec.scale_observations(rows)))
        if self.limits:
            actions = limit(actions, rows[..., spec.previous_action])
        return actions.reshape(*array.shape[:-1], spec.action_size) if array.ndim > 2 else actions

    def act_in_model(self, observation: torch.Tensor, model_spec: Spec) -> torch.Tensor:
        """Map an observation to an action, both scaled as in the model of `model_spec`."""
        actions = self(model_spec.unscale_observations(observation.numpy()))
        return torch.from_numpy(model_spec.scale_actions(actions))

    def make_episode_policy(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function of a task's observations, for one batch of episodes."""
        return Controller(self).step if self.spec.past_actions else self

    def _act(self, scaled: np.ndarray) -> np.ndarray:
        observations = torch.from_numpy(scaled).to(self.device)
        with torch.inference_mode():
            return apply_in_chunks(self.agent.act, observations).numpy(force=True)

    def _limit(self, actions: np.ndarray, previous: np.ndarray) -> np.ndarray:
        assert self.limits is not None
        return self.limits(torch.from_numpy(actions), torch.tensor(previous)).numpy()


def build_limits(spec: Spec, dtype: type) -> ActionLimits:
    """Return the limits in the dataset's units, such that rounding to `dtype` cannot exceed one."""
    low, high = spec.action_bounds
    rounding_error = 2 * np.spacing(np.maximum(-low, high).astype(dtype))
    max_change = np.maximum(spec.rate_limits - rounding_error, 0).astype(dtype)
    bounds = _round_inward(low, high, dtype), _round_inward(high, low, dtype)
    return ActionLimits(*bounds, max_change, spec.is_binary)


def evaluate_policy(policy: Policy, task: Task, episodes: int, seed: int) -> dict[str, float]:
    returns = compute_episode_returns(task, policy.make_episode_policy(), episodes, seed)
    mean = float(returns.mean())
    return {"return": mean, "return_std": float(returns.std()), "score": task.score(mean)}


def _require_history(observations: Any, spec: Spec) -> None:
    shape = [len(observations)] if isinstance(observations, Mapping) else np.shape(observations)
    if (width := shape[-1] if shape else 1) < (size := spec.observation_size):
        contents = f"{spec.frames} frame(s){' with past actions' * spec.past_actions}"
        raise UserError(
            f"observations must have shape (..., {size}) for {contents}, got {width} values; "
            "the controller from run.make_controller() takes the newest frame and keeps the history"
        )


def _round_inward(bound: np.ndarray, other: np.ndarray, dtype: type) -> np.ndarray:
    """Round `bound` toward `other`: an actuator limited to 0.004 may reject 0.0040000002."""
    rounded: np.ndarray = bound.astype(dtype)
    outside = (rounded - bound) * (other - bound) < 0
    return np.where(outside, np.nextafter(rounded, other.astype(dtype)), rounded)
