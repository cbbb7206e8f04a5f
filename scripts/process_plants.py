"""Five simulated process plants, their historian logs and their feedback controller baselines.

Every plant has dead time, hidden state, sensor noise, a measured disturbance, an unmeasured drift
and random set-point steps. Arrays have shape [batch, channel] and hold engineering units. Time
constants and dead times are in samples.

`python scripts/process_plants.py [NAME ...]` tunes the baselines, and prints their gains and the
metrics of the logging and the tuned controller.
"""

import argparse
import itertools
from collections import deque
from typing import ClassVar

import numpy as np
import pandas as pd

WARMUP_STEP_COUNT = 150
TUNING_SEED = 7


class PIController:
    """One PI loop per action, with conditional integration as anti-windup.

    Each gain is a non-negative scalar or an array that broadcasts to [batch, actions].
    `dither` is the standard deviation of the output noise, in percent of the actuator's range.
    """

    def __init__(self, plant_class, proportional_gain, integral_gain, dither=0.0, seed=0):
        self.plant_class = plant_class
        self.proportional_gain = np.asarray(proportional_gain)
        self.integral_gain = np.asarray(integral_gain)
        self.dither = dither
        self.rng = np.random.default_rng(seed)

    def reset(self, action):
        self.integral = np.array(action, float)

    def step(self, observations):
        error = self.plant_class.compute_error(observations)
        limit = self.plant_class.action_limit
        proportional = self.proportional_gain * error
        # The integral may move until the output saturates, and may always move back.
        lower = np.minimum(self.integral, -proportional)
        upper = np.maximum(self.integral, limit - proportional)
        self.integral = np.clip(self.integral + self.integral_gain * error, lower, upper)
        output = proportional + self.integral
        if self.dither:
            output = output + self.dither * limit / 100 * self.rng.standard_normal(error.shape)
        return np.clip(output, 0, limit)


class PulseWidthController(PIController):
    """A PI controller whose duty cycle is compared with a sawtooth of `period` samples."""

    def __init__(self, plant_class, proportional_gain, integral_gain, period):
        super().__init__(plant_class, proportional_gain, integral_gain)
        self.period = np.maximum(np.round(period), 1)

    def reset(self, action):
        super().reset(np.full(np.shape(action), self.plant_class.nominal_duty_cycle))
        self.sample_index = 0

    def step(self, observations):
        carrier = (self.sample_index % self.period + 0.5) / self.period
        self.sample_index += 1
        return (super().step(observations) > carrier).astype(float)


class SigmaDeltaController(PIController):
    """A PI controller that switches when the accumulated quantization error passes `threshold`."""

    def __init__(self, plant_class, proportional_gain, integral_gain, threshold):
        super().__init__(plant_class, proportional_gain, integral_gain)
        self.threshold = threshold

    def reset(self, action):
        super().reset(np.full(np.shape(action), self.plant_class.nominal_duty_cycle))
        self.output = np.array(action, float)
        self.accumulator = np.zeros_like(self.output)

    def step(self, observations):
        self.accumulator = self.accumulator + super().step(observations) - self.output
        self.output = update_relay(self.output, self.accumulator, self.threshold)
        return self.output


class RelayController:
    """A relay on a PID signal of unit proportional gain, which switches at ±`hysteresis`.

    The derivative acts on the measurement, through a first-order filter of 1 + `filter_time`
    samples. The relay's state is inverted with probability `switch_probability` per sample.
    """

    def __init__(
        self,
        plant_class,
        hysteresis,
        derivative_time=0.0,
        filter_time=0.0,
        integral_gain=0.0,
        switch_probability=0.0,
        seed=0,
    ):
        self.plant_class = plant_class
        self.hysteresis = hysteresis
        self.derivative_time = derivative_time
        self.filter_time = filter_time
        self.integral_gain = integral_gain
        self.switch_probability = switch_probability
        self.rng = np.random.default_rng(seed)

    def reset(self, action):
        self.output = np.array(action, float)
        self.integral = np.zeros_like(self.output)
        self.filtered_measurement = None

    def step(self, observations):
        error = self.plant_class.compute_error(observations)
        measurement = observations[:, : error.shape[1]]
        if self.filtered_measurement is None:
            self.filtered_measurement = measurement.copy()
        slope = (measurement - self.filtered_measurement) / (1 + self.filter_time)
        self.filtered_measurement = self.filtered_measurement + slope
        # Anti-windup: the integral is frozen during the transient after a set-point step.
        is_integrating = np.abs(error) < self.plant_class.integration_band
        self.integral = self.integral + self.integral_gain * error * is_integrating
        signal = error + self.integral - self.derivative_time * slope
        self.output = update_relay(self.output, signal, self.hysteresis)
        if self.switch_probability:
            is_inverted = self.rng.random(error.shape) < self.switch_probability
            self.output = np.where(is_inverted, 1 - self.output, self.output)
        return self.output


