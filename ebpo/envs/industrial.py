"""The Industrial Benchmark (Hein et al., 2017), vectorized over plants.

A frame is (set point, velocity, gain, shift, fatigue, consumption). An action in [−1, 1]³ changes
velocity, gain and shift. An observation is the last 30 frames, newest first. No state is terminal.
"""

import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np

ENV_ID = "ebpo/IndustrialBenchmark-v0"
FRAME_COUNT, FRAME_SIZE = 30, 6
SET_POINT = 70.0

_SAFE_ZONE_WIDTH = math.sin(math.radians(15))  # of the effective shift
_STEP_SIZES = np.array([[1.0], [10.0], [20 * _SAFE_ZONE_WIDTH / 0.9]])  # velocity, gain, shift
_COST_WEIGHT_BY_LAG = {5: 0.11111, 6: 0.22222, 7: 0.33333, 8: 0.22222, 9: 0.11111}
_POTENTIAL_BIAS, _POTENTIAL_SCALE = 8 * math.sqrt(2 / 27), 3.4193491563
# For each phase k in −6…6: s = sin(kπ/12), and the largest root R of 4R³ − 4R = bias·|s|.
_SINES = np.sin(np.arange(-6, 7) * math.pi / 12)
_ROOTS = np.array([np.roots([4, 0, -4, -_POTENTIAL_BIAS * abs(s)]).real.max() for s in _SINES])


class Noise(NamedTuple):
    """The random samples of one step. An axis of size 2 is (velocity, gain)."""

    exponential: np.ndarray  # [2, plants], with mean 0.1
    spike_size: np.ndarray  # [2, plants], uniform on [0, 1)
    spike_threshold: np.ndarray  # [2, plants], uniform on [0, 1)
    saturation: np.ndarray  # [plants], normal with mean 2.4 and standard deviation 0.4
    consumption: np.ndarray  # [plants], standard normal

    @classmethod
    def draw(cls, rng: np.random.Generator, plant_count: int) -> "Noise":
        return cls(
            rng.exponential(0.1, (2, plant_count)),
            rng.random((2, plant_count)),
            rng.random((2, plant_count)),
            rng.normal(2.4, 0.4, plant_count),
            rng.standard_normal(plant_count),
        )


