"""Two tasks of the NeoRL-2 benchmark (Gao et al., 2025, arXiv 2503.19267)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ebpo.envs.locomotion import StepResult, make_mujoco_env


class DoubleMassSpringDamper(gymnasium.Env):
    """Two masses between walls, joined by three springs and three dampers, track two targets.

    The observation is [positions, velocities, targets], and the action is the force on each mass.
    """

    MASS, STIFFNESS, DAMPING, MAX_FORCE = 20.0, 2.0, 4.0, 30.0
    COUPLING = np.array([[-2.0, 1.0], [1.0, -2.0]])  # each mass is joined to a wall and the other
    TIME_STEP, EPISODE_STEPS, TARGET_CHANGE_STEP = 0.2, 100, 50

    def __init__(self) -> None:
        self.observation_space = Box(-np.inf, np.inf, (6,), np.float64)
        self.action_space = Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        limits = np.repeat([0.25, 0.1, 1.5], 2)
        self.state, self.step_count = self.np_random.uniform(-limits, limits), 0
        return self.state.copy(), {}

    def step(self, action: np.ndarray) -> StepResult:
        positions, velocities, targets = self.state.reshape(3, 2)  # views of self.state
        forces = self.COUPLING @ (self.STIFFNESS * positions + self.DAMPING * velocities)
        forces += self.MAX_FORCE * np.clip(action, -1, 1)
        positions += self.TIME_STEP * velocities  # explicit Euler
        velocities += self.TIME_STEP * forces / self.MASS
        self.step_count += 1
        if self.step_count == self.TARGET_CHANGE_STEP:
            is_resampled = self.np_random.random(2) < 0.5
            targets[is_resampled] = self.np_random.uniform(-1.5, 1.5, is_resampled.sum())
        reward = -np.log(np.abs(positions - targets) + 0.01).sum()
        return self.state.copy(), float(reward), False, self.step_count >= self.EPISODE_STEPS, {}


class SafetyHalfCheetah(gymnasium.Wrapper):
    """HalfCheetah with its x position observed, and a reward of −100 above a velocity limit."""

    MAX_VELOCITY = 3.2096

    def __init__(self) -> None:
        env = make_mujoco_env("halfcheetah", exclude_current_positions_from_observation=False)
        super().__init__(env)

    def step(self, action: np.ndarray) -> StepResult:
        observation, reward, is_terminal, is_truncated, info = self.env.step(action)
        reward = -100.0 if info["x_velocity"] > self.MAX_VELOCITY else float(reward)
        return observation, reward, is_terminal, is_truncated, info