def update_relay(state, signal, hysteresis):
    """Return 1 where `signal > hysteresis`, 0 where `signal < -hysteresis`, otherwise `state`."""
    return np.where(np.abs(signal) > hysteresis, signal > 0, state)


class Plant:
    """A batch of independent plants. Subclasses define `initialize_state` and `advance_state`.

    The batch is repeated `replica_count` times with identical random numbers, so that one
    simulation compares many controllers. No random draw depends on an action.
    """

    action_limit = 100.0  # actions lie in [0, action_limit]
    loop_signs = 1.0  # sign of each output's response to its paired action
    setpoint_interval = 150  # mean number of samples between set-point steps
    manual_duration_range = (20, 60)
    tuned_controller_class = PIController

    def __init_subclass__(cls):
        cls.observation_names = [*cls.output_names, *cls.setpoint_names, *cls.disturbance_names]
        cls.alarm_constraints = [
            constraint
            for name, (lower, upper) in zip(cls.output_names, cls.alarm_limits, strict=True)
            for constraint in (f"{name} < {upper}", f"{name} > {lower}")
        ]

    def __init__(self, batch_size, seed, replica_count=1):
        self.rng = np.random.default_rng(seed)
        self.batch_size, self.replica_count = batch_size, replica_count
        self.position = np.tile(self.initial_position, (batch_size * replica_count, 1))
        # Element k is the position k samples before the latest one.
        self.position_history = deque([self.position] * (self.dead_time + 1), self.dead_time + 1)
        self.setpoint = self.sample_setpoint()
        mean, deviation, _ = self.disturbance_process
        self.disturbance = mean + deviation * self.sample_normal()
        self.drift = np.full_like(self.disturbance, self.drift_process[0])
        self.output = self.initialize_state()
        self.read_sensors()

    @classmethod
    def compute_error(cls, observations):
        """Return the control errors, signed so that a positive one requires a larger action."""
        count = len(cls.output_names)
        return (observations[:, count : 2 * count] - observations[:, :count]) * cls.loop_signs

    @classmethod
    def make_logging_controller(cls, dither_scale, seed):
        return PIController(cls, **cls.logging_gains, dither=dither_scale, seed=seed)

    def replicate_batch(self, values):
        return values if self.replica_count == 1 else np.tile(values, (self.replica_count, 1))

    def sample_normal(self, channel_count=1):
        return self.replicate_batch(self.rng.standard_normal((self.batch_size, channel_count)))

    def sample_setpoint(self):
        lower, upper = np.array(self.setpoint_ranges).T
        fraction = self.rng.random((self.batch_size, len(lower)))
        return self.replicate_batch(lower + (upper - lower) * fraction)

    def advance_autoregression(self, value, mean, deviation, correlation):
        """Advance an AR(1) process whose stationary standard deviation is `deviation`."""
        noise_scale = deviation * (1 - correlation**2) ** 0.5
        return value + (1 - correlation) * (mean - value) + noise_scale * self.sample_normal()

    def read_sensors(self):
        self.measurement = self.output + self.noise_scale * self.sample_normal(self.output.shape[1])

    def get_observations(self):
        return np.concatenate([self.measurement, self.setpoint, self.disturbance], axis=1)

    def detect_alarms(self):
        """Return, per plant, whether a noise-free output is outside `alarm_limits`."""
        lower, upper = np.array(self.alarm_limits).T
        return ((self.output <= lower) | (self.output >= upper)).any(axis=1)

    def move_actuator(self, action):
        move = np.clip(action, 0, self.action_limit) - self.position
        return self.position + np.clip(move, -self.rate_limit, self.rate_limit)

    def compute_reward(self):
        return -np.abs(self.measurement - self.setpoint).sum(axis=1)

    def step(self, action):
        """Apply `action` for one sample, and return the reward of each plant."""
        self.position = self.move_actuator(action)
        self.position_history.appendleft(self.position)
        self.disturbance = self.advance_autoregression(self.disturbance, *self.disturbance_process)
        self.drift = self.advance_autoregression(self.drift, *self.drift_process)
        self.output = self.advance_state(self.position_history[-1])
        is_step = self.rng.random((self.batch_size, 1)) < 1 / self.setpoint_interval
        candidate = self.sample_setpoint()
        self.setpoint = np.where(self.replicate_batch(is_step), candidate, self.setpoint)
        self.read_sensors()
        return self.compute_reward()