class Plants:
    """A batch of independent simulations, one per set point. The constructor resets them."""

    def __init__(self, set_points: np.ndarray, noise: Noise) -> None:
        plant_count = len(set_points)
        self._set_points = np.asarray(set_points, np.float64)
        self._controls = np.full((3, plant_count), 50.0)  # velocity, gain, shift
        self._latent_fatigue = np.zeros((2, plant_count))  # due to velocity and to gain
        self._costs = [self._compute_operating_cost()] * 10  # indexed by lag
        self._domain, self._response = np.ones((2, plant_count), np.int64)
        self._phase = np.zeros(plant_count, np.int64)
        extremes = self._compute_load(100, 0), self._compute_load(0, 100)
        self._min_load, self._load_range = np.min(extremes, 0), np.ptp(extremes, 0)
        initial_frame, _ = self._advance_state(np.zeros((plant_count, 3)), noise)
        self._frame_buffer, self._offset = np.tile(initial_frame, FRAME_COUNT), 0

    @property
    def observations(self) -> np.ndarray:
        """A float32 view [plants, 180], which later steps do not modify."""
        return self._frame_buffer[:, self._offset : self._offset + FRAME_COUNT * FRAME_SIZE]

    def step(self, actions: np.ndarray, noise: Noise) -> np.ndarray:
        """Apply `actions` [plants, 3] and return the rewards [plants]."""
        frame, rewards = self._advance_state(actions, noise)
        # The buffer is filled from right to left, so old frames are copied only when it is full.
        if self._offset == 0:
            self._frame_buffer = np.tile(self.observations, 2)
            self._offset = FRAME_COUNT * FRAME_SIZE
        self._offset -= FRAME_SIZE
        self.observations[:, :FRAME_SIZE] = frame
        return rewards

    def _advance_state(self, actions: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        self._controls = (self._controls + _STEP_SIZES * actions.T.clip(-1, 1)).clip(0, 100)
        fatigue = self._update_fatigue(noise)
        self._costs = [self._compute_operating_cost(), *self._costs[:-1]]
        delayed_cost = sum(weight * self._costs[lag] for lag, weight in _COST_WEIGHT_BY_LAG.items())
        effective_shift = (self._controls[2] / 20 - self._set_points / 50 - 1.5).clip(-1.5, 1.5)
        self._update_phase(effective_shift)
        mean_consumption = delayed_cost + 25 * (1 + self._compute_miscalibration(effective_shift))
        consumption = mean_consumption - noise.consumption * (1 + 0.005 * mean_consumption)
        features = self._set_points, *self._controls, fatigue, consumption
        return np.array(features, np.float32).T, -(consumption + 3 * fatigue) / 100

    def _compute_operating_cost(self) -> np.ndarray:
        velocity, gain, _ = self._controls
        return np.exp((2 * self._set_points + 4 * velocity + 2.5 * gain) / 100)

    def _compute_load(self, velocity: Any, gain: Any) -> np.ndarray:
        """Return the effective velocity and gain [2, plants], before normalization."""
        velocity_load = (gain + self._set_points + 2) / (velocity + 101 - self._set_points)
        return np.array([velocity_load, 1 / (gain + self._set_points + 1)])

    def _update_fatigue(self, noise: Noise) -> np.ndarray:
        """Return the fatigue. Its latent state decays below 1.2, and otherwise grows to 5."""
        velocity, gain, _ = self._controls
        load = (self._compute_load(velocity, gain) - self._min_load) / self._load_range
        base_noise = np.tanh(noise.exponential / 2)
        spike = noise.spike_size * (noise.spike_threshold < load.clip(0.001, 0.999))
        total_noise = base_noise + (1 - base_noise) * spike * load
        state = self._latent_fatigue
        state = np.where(state >= 1.2, np.minimum(5, 1.1 * state), 0.9 * state + total_noise / 3)
        self._latent_fatigue = state = np.where(load <= 0.05, load, state)
        saturated_noise = 1 / (1 + np.exp(-noise.saturation))
        amplification = np.where(state.max(0) == 5, saturated_noise, total_noise.max(0))
        base_fatigue = np.maximum(0, 30000 / (5 * velocity + 100) - 0.01 * gain**2)
        return base_fatigue * (1 + 2 * amplification) / 3

    def _update_phase(self, shift: np.ndarray) -> None:
        """Step the phase toward ±6 by the sign of `shift`, or toward 0 inside the safe zone."""
        is_safe, sign = abs(shift) <= _SAFE_ZONE_WIDTH / 2, np.sign(shift).astype(np.int64)
        has_crossed = ~is_safe & (sign != self._domain)
        domain = np.where(has_crossed, sign, self._domain)
        response = np.where(has_crossed, 1, self._response)
        phase = self._phase
        phase = phase + np.where(is_safe, -np.sign(phase), (phase != -6 * domain) * response * sign)
        is_at_limit = abs(phase) >= 6
        self._phase = np.where(is_at_limit, 12 * np.sign(phase) - phase, phase)
        is_reset = is_safe & (self._phase == 0)
        self._domain = np.where(is_reset, 1, domain)
        self._response = np.where(is_reset, 1, np.where(is_at_limit, -1, response))

    def _compute_miscalibration(self, shift: np.ndarray) -> np.ndarray:
        """Evaluate a biased double-well potential, rescaled to have its minimum at |shift| = ρ."""
        sine, root, magnitude = _SINES[self._phase + 6], _ROOTS[self._phase + 6], abs(shift)
        rho = np.maximum(abs(sine), _SAFE_ZONE_WIDTH)
        excess = (np.maximum(magnitude - rho, 0) / (2 - rho)) ** ((2 - rho) / (2 - root))
        radius = np.where(magnitude <= rho, magnitude * root / rho, root + (2 - root) * excess)
        square, bias = radius**2, _POTENTIAL_BIAS * sine * np.sign(shift) * radius
        return (square * (square - 2) - bias) / _POTENTIAL_SCALE


class IndustrialEnv(gymnasium.Env):
    def __init__(self, set_point: float = SET_POINT) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (FRAME_COUNT * FRAME_SIZE,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (3,))
        self._set_point = set_point

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._plants = Plants(np.array([self._set_point]), Noise.draw(self.np_random, 1))
        return self._plants.observations[0].copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        rewards = self._plants.step(np.reshape(action, (1, 3)), Noise.draw(self.np_random, 1))
        return self._plants.observations[0].copy(), float(rewards[0]), False, False, {}


gymnasium.register(ENV_ID, f"{__name__}:IndustrialEnv", max_episode_steps=100)
