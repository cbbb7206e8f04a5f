"""Tabular data: CSV variants, episodes, times, reward formulas and invalid cells."""

import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from ebpo import UserError, load_dataset

CLEAN = """\
Time,Temp (°C),Flow,Heater (%)
0,20.5,1000.25,10
1,21.5,1001.5,20
2,-3.25,1002.75,30
10,30.5,1003.5,40
11,31.5,1004.5,50
"""
COLUMNS = {"observations": "Temp (°C),Flow", "actions": "Heater (%)", "reward": "Flow"}


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(text, *settings, encoding="utf-8", **columns):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        columns = [f"columns.{k}={v}" for k, v in (COLUMNS | {"time": "Time"} | columns).items()]
        return load_dataset(tmp_path / "log.csv", [f"data.{s}" for s in [*columns, *settings]])

    return load_csv


def make_csv(times, **extra_columns):
    """Return CSV text in which the column Flow contains the row index."""
    rows = np.arange(len(times))
    columns = {"Time": times, "Temp (°C)": rows**2, "Flow": rows, "Heater (%)": 5}
    return pd.DataFrame(columns | extra_columns).to_csv(index=False)


def get_row_pairs(data):
    return list(zip(data.observations[:, 1], data.next_observations[:, 1], strict=True))


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace(";100", ";1.00"),
    "thousands commas": re.sub(r",1(00[\d.]+)", r',"1,\1"', CLEAN),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": 'Plant 7, line 2; "Flow\nFlow\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n1,", "\n\n  \n,,,\n1,") + ",,,\n\n",
    "case and spaces": CLEAN.upper().replace(",", " , "),
    "quotes": re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
    "trailing delimiter": CLEAN.replace("0\n", "0,\n"),
    "trailing delimiter in the header": CLEAN.replace(")\n", "),\n"),
    "notes": CLEAN.replace("0\n", '0,"a,\nb"\n').replace(")\n", "),Note\n"),
    "full-width digits": CLEAN.replace("21.5", "２１．５"),
    "accounting minus": CLEAN.replace("-3.25", "(3.25)"),
    "minus sign": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("block_size", [20, 1 << 20])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_dataset(variant, block_size, load_csv, monkeypatch):
    monkeypatch.setattr("ebpo.data.readers.text.BLOCK_SIZE", block_size)
    data = load_csv(CSV_VARIANTS[variant], reward="-abs(temp (°C) - 25) - 0.1 * `heater (%)`")
    assert data.observations.tolist() == [[20.5, 1000.25], [21.5, 1001.5], [30.5, 1003.5]]
    assert data.next_observations[:, 0].tolist() == [21.5, -3.25, 31.5]
    assert data.actions.tolist() == [[10], [20], [40]]
    assert data.rewards.tolist() == [-3.5 - 1, -28.25 - 2, -6.5 - 4]
    assert data.timeouts.tolist() == [False, True, True]


def test_other_encodings_require_encoding_setting(load_csv):
    with pytest.raises(UserError, match=r"set data\.encoding"):
        load_csv(CLEAN, encoding="cp1252")
    data = load_csv(CLEAN, "encoding=cp1252", encoding="cp1252")
    assert data.observation_names == ("Temp (°C)", "Flow")


