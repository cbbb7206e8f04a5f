"""Sentinel codes and gross outliers are rejected or dropped, and rare real values are kept."""

import numpy as np
import pandas as pd
import pytest

from ebpo import UserError, load_dataset

ROW_COUNT = 1000
RNG = np.random.default_rng(0)
HEATER, NOISE = RNG.uniform(0, 100, ROW_COUNT), RNG.normal(0, 1, ROW_COUNT)
ZEROS = np.zeros(ROW_COUNT)
COLUMNS = {"data.columns": {"observations": ["x"], "actions": ["u"], "reward": "r"}}
KEYS = {"x": "observations", "u": "actions", "r": "rewards"}


def replace_rows(column, rows, values):
    column = column.copy()
    column[rows] = values
    return column


def make_frame(**columns):
    return pd.DataFrame({"x": np.arange(ROW_COUNT), "u": HEATER, "r": NOISE} | columns)


def make_arrays(**columns):
    frame = make_frame(**columns)
    arrays = {key: frame[name].to_numpy(np.float32) for name, key in KEYS.items()}
    return arrays | {"timeouts": np.arange(ROW_COUNT) % 100 == 99}


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize(
    ("column", "rows", "values"),
    [
        (HEATER, [310], -9999),
        (HEATER, [310, 520, 730], [9999, -999.9, 1e30]),
        (HEATER, range(310, 950), 32767),
        (HEATER, range(310, 320), -7777777),
        (2400 + 200 * NOISE, [310], 9999),
        (1e7 + NOISE, [310], -9999),
        (ZEROS, [310], -9999),
        (ZEROS, range(310, 950), 1e30),
        (ZEROS + 50, [310], 1e6),
        (HEATER * (NOISE > 1), [310], 32767),
    ],
)
def test_outliers_are_reported_by_row_and_column(name, column, rows, values):
    columns = {name: replace_rows(column, rows, values)}
    with pytest.raises(UserError, match=rf"row 310, column '{name}': .*allow_outliers={name}$"):
        load_dataset(make_frame(**columns), COLUMNS)
    with pytest.raises(UserError, match=rf"row 310, column 0 of {KEYS[name]}: "):
        load_dataset(make_arrays(**columns))
    assert len(load_dataset(make_frame(**columns), COLUMNS | {"data.allow_outliers": name})) == 999
    assert len(load_dataset(make_arrays(**columns), {"data.allow_outliers": KEYS[name]})) == 990


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("r", replace_rows(ZEROS, [310], 1e6)),
        ("r", replace_rows(-1e-3 * NOISE**2, [310, 520], 1000)),
        ("r", replace_rows(ZEROS + 1, [310], -99)),
        ("u", replace_rows(ZEROS, [310], 20_000)),
        ("u", replace_rows(0.01 * NOISE, range(310, 315), 1500)),
        ("u", replace_rows(0.01 * NOISE, range(310, 315), 20_000 + HEATER[:5])),
        ("x", replace_rows(ZEROS, [310], 1)),
        ("x", replace_rows(ZEROS + 20, range(995, 1000), 800)),
        ("x", replace_rows(3000 + NOISE, [0], 0)),
        ("x", replace_rows(NOISE, [0], 900)),
        ("x", replace_rows(1013 + NOISE, [310], 999)),
        ("x", replace_rows(ZEROS, [310, 520, 730], [0.003, 0.5, 4000])),
        ("x", np.exp(3 * NOISE)),
        ("x", np.arange(ROW_COUNT)),
    ],
)
def test_rare_real_values_are_kept(name, column):
    assert len(load_dataset(make_frame(**{name: column}), COLUMNS)) == 999
    assert len(load_dataset(make_arrays(**{name: column}))) == 990


@pytest.mark.parametrize("column", [NOISE, HEATER])
def test_spike_is_detected_in_column_used_only_by_formula(column):
    frame = make_frame(sensor=replace_rows(column, [5, 310], [np.nan, 4321]))
    formula = {"data.columns.reward": "-abs(next(sensor))"}
    assert len(load_dataset(frame, COLUMNS | formula | {"data.missing": "cut"})) == 995
    frame.loc[5, "sensor"] = 0
    with pytest.raises(UserError, match="row 310, column 'sensor': 4321 is"):
        load_dataset(frame, COLUMNS | formula)


def test_a_terminal_penalty_may_equal_a_sentinel_code():
    rewards, terminals = replace_rows(NOISE, [310], -9999), np.arange(ROW_COUNT) == 310
    frame = make_frame(r=rewards, trip=terminals)
    assert load_dataset(frame, COLUMNS | {"data.columns.terminal": "trip"}).rewards[310] == -9999
    assert load_dataset(make_arrays(r=rewards) | {"terminals": terminals}).rewards.min() == -9999


def test_cut_treats_an_outlier_in_a_table_as_a_missing_cell():
    first, second = (
        load_dataset(
            make_frame(u=replace_rows(HEATER, [5, 310, 311], [np.nan, value, value])),
            COLUMNS | {"data.missing": "cut"},
        )
        for value in (-9999, np.nan)
    )
    assert first.compute_fingerprint() == second.compute_fingerprint()


def test_cut_drops_both_transitions_that_contain_an_outlier_observation():
    arrays = make_arrays(x=replace_rows(np.arange(ROW_COUNT), [310], -9999))
    data = load_dataset(arrays, {"data.missing": "cut"})
    expected = [row for row in range(ROW_COUNT) if row % 100 != 99 and row not in (309, 310)]
    assert data.observations[:, 0].tolist() == expected
    assert data.observations[data.timeouts, 0].tolist() == sorted([308, *range(98, 1000, 100)])


def test_last_next_observation_of_file_is_checked(tmp_path):
    next_observations = replace_rows(np.arange(1.0, ROW_COUNT + 1), [999], -9999)
    np.savez(tmp_path / "data.npz", **make_arrays(), next_observations=next_observations)
    with pytest.raises(UserError, match=r"data\.npz, row 999, column 0 of next_observations"):
        load_dataset(tmp_path / "data.npz")