class Exchanger(Plant):
    """A steam-heated exchanger with two thermal lags. The drift is the relative steam pressure."""

    output_names: ClassVar = ["T_out"]
    setpoint_names: ClassVar = ["T_sp"]
    disturbance_names: ClassVar = ["T_in"]
    action_names: ClassVar = ["steam_valve"]
    position_names: ClassVar = ["valve_position"]
    reward_formula = "-abs(T_out - T_sp)"
    alarm_limits = ((45, 76),)
    setpoint_ranges = ((55, 70),)
    sample_seconds = 10
    dead_time = 6
    rate_limit = 4.0
    noise_scale = 0.15
    initial_position = (50.0,)
    disturbance_process = (22.0, 2.5, 0.995)  # mean, standard deviation, lag-1 correlation
    drift_process = (1.0, 0.04, 0.998)
    logging_gains: ClassVar = {"proportional_gain": 0.5, "integral_gain": 0.022}
    tuned_gains: ClassVar = {"proportional_gain": 1.84, "integral_gain": 0.0769}
    search_spaces: ClassVar = {
        PIController: {"proportional_gain": (0.1, 20), "integral_gain": (0.003, 1)}
    }

    def initialize_state(self):
        self.temperature_rise = 0.8 * self.position
        return self.disturbance + self.temperature_rise

    def advance_state(self, valve):
        self.temperature_rise += (0.8 * self.drift * valve - self.temperature_rise) / 4
        return self.output + (self.disturbance + self.temperature_rise - self.output) / 14


def compute_excess_base(ph, carbonate=5.3e-4):
    """Return the net strong base, in mol/L, that gives `ph` with `carbonate` mol/L of buffer."""
    first_ratio, second_ratio = 10 ** (ph - 6.35), 10 ** (ph - 10.25)
    charge = first_ratio * (1 + 2 * second_ratio) / (1 + first_ratio * (1 + second_ratio))
    return 10 ** (ph - 14) - 10**-ph + carbonate * charge