def test_ambiguous_number_requires_decimal_setting(load_csv):
    text = make_csv(range(3), Flow=["987", "1,250", "1,500"])
    with pytest.raises(UserError, match=r"row 3, column 'Flow': '1,250' is ambiguous"):
        load_csv(text)
    assert load_csv(text, "decimal=point").rewards.tolist() == [1250, 1500]
    assert load_csv(text, "decimal=comma").rewards.tolist() == [1.25, 1.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1002.75", ""), "row 4, column 'Flow': no value"),
        (CLEAN.replace("-3.25,1002.75,30", ",,"), "row 4, column 'Temp .*no value"),
        ("Title\n\n" + CLEAN.replace("\n10,30.5", "\n\n10,Bad"), "row 8, column 'Temp .*'Bad'"),
        (CLEAN.replace("1002.75", "inf"), "row 4, column 'Flow': 'inf'"),
        (GERMAN.replace("1002,75", "1002.75"), "row 4, column 'Flow': '1002.75'"),
        (CLEAN.replace(",30\n", "\n"), "row 4: 3 cells where the header has 4"),
        (CLEAN.replace(",30\n", ',"30\n'), "row 4, column 'Heater .*: '\"30' is not a number"),
        (CLEAN.replace("\n2,", '\n2,"x\n'), "row 4: a quote is not closed"),
        (CLEAN.replace("Flow", "Flows"), "did you mean 'Flows'"),
        (CLEAN.replace("Time", "Flow"), "more than one column named 'Flow'"),
        (CLEAN.replace("\n2,", "\n1,"), "row 4, column 'Time': the time 1 repeats that of row 3"),
        (CLEAN.replace("\n10,", "\n0.5,"), "row 5, .* out of order with that of row 4"),
        (CLEAN.replace("\n10,", "\nsoon,"), "row 5, column 'Time': 'soon' is not a time"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "is empty"),
        ("x" * 200_000, "a line of 131,072 characters"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_csv_is_rejected(text, message, load_csv):
    with pytest.raises(UserError, match=message):
        load_csv(text)


def test_missing_value_truncates_episode_with_cut(load_csv):
    data = load_csv(make_csv(range(7), **{"Heater (%)": [1, 2, 3, "n/a", 5, 6, 7]}), "missing=cut")
    assert get_row_pairs(data) == [(0, 1), (1, 2), (4, 5), (5, 6)]
    assert data.timeouts.tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%y %H:%M:%S,%f",
        "%d-%b-%Y %H:%M:%S",
        "%B %d, %Y, %I:%M %p",
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%d%H%M%S",
        "%Y%m%dT%H%M",
    ],
)
def test_date_formats_give_the_same_gaps(date_format, load_csv, monkeypatch):
    monkeypatch.setattr("ebpo.data.readers.text.BLOCK_SIZE", 70)
    hours = [0, 1, 2, 3, 13, 14, 15, 16]  # across midnight, a month boundary and noon
    times = [(datetime(2024, 1, 31, 22) + timedelta(hours=h)).strftime(date_format) for h in hours]
    assert get_row_pairs(load_csv(make_csv(times))) == [
        (0, 1),
        (1, 2),
        (2, 3),
        (4, 5),
        (5, 6),
        (6, 7),
    ]


@pytest.mark.parametrize("day", ["2024-10-27T", "27.10.2024 ", ""])
def test_utc_offset_change_is_not_a_gap(day, load_csv):
    times = ["02:00:00+02:00", "02:30:00+02:00", "02:00:00+01:00", "02:30:00+01:00"]
    assert get_row_pairs(load_csv(make_csv([day + time for time in times]))) == [
        (0, 1),
        (1, 2),
        (2, 3),
    ]


def test_ambiguous_dates_are_rejected_only_if_episodes_differ(load_csv):
    times = ["01/02/2024 22:00", "01/02/2024 23:00", "02/02/2024 00:00", "02/02/2024 01:00"]
    with pytest.raises(UserError, match=r"row 2, .*ambiguous; set data\.dates"):
        load_csv(make_csv(times))
    assert len(load_csv(make_csv(times), "dates=day-first")) == 3
    assert len(load_csv(make_csv(times), "dates=month-first")) == 2
    with pytest.raises(UserError, match=r"row 3, .*day-first and month-first dates are mixed"):
        load_csv(make_csv(["13/01/2024", "01/14/2024", "01/15/2024"]))
    assert len(load_csv(make_csv([f"01/02/2024 0{hour}:00" for hour in range(4)]))) == 3


def test_missed_sample_is_a_gap_but_jitter_is_not(load_csv):
    text = make_csv([0, 1.1, 1.9, 3, 5, 6])
    assert get_row_pairs(load_csv(text)) == [(0, 1), (1, 2), (2, 3), (4, 5)]
    assert len(load_csv(text, "gap=3")) == len(load_csv(text, time="")) == 5


def test_reverse_chronological_rows_are_reversed(load_csv):
    assert get_row_pairs(load_csv(make_csv([9, 8, 2, 1, 0]))) == [(4, 3), (3, 2), (1, 0)]


def test_interleaved_episodes_require_time_column(load_csv):
    text = make_csv([0, 0, 1, 1, 2, 2], Unit=list("BABABA"))
    assert get_row_pairs(load_csv(text, episode="unit")) == [(0, 2), (2, 4), (1, 3), (3, 5)]
    with pytest.raises(UserError, match="row 4, column 'Unit': episode ID 'B' is not contiguous"):
        load_csv(text, episode="unit", time="")


