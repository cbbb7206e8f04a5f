"""Roles, histories, step responses and limits of a plant's log."""

import json
import math

import numpy as np
import pytest
from fixtures import DEAD_TIME, GAIN, PLANT_SETTINGS, POLE, simulate_plant

import ebpo
from ebpo.cli import main
from ebpo.config.build import ConfigBuilder
from ebpo.data.audit import audit_dataset
from ebpo.data.expression import evaluate_expression
from ebpo.data.limits import evaluate_on_dataset
from ebpo.data.plant import identify_plant

LOG = simulate_plant()
UNDECLARED = {"data.columns.setpoints": [], "data.columns.disturbances": []}


def identify(log=LOG, **overrides):
    settings = PLANT_SETTINGS | {key.replace("__", "."): v for key, v in overrides.items()}
    config = ConfigBuilder(settings).build_shared().data
    return identify_plant(ebpo.load_dataset(log, settings), config)


def test_history_covers_the_dead_time_and_includes_past_actions():
    data, notices = identify()
    assert (data.frames, notices) == (4, [])
    rows = LOG[["level", "goal", "load", "valve"]].to_numpy()
    expected = [[*rows[100 - lag, :3], rows[99 - lag, 3]] for lag in range(4)]
    np.testing.assert_array_equal(data.observations[100], np.ravel(expected))
    assert data.observation_names[2:6] == ("load", "valve[t-1]", "level[t-1]", "goal[t-1]")
    assert (
        data.compute_fingerprint() == ebpo.load_dataset(LOG, PLANT_SETTINGS).compute_fingerprint()
    )


def test_nonlinear_markov_system_keeps_one_frame():
    rng, state, rows = np.random.default_rng(0), np.zeros(2), []
    for action in rng.uniform(-2, 2, 3000):
        rows.append([*state, action])
        speed = 0.9 * state[1] - 0.4 * np.sin(state[0]) + 0.1 * action + 0.01 * rng.normal()
        state = np.array([state[0] + 0.5 * speed, speed])
    log = LOG.assign(**dict(zip(["level", "load", "valve"], np.transpose(rows), strict=True)))
    data, _ = identify(
        log,
        data__columns__observations=["level", "load"],
        data__columns__reward="-level**2",
        **UNDECLARED,
    )
    assert (data.frames, data.past_actions, data.process.settling_time) == (1, False, None)


def test_inspect_reports_dead_time_settling_time_and_gain(tmp_path, capsys):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "c.yaml").write_text(json.dumps(PLANT_SETTINGS))
    arguments = ["inspect", str(tmp_path / "log.csv"), "--config", str(tmp_path / "c.yaml")]
    assert main([*arguments, "--json"]) == 0
    audit = json.loads(capsys.readouterr().out)
    [response] = audit["responses"]
    assert (response["dead_time"], audit["sample_period"], audit["warnings"]) == (DEAD_TIME, 10, [])
    assert response["gain"] == pytest.approx(GAIN, rel=0.03)
    assert response["settling_time"] == pytest.approx(DEAD_TIME + math.log(0.1, POLE), abs=1.5)
    assert main(arguments) == 0
    assert "valve → level" in capsys.readouterr().out


def test_excitation_is_measured_given_the_history():
    variations = [
        audit_dataset(identify(simulate_plant(dither=dither))[0]).actions[0].variation
        for dither in (0, 1)
    ]
    assert variations[0] < 0.01
    assert variations[1] == pytest.approx(1 / LOG["valve"].std(), rel=0.2)


def test_jump_warning_names_the_column_and_the_time():
    log = LOG.copy()
    log.loc[360, "level"] -= 30
    [warning] = audit_dataset(identify(log)[0]).warnings
    assert "level jumps in 2 transitions, first after 2026-03-02 00:59:50" in warning


def test_short_log_is_reported_as_too_short():
    audit = audit_dataset(identify(LOG[:110])[0])
    assert not audit.responses[0].is_identified
    assert any("short" in warning for warning in audit.warnings)


@pytest.mark.parametrize(
    ("name", "reward", "offset"),
    [
        ("goal", "-abs(level - goal)", 500),
        ("goal", "-abs(level)", 0),
        ("TIC1.SP", "-abs(level)", 500),
    ],
)
def test_undeclared_setpoint_is_detected(name, reward, offset):
    log = simulate_plant(lambda row: [row[1] / GAIN]).rename(columns={"goal": name})
    log[name] += offset
    data, [notice] = identify(
        log, data__columns__observations=["level", name], data__columns__reward=reward, **UNDECLARED
    )
    assert data.process.setpoints == (1,)
    assert repr(name) in notice