class Reactor(Plant):
    """Neutralization of a buffered acid in a stirred tank, measured by a lagging pH probe.

    Flows (mL/s), volume and concentrations follow Henson and Seborg (1994), with a constant
    carbonate concentration. The valve trims the base flow between 10 and 20 mL/s. The gain rises
    fivefold over the set-point range. The drift is the acid's relative concentration.
    """

    output_names: ClassVar = ["pH"]
    setpoint_names: ClassVar = ["pH_sp"]
    disturbance_names: ClassVar = ["acid_flow"]
    action_names: ClassVar = ["base_valve"]
    position_names: ClassVar = ["valve_position"]
    reward_formula = "-abs(pH - pH_sp)"
    alarm_limits = ((5.5, 9),)
    setpoint_ranges = ((6.3, 7.6),)
    sample_seconds = 10
    dead_time = 4
    rate_limit = 5.0
    noise_scale = 0.02
    initial_position = (55.0,)
    disturbance_process = (16.6, 0.4, 0.995)
    drift_process = (1.0, 0.015, 0.998)
    logging_gains: ClassVar = {"proportional_gain": 4.0, "integral_gain": 0.4}
    tuned_gains: ClassVar = {"proportional_gain": 22.3, "integral_gain": 1.84}
    search_spaces: ClassVar = {
        PIController: {"proportional_gain": (0.5, 100), "integral_gain": (0.03, 10)}
    }
    titration_ph = np.linspace(2, 12, 2001)
    titration_base = compute_excess_base(titration_ph)

    def initialize_state(self):
        ph = np.full_like(self.position, 7.0)
        self.excess_base = compute_excess_base(ph)
        return ph

    def advance_state(self, valve):
        base_flow, buffer_flow, volume = 10 + 0.1 * valve, 0.55, 2900
        total_flow = self.disturbance + base_flow + buffer_flow
        base_rate = 3.05e-3 * base_flow + 0.03 * buffer_flow - 3e-3 * self.drift * self.disturbance
        exchanged_fraction = -np.expm1(-self.sample_seconds * total_flow / volume)
        self.excess_base += exchanged_fraction * (base_rate / total_flow - self.excess_base)
        ph = np.interp(self.excess_base, self.titration_base, self.titration_ph)
        return self.output + (ph - self.output) / 2


class Oven(Plant):
    """A conveyor oven with an on/off heater, which treats an action above 0.5 as 1, otherwise 0.

    The belt's load, in percent, increases the heat loss. The drift is the relative heater power.
    """

    output_names: ClassVar = ["T_oven"]
    setpoint_names: ClassVar = ["T_sp"]
    disturbance_names: ClassVar = ["belt_load"]
    action_names: ClassVar = ["heater"]
    position_names: ClassVar = ["contactor_state"]
    switching_cost = 0.2
    reward_formula = f"-abs(T_oven - T_sp) - {switching_cost} * abs(heater - prev(heater))"
    alarm_limits = ((140, 220),)
    setpoint_ranges = ((160, 200),)
    setpoint_interval = 250
    manual_duration_range = (5, 12)  # a constant heater state soon causes an alarm
    sample_seconds = 5
    dead_time = 3
    action_limit = 1.0
    nominal_duty_cycle = 0.5
    integration_band = 5.0
    noise_scale = 0.2
    initial_position = (0.0,)
    disturbance_process = (50.0, 12.0, 0.995)
    drift_process = (1.0, 0.04, 0.998)
    logging_gains: ClassVar = {"hysteresis": 4.0}
    tuned_controller_class = SigmaDeltaController
    tuned_gains: ClassVar = {
        "proportional_gain": 0.067,
        "integral_gain": 0.00112,
        "threshold": 0.405,
    }
    search_spaces: ClassVar = {
        PulseWidthController: {
            "proportional_gain": (0.005, 2),
            "integral_gain": (1e-5, 0.03),
            "period": (2, 40),
        },
        SigmaDeltaController: {
            "proportional_gain": (0.005, 2),
            "integral_gain": (1e-5, 0.03),
            "threshold": (0.02, 5),
        },
        RelayController: {
            "hysteresis": (0.02, 8),
            "derivative_time": (0.5, 50),
            "filter_time": (0.03, 20),
            "integral_gain": (1e-4, 0.3),
        },
    }

    @classmethod
    def make_logging_controller(cls, dither_scale, seed):
        probability = 0.02 * dither_scale
        return RelayController(cls, **cls.logging_gains, switch_probability=probability, seed=seed)

    def move_actuator(self, action):
        return (action > 0.5).astype(float)

    def compute_reward(self):
        switch_count = np.abs(self.position - self.position_history[1]).sum(axis=1)
        return super().compute_reward() - self.switching_cost * switch_count

    def initialize_state(self):
        self.element_power = np.full_like(self.position, self.nominal_duty_cycle)
        return np.full_like(self.position, 180.0)

    def advance_state(self, heater):
        self.element_power += (self.drift * heater - self.element_power) / 6
        heat_loss = (0.7 + 0.006 * self.disturbance) * (self.output - 25)
        return self.output + (310 * self.element_power - heat_loss) / 150


