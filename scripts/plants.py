"""Two simulated plants in physical units, each with a noisy, suboptimal behavior policy.

As a plugin, this file registers them as tasks: `ebpo fit --plugin scripts/plants.py task=kettle`.
"""

import gymnasium
import numpy as np

from ebpo.envs.tasks import Task, register_task

STEPS = 100  # per episode


class Plant(gymnasium.Env):
    def __init__(self):
        shape = (len(self.initial_state_bounds[0]),)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, float)
        self.action_space = gymnasium.spaces.Box(*map(np.array, self.action_bounds), dtype=float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = self.np_random.uniform(*self.initial_state_bounds), 0
        return self.state, {}

    def step(self, action):
        self.state, reward = self.simulate_step(*self.state, *np.clip(action, *self.action_bounds))
        self.step_count += 1
        return self.state, reward, False, self.step_count == STEPS, {}


class Kettle(Plant):
    """Hold water at 335 K with a heating element that has thermal lag. The power is in watts."""

    initial_state_bounds = [300.0, 300.0], [350.0, 350.0]
    action_bounds = [0.0], [2000.0]

    def simulate_step(self, water, element, power):
        heat_flow = element - water
        water += 0.25 * heat_flow - 0.08 * (water - 293) + self.np_random.normal(0, 0.2)
        element += 0.008 * power - 0.5 * heat_flow
        return np.array([water, element]), -abs(water - 335)

    def sample_behavior_action(self, generator):
        """Proportional control whose bias is too low, so the water settles below the setpoint."""
        return 450 + 10 * (335 - self.state[:1]) + generator.normal(0, 450, 1)


class Tanks(Plant):
    """Hold two coupled tanks at 1,200 and 800 mm. The two pumps' flows are in m³/s."""

    initial_state_bounds = [500.0, 300.0], [1500.0, 1300.0]
    action_bounds = [0.0, 0.0], [0.004, 0.002]

    def simulate_step(self, upper, lower, upper_inflow, lower_inflow):
        transfer, sample_noise = 0.1 * (upper - lower), self.np_random.normal
        upper += 60_000 * upper_inflow - transfer - 2.5 * np.sqrt(upper) + sample_noise(0, 3)
        lower += 100_000 * lower_inflow + transfer - 5.0 * np.sqrt(lower) + sample_noise(0, 3)
        levels = np.maximum([upper, lower], 0.0)
        return levels, -1000 - np.hypot(upper - 1200, lower - 800)

    def sample_behavior_action(self, generator):
        """Low-gain proportional control around incorrect nominal flows."""
        flows = [0.0013, 0.0012] + 4e-7 * ([1200, 800] - self.state)
        return flows + generator.normal(0, [0.0009, 0.00045])


PLANTS = {"kettle": Kettle, "tanks": Tanks}


def generate_dataset(name, row_count, seed):
    """Return whole episodes of the behavior policy, as arrays under D4RL's key names."""
    plant, generator, transitions = PLANTS[name](), np.random.default_rng(seed), []
    while len(transitions) < row_count:
        observation, truncated = plant.reset(seed=int(generator.integers(2**31)))[0], False
        while not truncated:
            action = np.clip(plant.sample_behavior_action(generator), *plant.action_bounds)
            next_observation, reward, _, truncated, _ = plant.step(action)
            transitions.append((observation, action, reward, next_observation, truncated))
            observation = next_observation
    array_names = "observations", "actions", "rewards", "next_observations", "timeouts"
    return dict(zip(array_names, map(np.array, zip(*transitions, strict=True)), strict=True))


for plant_name, plant_class in PLANTS.items():
    register_task(Task(plant_name, plant_class))
