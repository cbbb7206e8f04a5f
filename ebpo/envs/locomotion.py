"""D4RL's four MuJoCo environments, and MOPO's two variants with modified rewards."""

import math
from typing import Any

import gymnasium
import mujoco
import numpy as np

type StepResult = tuple[np.ndarray, float, bool, bool, dict[str, Any]]

# By default, MuJoCo prints its warnings and writes MUJOCO_LOG.TXT in the working directory.
_log_config = mujoco.MjLogConfig.get()
_log_config.logto_console = _log_config.logto_file = False
_log_config.set()

# The Gymnasium ID and arguments that best match each environment in which D4RL was recorded.
MUJOCO_ENVS: dict[str, tuple[str, dict[str, Any]]] = {
    "halfcheetah": ("HalfCheetah-v5", {}),
    "hopper": ("Hopper-v5", {}),
    "walker2d": ("Walker2d-v5", {"xml_file": "walker2d.xml"}),
    "ant": ("Ant-v5", {"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0}),
}


def make_mujoco_env(name: str, **overrides: Any) -> gymnasium.Env:
    env_id, kwargs = MUJOCO_ENVS[name]
    return gymnasium.make(env_id, disable_env_checker=True, **(kwargs | overrides))


# These accept NumPy arrays and torch tensors. Each negates a health check, so NaN is terminal.
def is_hopper_terminated(observations: Any) -> Any:
    height, angle = observations[..., 0], observations[..., 1]
    is_bounded = (abs(observations[..., 1:]) < 100).all(-1)
    return ~((height > 0.7) & (height < math.inf) & (abs(angle) < 0.2) & is_bounded)


def is_walker_terminated(observations: Any) -> Any:
    height, angle = observations[..., 0], observations[..., 1]
    return ~((height > 0.8) & (height < 2.0) & (abs(angle) < 1))


def is_ant_terminated(observations: Any) -> Any:
    height = observations[..., 0]
    return ~((height >= 0.2) & (height <= 1.0) & (abs(observations) < math.inf).all(-1))


# Gymnasium's TransformReward cannot express these rewards, because it does not pass `info`.
class HalfCheetahJump(gymnasium.Wrapper):
    """r = min(vx, 3) − 0.1‖a‖² + 15·(z′ − z at reset), with the torso's height z observed."""

    def __init__(self, height_weight: float = 15.0) -> None:
        super().__init__(make_mujoco_env("halfcheetah"))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (18,), np.float64)
        self._height_weight = height_weight
        self._torso_position = self.get_wrapper_attr("data").body("torso").xpos  # a view: x, y, z

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._initial_height = self._torso_position[2]
        return self._insert_height(observation), info

    def step(self, action: np.ndarray) -> StepResult:
        observation, _, is_terminal, is_truncated, info = self.env.step(action)
        height_reward = self._height_weight * (self._torso_position[2] - self._initial_height)
        reward = min(info["x_velocity"], 3.0) + info["reward_ctrl"] + height_reward
        return self._insert_height(observation), reward, is_terminal, is_truncated, info

    def _insert_height(self, observation: np.ndarray) -> np.ndarray:
        return np.concatenate([observation[:8], self._torso_position[2:], observation[8:]])


class AntAngle(gymnasium.Wrapper):
    """r = vx·cos 30° + vy·sin 30° + 1 − 0.5‖a‖² − contact cost."""

    def __init__(self) -> None:
        super().__init__(make_mujoco_env("ant", contact_cost_weight=5e-4))

    def step(self, action: np.ndarray) -> StepResult:
        observation, _, is_terminal, is_truncated, info = self.env.step(action)
        angle = math.radians(30)
        velocity = info["x_velocity"] * math.cos(angle) + info["y_velocity"] * math.sin(angle)
        reward = velocity + 1 + info["reward_ctrl"] + info["reward_contact"]
        return observation, reward, is_terminal, is_truncated, info