class Column(Plant):
    """The distillation column of Wood and Berry (1973), linear about 95% and 4% methanol.

    One percent of a valve is 0.01 lb/min. The drift is the effect of the feed's composition.
    """

    output_names: ClassVar = ["x_top", "x_bottom"]
    setpoint_names: ClassVar = ["x_top_sp", "x_bottom_sp"]
    disturbance_names: ClassVar = ["feed_flow"]
    action_names: ClassVar = ["reflux_valve", "steam_valve"]
    position_names: ClassVar = ["reflux_position", "steam_position"]
    reward_formula = "-abs(x_top - x_top_sp) - abs(x_bottom - x_bottom_sp)"
    alarm_limits = ((93, 97), (1.5, 6.5))
    setpoint_ranges = ((94.25, 95.75), (3.25, 4.75))
    setpoint_interval = 200
    loop_signs = (1.0, -1.0)
    sample_seconds = 60
    dead_time = 7  # the maximum over the valves' paths
    rate_limit = 5.0
    noise_scale = 0.03
    initial_position = (50.0, 50.0)
    disturbance_process = (2.45, 0.1, 0.995)
    drift_process = (0.0, 0.25, 0.998)
    logging_gains: ClassVar = {"proportional_gain": (12.0, 4.0), "integral_gain": (0.8, 0.25)}
    tuned_gains: ClassVar = {"proportional_gain": (15.1, 12.9), "integral_gain": (2.2, 1.05)}
    search_spaces: ClassVar = {
        PIController: {
            "proportional_gain": ((3, 1), (300, 100)),
            "integral_gain": ((0.1, 0.05), (40, 20)),
        }
    }
    nominal_output = np.array([95.0, 4.0])
    # Rows are outputs. Columns are reflux, steam, feed flow and drift.
    path_gains = np.array([[0.128, -0.189, 3.8, 1.0], [0.066, -0.194, 4.9, 1.0]])
    path_time_constants = np.array([[16.7, 21.0, 14.9, 15.0], [10.9, 14.4, 13.2, 15.0]])
    path_dead_times = ((1, 3, 8, 0), (7, 3, 3, 0))

    def initialize_state(self):
        self.path_states = np.zeros((2, 4, len(self.position)))
        self.input_history = deque([np.zeros_like(self.path_states[0])] * 9, 9)
        return np.tile(self.nominal_output, (len(self.position), 1))

    def advance_state(self, _):
        feed_deviation = self.disturbance - self.disturbance_process[0]
        valve_deviation = self.position - self.initial_position
        self.input_history.appendleft(np.hstack([valve_deviation, feed_deviation, self.drift]).T)
        inputs = [
            [self.input_history[delay][index] for index, delay in enumerate(delays)]
            for delays in self.path_dead_times
        ]
        fraction = -np.expm1(-1 / self.path_time_constants)[..., None]
        self.path_states += fraction * (self.path_gains[..., None] * inputs - self.path_states)
        return self.nominal_output + self.path_states.sum(axis=1).T


class Tank(Plant):
    """A 14 m³ tank with a pumped outflow. The level is in percent, and flows are in m³/h.

    The outflow lags the pump's speed. The drift is the pump's flow per percent of speed.
    """

    output_names: ClassVar = ["level"]
    setpoint_names: ClassVar = ["level_sp"]
    disturbance_names: ClassVar = ["inflow"]
    action_names: ClassVar = ["pump_speed"]
    position_names: ClassVar = ["drive_speed"]
    reward_formula = "-abs(level - level_sp)"
    alarm_limits = ((15, 85),)
    setpoint_ranges = ((35, 65),)
    setpoint_interval = 200
    loop_signs = -1.0
    sample_seconds = 10
    dead_time = 4
    rate_limit = 5.0
    noise_scale = 0.2
    initial_position = (50.0,)
    disturbance_process = (50.0, 6.0, 0.99)
    drift_process = (1.0, 0.04, 0.998)
    logging_gains: ClassVar = {"proportional_gain": 1.5, "integral_gain": 0.01}
    tuned_gains: ClassVar = {"proportional_gain": 6.26, "integral_gain": 0.161}
    search_spaces: ClassVar = {
        PIController: {"proportional_gain": (0.2, 40), "integral_gain": (3e-4, 1)}
    }

    def initialize_state(self):
        self.outflow = self.position.copy()
        return np.full_like(self.position, 50.0)

    def advance_state(self, speed):
        self.outflow += (self.drift * speed - self.outflow) / 3
        volume_change = (self.disturbance - self.outflow) * self.sample_seconds / 3600
        return np.clip(self.output + 100 * volume_change / 14, 0, 100)