def test_alarm_flag_stays_an_output():
    log = LOG.assign(goal=LOG["level"].rolling(20, min_periods=1).mean() > 103)
    data, [notice] = identify(log, data__columns__reward="-abs(level) - goal", **UNDECLARED)
    assert data.process.exogenous == []
    assert "data.columns.setpoints" in notice


def test_observation_formula_is_computed_and_missing_roles_are_appended():
    settings = PLANT_SETTINGS | {"data.columns.observations": ["level", "level - goal"]}
    data = ebpo.load_dataset(LOG, settings)
    assert data.observation_names == ("level", "level - goal", "goal", "load")
    np.testing.assert_allclose(data.observations[:, 1], (LOG["level"] - LOG["goal"])[:-1])
    assert data.process.get_outputs(4) == [0]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.action_bounds.vlave", [0, 1], "did you mean 'valve'"),
        ("data.action_bounds.valve", [60, 40], "low <= high"),
        ("data.action_bounds.valve", [0, 1], "excludes the dataset's whole range"),
        ("data.rate_limits.valve", 0, "must be > 0"),
        ("data.rate_limits", 3, r"data.rate_limits.NAME"),
        ("data.constraints", ["level - 3"], "must be an inequality"),
        ("data.constraints", ["levle < 3"], "did you mean 'level'"),
        ("data.columns.disturbances", ["goal"], "in both"),
        ("data.columns.observations", ["level - prev(level)"], "only its own row"),
    ],
)
def test_invalid_setting_names_its_cause(key, value, message):
    with pytest.raises(ebpo.UserError, match=message):
        identify(**{key: value})


def test_stored_expression_cannot_access_attributes():
    with pytest.raises(ebpo.UserError, match="invalid expression"):
        evaluate_expression("now0.tofile('x')", {"now0": np.zeros(1)})


@pytest.mark.parametrize("name", ["hybrid_3s", "second_order_3s", "energy_balance_1s"])
def test_tclab_logs_are_too_short(name, reference_data):
    path = reference_data / f"tclab/{name}.csv"
    names = [name.strip() for name in path.read_text().splitlines()[0].split(",")]
    settings = {
        "data.columns.time": names[0],
        "data.columns.actions": names[1:3],
        "data.columns.observations": names[3:5],
        "data.columns.reward": f"-abs({names[3]} - 50)",
    }
    audit = audit_dataset(identify(path, **settings, **UNDECLARED)[0])
    assert any(warning.startswith("Too short") for warning in audit.warnings)
    assert all(item.gain > 0 for item in audit.responses if item.is_identified)


@pytest.mark.parametrize("name", ["distance_to_target", "duct_SP", "level - T_sp"])
def test_output_is_not_a_setpoint_because_of_its_name(name):
    log = LOG.assign(distance_to_target=LOG["level"], duct_SP=LOG["level"], T_sp=LOG["goal"])
    data, notices = identify(
        log, data__columns__observations=[name, "load"], data__columns__reward="-load", **UNDECLARED
    )
    assert (data.process.setpoints, notices) == ((), [])


def test_constraint_does_not_match_an_observation_formula_as_a_factor():
    data, _ = identify(
        data__columns__observations=["level", "level - goal"],
        data__constraints=["2*level - goal < 110", "2*`level - goal` < 10"],
    )
    level, goal = LOG[["level", "goal"]][1:].to_numpy().T
    actual = [evaluate_on_dataset(excess, data) > 0 for _, excess in data.process.constraints]
    np.testing.assert_array_equal(actual, [2 * level - goal > 110, 2 * (level - goal) > 10])


def test_two_level_action_is_on_off_with_a_notice_unless_it_has_limits():
    log = LOG.assign(valve=np.where(LOG["valve"] > 50, 60, 40))
    data, [notice] = identify(log)
    assert data.process.binary_actions == (0,)
    assert "data.rate_limits.valve" in notice
    for limits in ({"data.rate_limits.valve": 5}, {"data.action_bounds.valve": [40, 60]}):
        assert identify(log, **limits)[0].process.binary_actions == ()