def test_terminal_row_ends_episode_and_allows_time_reset(load_csv):
    data = load_csv(
        make_csv([0, 1, 0, 1, 2], Trip=["no", "YES", "no", "no", "no"]), terminal="trip"
    )
    assert get_row_pairs(data) == [(0, 1), (1, 1), (2, 3), (3, 4)]
    assert data.rewards.tolist() == [1, 1, 3, 4]
    assert data.terminals.tolist() == (~data.next_known).tolist() == [False, True, False, False]


def test_no_transition_crosses_an_episode_end_in_random_tables(load_csv, monkeypatch):
    monkeypatch.setattr("ebpo.data.readers.text.BLOCK_SIZE", 500)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        unit, time = np.divmod(np.flatnonzero(rng.random(90) < 0.9), 30)
        order = np.argsort(time, kind="stable")
        unit, time, terminals = unit[order], time[order], rng.random(len(unit)) < 0.1
        data = load_csv(make_csv(time, Unit=unit, Trip=terminals), episode="Unit", terminal="Trip")
        rows = range(len(unit))
        is_successor = (unit[:, None] == unit) & (time[:, None] + 1 == time)
        expected = [
            (i, j) for i in rows for j in rows if (i == j if terminals[i] else is_successor[i, j])
        ]
        assert sorted(get_row_pairs(data)) == expected


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("Cost", [7, 8]),
        ("Flow - now(Cost)", [1 - 7, 2 - 8]),
        ("-(Flow > 1) * 10 + max(now(Cost), 7.5, 0) ** 2", [56.25, 54]),
        ("where(now(max) > 1, clip(now(Cost 2), 0, 3), 1e1)", [10, 3]),
    ],
)
def test_reward_formulas_give_expected_values(reward, expected, load_csv):
    text = make_csv(range(3), **{"Cost": [7, 8, 9], "Cost 2": [2, 4, 6], "max": [1, 2, 3]})
    assert load_csv(text, reward=reward).rewards.tolist() == expected


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("Flw - 1", "did you mean 'Flow'"),
        ("Temp (C)", "Temp"),
        ("sqr(Flow)", "did you mean 'sqrt'"),
        ("abs(Flow, Flow)", "number of arguments"),
        ("Flow ^ 2", "may contain only"),
        ("0 < Flow < 2", "may contain only"),
        ("Flow.__class__", "may contain only"),
        ("__import__('os')", "unknown function"),
        ("1 / (Flow - 2)", "row 3, .*the reward is inf"),
        ("Flow + 9 ** 9 ** 9 ** 9", "the reward is inf"),
        ("-" * 1500 + "Flow", "nested too deeply"),
        ("Flow+" * 500 + "1", "at most 2,000"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_reward_formulas_are_rejected(reward, message, load_csv):
    with pytest.raises(UserError, match=message):
        load_csv(make_csv(range(4)), reward=reward)


def test_dataframe_with_time_index_and_list_column_loads():
    times = pd.to_datetime([0, 1, 2, 7, 8], unit="s", utc=True).rename("when")
    frame = pd.DataFrame({"state": [[i, -i] for i in range(5)], "u": 1, "r": 2.0}, times)
    columns = {"observations": ["state"], "actions": ["u"], "reward": "r", "time": "when"}
    data = load_dataset(frame, {"data.columns": columns, "data.history": 2})
    assert data.observations[:, :4].tolist() == [[0, 0, 1, 0], [1, -1, 1, 0], [3, -3, 1, 3]]
    assert data.observation_names[:4] == ("state[0]", "state[1]", "u[t-1]", "state[0][t-1]")
    for invalid in (None, "Bad"):
        with pytest.raises(UserError, match="row 1, column 'u'"):
            load_dataset(frame.assign(u=[1, invalid, 3, 4, 5]), {"data.columns": columns})
    with pytest.raises(UserError, match=r"set data\.columns\.observations.*'state', 'u'"):
        load_dataset(frame)


@pytest.mark.parametrize("name", ["energy_balance_1s", "second_order_3s", "hybrid_3s"])
def test_tclab_datasets_load(name, reference_data):
    path = reference_data / "tclab" / f"{name}.csv"
    time, *names = path.read_text().splitlines()[0].split(",")
    columns = {"time": time, "actions": names[:2], "observations": names[2:4]}
    data = load_dataset(path, {"data.columns": columns | {"reward": f"-abs({names[2]} - 40)"}})
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    assert np.array_equal(data.observations, table[:-1, 3:5])
    assert np.array_equal(data.actions, table[:-1, 1:3])
    assert np.array_equal(data.rewards, -abs(table[1:, 3] - 40))