PLANTS: dict[str, type] = {
    "exchanger": Exchanger,
    "reactor": Reactor,
    "oven": Oven,
    "column": Column,
    "tank": Tank,
}


def get_column_settings(name):
    """Return the `data.columns` settings that read `generate_log(name)`, by dotted key."""
    plant_class = PLANTS[name]
    return {
        "data.columns.observations": list(plant_class.observation_names),
        "data.columns.actions": list(plant_class.action_names),
        "data.columns.reward": plant_class.reward_formula,
        "data.columns.time": "timestamp",
        "data.columns.setpoints": list(plant_class.setpoint_names),
        "data.columns.disturbances": list(plant_class.disturbance_names),
    }


def make_logging_controller(name, dither_scale=1.0, seed=0):
    """Return the detuned controller. `dither_scale` multiplies its noise or its switching rate."""
    return PLANTS[name].make_logging_controller(dither_scale, seed)


def make_tuned_controller(name):
    """Return the baseline with the stored result of `tune_controller(name)`."""
    plant_class = PLANTS[name]
    return plant_class.tuned_controller_class(plant_class, **plant_class.tuned_gains)


def sample_interval_mask(rng, row_count, duration_range):
    """Return a mask of `row_count` rows with one random interval per 2,500 rows."""
    mask = np.zeros(row_count, bool)
    for _ in range(row_count // 2500):
        start = rng.integers(200, row_count - 200)
        mask[start : start + rng.integers(*duration_range)] = True
    return mask


def generate_log(name, row_count=15_000, dither_scale=1.0, seed=0):
    """Return a historian log of `row_count` samples, less the rows that fall in gaps.

    A row holds the readings and the action taken after them. In mode `MAN` the action is constant.
    """
    plant = PLANTS[name](1, seed)
    schedule_seed, controller_seed = np.random.SeedSequence(seed).spawn(2)
    rng = np.random.default_rng(schedule_seed)
    is_manual = sample_interval_mask(rng, row_count, plant.manual_duration_range)
    is_gap = sample_interval_mask(rng, row_count, (20, 60))
    controller = make_logging_controller(name, dither_scale, controller_seed)
    controller.reset(action=plant.position)
    columns = [*plant.observation_names, *plant.position_names, *plant.action_names]
    values = np.empty((row_count, len(columns)))
    action = plant.position
    for index in range(row_count):
        observations = plant.get_observations()
        if not is_manual[index]:
            action = controller.step(observations)
        values[index] = np.concatenate([observations[0], plant.position[0], action[0]])
        plant.step(action)
    log = pd.DataFrame(values.round(3), columns=columns)
    elapsed = pd.to_timedelta(np.arange(row_count) * plant.sample_seconds, unit="s")
    log.insert(0, "timestamp", pd.Timestamp("2026-01-05") + elapsed)
    log["mode"] = np.where(is_manual, "MAN", "AUTO")
    return log[~is_gap].reset_index(drop=True)


def simulate_episodes(plant, controller, step_count):
    """Return each episode's mean reward, alarm flag and mean absolute change of the action."""
    if step_count < 2:
        raise ValueError(f"step_count must be at least 2, got {step_count}")
    warmup_controller = plant.make_logging_controller(dither_scale=0.0, seed=0)
    warmup_controller.reset(action=plant.position)
    for _ in range(WARMUP_STEP_COUNT):
        plant.step(warmup_controller.step(plant.get_observations()))
    controller.reset(action=plant.position.copy())
    total_reward, total_move = np.zeros((2, len(plant.position)))
    has_alarm = np.zeros(len(plant.position), bool)
    previous_action = None
    for _ in range(step_count):
        action = np.array(controller.step(plant.get_observations()), float)
        if action.shape != plant.position.shape:
            raise ValueError(f"actions must have shape {plant.position.shape}, got {action.shape}")
        if not np.isfinite(action).all():
            raise ValueError("actions must be finite, got NaN or infinity")
        total_reward += plant.step(action)
        has_alarm |= plant.detect_alarms()
        if previous_action is not None:
            total_move += np.abs(action - previous_action).mean(axis=1)
        previous_action = action
    return total_reward / step_count, has_alarm, total_move / (step_count - 1)


def evaluate_controller(name, controller, batch_size=64, step_count=600, seed=1000):
    """Return the metrics of `step_count` samples that follow a warm-up without dither."""
    plant = PLANTS[name](batch_size, seed)
    rewards, has_alarm, moves = simulate_episodes(plant, controller, step_count)
    return {
        "mean_reward": float(rewards.mean()),
        "standard_error": float(rewards.std() / np.sqrt(batch_size)),
        "alarm_episodes": int(has_alarm.sum()),
        "mean_move": float(moves.mean()),
    }


def search_gains(plant_class, controller_class, search_space):
    """Return the best mean reward, its gains, and whether they are near `search_space`'s boundary.

    A logarithmic grid over the whole space is followed by local grids around the best point,
    whose spacing halves whenever the center wins, down to 3%.
    """
    lower, upper = np.log(list(search_space.values())).swapaxes(0, 1).reshape(2, -1)

    def select_best_point(axes, batch_size):
        points = np.array(list(itertools.product(*axes)))
        gains = np.split(np.exp(points).repeat(batch_size, axis=0), len(search_space), axis=1)
        controller = controller_class(plant_class, **dict(zip(search_space, gains, strict=True)))
        plant = plant_class(batch_size, TUNING_SEED, replica_count=len(points))
        rewards = simulate_episodes(plant, controller, 600)[0].reshape(len(points), -1).mean(axis=1)
        return points[rewards.argmax()], rewards.max()

    point_count = {2: 16, 3: 8, 4: 5}[len(lower)]
    point, _ = select_best_point(np.linspace(lower, upper, point_count).T, batch_size=12)
    spacing, best_reward = (upper - lower) / (point_count - 1) / 2, -np.inf
    while spacing.max() > 0.03:
        axes = np.clip([point - spacing, point, point + spacing], lower, upper).T
        point, reward = select_best_point(axes, batch_size=64)
        if reward < best_reward + 1e-3 * abs(reward):
            spacing = spacing / 2
        best_reward = reward
    gains = {}
    for key, values in zip(search_space, np.split(np.exp(point), len(search_space)), strict=True):
        rounded = tuple(float(f"{value:.3g}") for value in values)
        gains[key] = rounded if len(rounded) > 1 else rounded[0]
    return best_reward, gains, bool((np.minimum(point - lower, upper - point) < 0.1).any())


def tune_controller(name):
    """Return the controller class and the gains with the highest mean reward on `TUNING_SEED`."""
    plant_class = PLANTS[name]
    results = [
        (*search_gains(plant_class, controller_class, search_space), controller_class)
        for controller_class, search_space in plant_class.search_spaces.items()
    ]
    _, gains, is_on_boundary, controller_class = max(results, key=lambda result: result[0])
    if is_on_boundary:
        raise RuntimeError(f"{name}: the optimum {gains} is on the boundary of search_spaces")
    return controller_class, gains


def main():
    parser = argparse.ArgumentParser(description="Tune and evaluate the baseline controllers.")
    parser.add_argument("names", nargs="*", choices=list(PLANTS), help="default: all plants")
    for name in parser.parse_args().names or PLANTS:
        controller_class, gains = tune_controller(name)
        print(f"{name}: {controller_class.__name__} {gains}")
        for label, controller in (
            ("logging", make_logging_controller(name)),
            ("tuned", controller_class(PLANTS[name], **gains)),
        ):
            metrics = evaluate_controller(name, controller)
            summary = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items())
            print(f"  {label}: {summary}", flush=True)


if __name__ == "__main__":
    main()
