"""The process benchmark, compared with analytic values and with ebpo's reading of its logs."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ebpo.sources import load_dataset

benchmark = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[1] / "scripts/process_plants.py")
)
parametrize_plants = pytest.mark.parametrize("name", benchmark.PLANTS)


class ConstantController:
    def __init__(self, value):
        self.value = value

    def reset(self, action):
        self.action = np.full_like(action, self.value)

    def step(self, observations):
        return self.action


def compute_step_response(name, action_index=0, step_count=300):
    """Return the outputs' response to a unit step of one action, at the nominal drift."""
    plant = benchmark.PLANTS[name](1, seed=0, replica_count=2)
    plant.drift_process = (plant.drift_process[0], 0.0, 0.0)
    action = plant.position.copy()
    action[1, action_index] += 1
    response = []
    for _ in range(step_count):
        plant.step(action)
        response.append(plant.output[1] - plant.output[0])
    return np.array(response)


@pytest.mark.parametrize(
    ("name", "action_index", "expected_gains", "expected_dead_times"),
    [
        ("exchanger", 0, [0.8], [6]),
        ("column", 0, [0.128, 0.066], [1, 7]),
        ("column", 1, [-0.189, -0.194], [3, 3]),
    ],
)
def test_steady_state_gain_and_dead_time(name, action_index, expected_gains, expected_dead_times):
    response = compute_step_response(name, action_index)
    assert response[-1] == pytest.approx(expected_gains, rel=1e-4)
    assert (response != 0).argmax(axis=0).tolist() == expected_dead_times


def test_tank_integrates_the_flow_difference():
    response = compute_step_response("tank", step_count=60)[:, 0]
    # 1 m³/h for 10 s is 1/360 m³, out of 14 m³.
    assert response[-1] - response[-2] == pytest.approx(-100 / 360 / 14)


def test_reactor_gain_varies_at_least_fourfold_over_the_setpoint_range():
    ph = np.array(benchmark.PLANTS["reactor"].setpoint_ranges[0])
    capacity = (benchmark.compute_excess_base(ph + 1e-4) - benchmark.compute_excess_base(ph)) / 1e-4
    # Van Slyke's buffer capacity is ln(10) * C / 4 near pKa.
    assert capacity[0] == pytest.approx(np.log(10) * 5.3e-4 / 4, rel=0.01)
    assert capacity[0] > 4 * capacity[1]


@parametrize_plants
def test_simulator_reward_equals_the_formula_over_the_log(name):
    log = benchmark.generate_log(name, row_count=400, seed=3)
    dataset = load_dataset(log, benchmark.get_column_settings(name))
    plant = benchmark.PLANTS[name](1, seed=3)
    rewards = [plant.step(action[None])[0] for action in log[plant.action_names].to_numpy()]
    # The first row has no previous action.
    np.testing.assert_allclose(np.ravel(dataset.rewards)[1:], rewards[1:-1], atol=3e-3)


def test_oven_log_has_binary_actions_gaps_and_manual_intervals():
    log = benchmark.generate_log("oven", row_count=5000)
    assert set(log["heater"]) == {0, 1}
    assert log["timestamp"].diff().dt.total_seconds().gt(5).sum() == 2
    assert set(log["mode"]) == {"AUTO", "MAN"}
    assert (log["heater"].diff()[log["mode"] == "MAN"] == 0).all()


@parametrize_plants
def test_setpoints_disturbances_and_noise_are_independent_of_actions(name):
    trajectories = []
    for value in (0.0, 100.0):
        plant = benchmark.PLANTS[name](8, seed=0)
        for _ in range(200):
            plant.step(np.full_like(plant.position, value))
        noise = plant.measurement - plant.output
        trajectories.append(np.hstack([plant.setpoint, plant.disturbance, plant.drift, noise]))
    np.testing.assert_allclose(*trajectories, atol=1e-9)


@parametrize_plants
def test_tuned_controller_outperforms_logging_controller_without_alarms(name):
    logging_metrics = benchmark.evaluate_controller(name, benchmark.make_logging_controller(name))
    tuned_metrics = benchmark.evaluate_controller(name, benchmark.make_tuned_controller(name))
    assert tuned_metrics["mean_reward"] > logging_metrics["mean_reward"]
    assert logging_metrics["alarm_episodes"] == tuned_metrics["alarm_episodes"] == 0


@parametrize_plants
def test_saturated_actuator_causes_alarms(name):
    metrics = benchmark.evaluate_controller(name, ConstantController(0.0), batch_size=4)
    assert metrics["alarm_episodes"] == 4
    assert metrics["mean_move"] == 0


def test_non_finite_actions_are_rejected():
    with pytest.raises(ValueError, match="actions must be finite"):
        benchmark.evaluate_controller("tank", ConstantController(np.nan), batch_size=2)
