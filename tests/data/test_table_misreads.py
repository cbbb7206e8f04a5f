"""Tables that could be misread give the correct values, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

from ebpo import UserError, load_dataset
from ebpo.config.schema import Columns, LenientDataConfig
from ebpo.sources import open_source

COLUMNS = {"observations": "x", "actions": "u", "reward": "x"}
TIME = {"columns.time": "time"}
SHIFTED = {"alignment": "action_then_observation"}
LONG = TIME | {"columns.tag": "tag", "columns.value": "value"}


@pytest.fixture
def load_table(tmp_path):
    def load_table(table, settings=None):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (tmp_path / "log.csv").write_text(text)
        return load_dataset(tmp_path / "log.csv", {"data": {"columns": COLUMNS} | (settings or {})})

    return load_table


def make_frame(times, **columns):
    """Return a table in which `x` is the row index."""
    return pd.DataFrame({"time": times, "x": np.arange(len(times)), "u": 1} | columns)


def get_observations(data):
    return data.observations[:, 0].tolist()


def simulate_plant(gain=0.0, delay=0):
    """Return a first-order plant under proportional feedback with dither."""
    rng, x, u = np.random.default_rng(0), np.zeros(501), np.zeros(501)
    for step in range(500):
        u[step] = -gain * x[step] + rng.normal() * (0.05 if gain else 1)
        x[step + 1] = 0.9 * x[step] + u[step - delay] + 0.2 * rng.normal()
    return pd.DataFrame({"x": x, "u": u})


def test_episode_label_does_not_decide_the_decimal_separator(load_table):
    text = "run;x;u\n" + "".join(f"2024.1;4{index},125;1,500\n" for index in range(3))
    assert get_observations(load_table(text, {"columns.episode": "run"})) == [40.125, 41.125]


@pytest.mark.parametrize(
    "text", ["x\tu\n998\t1\n999\t2\n1.001\t3\n", "x;u\n1,001;7.1\n1,002;7.1\n1,003;7.1\n"]
)
def test_possible_thousands_separator_is_rejected(text, load_table):
    with pytest.raises(UserError, match=r"'1.001' is ambiguous; set data\.decimal"):
        load_table(text)


def test_decimal_separator_is_decided_after_a_block_of_integers(load_table, monkeypatch):
    monkeypatch.setattr("ebpo.data.readers.text.BLOCK_SIZE", 5)
    assert get_observations(load_table("x\tu\n1\t1\n2\t1\n2,5\t1\n3\t1\n")) == [1, 2, 2.5]


@pytest.mark.parametrize(
    "text",
    [
        'x,u,note\n0,1,"\n1,1,ok\n2,1,"\n3,1,ok\n',
        'note,x,u\n"ok,0,1\nok,1,1\n5" pipe,2,1\nok,3,1\n',
        "name,x,u\na,0,1\nb,1,1\nc,2,1\nd,3,1\nAverage,1.5,1\nMax,3,1\n",
        "operator,x,u\nAda,0,1\nAda,1,1\nMax,2,1\nMax,3,1\n",
        "x,u\n0,1\n1,1\n2,1\n3,\n",
        "x,u\n0,1\n1,1\n2,1\n3,1\nEnd of report\nPage 1 of 1\n",
        "when,x,u\n2024-01-04,3,1\n2024-01-03,2,1\n2024-01-02,1,1\n2024-01-01,0,1\n",
        "x,u,Time (s)\n3,1,30\n2,1,20\n1,1,10\n0,1,0\n",
        "time left,x,u\n30,0,1\n20,1,1\n10,2,1\n0,3,1\n",
    ],
)
def test_table_without_time_setting_has_all_rows_in_order(text, load_table):
    assert get_observations(load_table(text)) == [0, 1, 2]


def test_unlabeled_total_is_ignored(load_table):
    frame = pd.DataFrame({"x": [3, 1, 4, 1, 5, 9], "u": [2, 7, 1, 8, 2, 8]})
    frame.loc[6] = frame.sum()
    assert load_table(frame).rewards.tolist() == [1, 4, 1, 5, 9]


def test_last_line_that_ends_within_a_number_is_ignored(load_table):
    text = "u,x\n" + "".join(f"1,{value:.2f}\n" for value in range(20, 35))
    assert load_table(text.rstrip()).rewards[-1] == 34
    assert load_table(text[:-5]).rewards[-1] == 33


def test_numeric_column_names_are_not_indices(load_table):
    settings = {"columns.observations": "2", "columns.actions": "1", "columns.reward": "2"}
    assert get_observations(load_table("time,2,1\n0,5,8\n1,6,8\n2,7,8\n", settings)) == [5, 6]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([*range(100), *range(100, 160, 2)], "row 102, .*another sample period.* 2, .* 1"),
        ([*range(0, 400, 4), *range(400, 550, 5)], "another sample period"),
        ([*range(0, 200, 2), *range(200, 230)], "another sample period"),
        (np.random.default_rng(0).exponential(size=50).cumsum(), "steps are unequal"),
        (np.random.default_rng(0).uniform(0.5, 1.5, 200).cumsum(), "steps are unequal"),
    ],
)
def test_unequal_sample_periods_are_rejected(times, message, load_table):
    with pytest.raises(UserError, match=f"{message}.*data.resample"):
        load_table(make_frame(times), TIME)


def test_episode_with_another_period_can_be_resampled_or_dropped(load_table):
    frame = make_frame([*range(21), *range(0, 12, 2)], run=["a"] * 21 + ["b"] * 6)
    settings = TIME | {"columns.episode": "run"}
    for extra in ({}, {"resample": 1}):
        with pytest.raises(UserError, match=r"row 23, .*another sample period"):
            load_table(frame, settings | extra)
    assert get_observations(load_table(frame, settings | {"missing": "cut"})) == [*range(20)]
    expected = [*range(0, 20, 2), *range(21, 26)]
    assert get_observations(load_table(frame, settings | {"resample": 2})) == expected


def test_short_step_ends_an_episode(load_table):
    assert get_observations(load_table(make_frame([0, 1, 2, 2.1, 3, 4]), TIME)) == [0, 1, 3, 4]


def test_backward_hour_without_a_clock_change_is_rejected(load_table):
    times = [f"2024-07-10 {time}" for time in ("02:30", "02:45", "02:00", "02:15", "02:30")]
    with pytest.raises(UserError, match=r"row 4, .*out of order") as error:
        load_table(make_frame(times), TIME)
    assert "sort" not in str(error.value)


@pytest.mark.parametrize(
    "times",
    [
        ["2024-11-03 00:00", "2024-11-03 01:00", "2024-11-03 01:00", "2024-11-03 02:00"],
        ["02/28 23:00:00", "02/28 24:00:00", "03/01 01:00:00", "03/01 02:00:00"],
        ["02/28 23:00:00", "02/28 24:00:00", "02/29 01:00:00", "02/29 02:00:00"],
        ["22:00:00", "23:00:00", "1 day, 0:00:00", "1 day, 1:00:00"],
        ["0 min", "60 min", "120 min", "180 min"],
    ],
)
def test_hourly_times_are_continuous(times, load_table):
    assert np.diff(load_table(make_frame(times), TIME).times).tolist() == [3600, 3600]


@pytest.mark.parametrize("missing", ["refuse", "cut"])
def test_reset_row_requires_alignment_setting(missing, load_table):
    with pytest.raises(UserError, match=r"row 2, .*data\.alignment=action_then_observation"):
        load_table("x,u\n0,None\n1,5\n2,6\n3,7\n", {"missing": missing})


def test_action_beside_its_result_keeps_the_terminal_observation(load_table):
    text = "x,u,r,done\n0,,,\n1,5,-1,0\n2,6,-2,1\n10,,,\n11,7,-3,0\n20,,,\n21,8,-4,0\n"
    data = load_table(text, SHIFTED | {"columns.reward": "r", "columns.terminal": "done"})
    assert get_observations(data) == [0, 1, 10, 20]
    assert data.next_observations[:, 0].tolist() == [1, 2, 11, 21]
    assert (data.actions[:, 0].tolist(), data.rewards.tolist()) == ([5, 6, 7, 8], [-1, -2, -3, -4])
    assert data.terminals.tolist() == [False, True, False, False]
    assert data.timeouts.tolist() == [False, False, True, True]
    assert data.next_known.all()


def test_reward_beside_its_result_requires_next(load_table):
    text = "x,u,r\n0,5,\n1,6,-1\n2,7,-2\n"
    with pytest.raises(UserError, match=r"use next\(`r`\)"):
        load_table(text, {"columns.reward": "r"})
    assert load_table(text, {"columns.reward": "next(r)"}).rewards.tolist() == [-1, -2]


def test_proportional_feedback_on_sensor_noise_is_not_misalignment(load_table):
    noise = np.random.default_rng(0).normal(size=500)
    assert len(load_table(pd.DataFrame({"x": noise, "u": -2 * noise}))) == 499


def test_actions_that_follow_their_effect_are_rejected(load_table):
    frame = simulate_plant()
    shifted = frame.assign(u=frame.u.shift(fill_value=0))
    for table in (frame[::-1], shifted):
        with pytest.raises(UserError, match=r"newest first.*data\.alignment"):
            load_table(table)
    assert load_table(shifted, SHIFTED).actions[:, 0].tolist() == frame.u[:-1].tolist()


@pytest.mark.parametrize(("gain", "delay"), [(0, 0), (0, 3), (0.8, 0), (0.1, 3)])
def test_feedback_and_dead_time_are_not_misalignment(gain, delay, load_table):
    assert len(load_table(simulate_plant(gain, delay))) == 500


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ('mode == "auto"', [0, 1, 4, 5]),
        ("not (mode == 'MANUAL' or x > 5)", [0, 1, 4]),
        ('mode != "MANUAL" and time >= "2024-01-01 01:00"', [1, 4, 5]),
    ],
)
def test_filter_splits_episodes_and_skips_invalid_cells(condition, expected, load_table):
    times = pd.date_range("2024-01-01", periods=7, freq="h")
    frame = make_frame(times, mode=["AUTO"] * 7, u=["1"] * 7, auto=0)
    frame.loc[3, ["mode", "u"]] = "MANUAL", "Bad"
    assert get_observations(load_table(frame, {"filter": condition})) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filter": 'mode == "AUTOO"'}, "excludes every row"),
        ({"filter": 'mode > "AUTO"'}, "'AUTO' is not a time"),
        ({"filter": "mode.upper()"}, "may contain only|unknown function"),
        ({"filter": 'mode != "MANUAL"'}, r"row 3, column 'mode': no value.*data\.forward_fill"),
        ({"resample": "2"}, r"needs data\.columns\.time"),
        (TIME | {"resample": "5min"}, "positive number in the unit"),
        (TIME | {"resample": "1e-15"}, "too large"),
        ({"columns.time": "time,x"}, "a date and a time of day"),
        ({"columns.tag": "mode"}, "long format needs"),
    ],
)
def test_invalid_settings_are_rejected(settings, message, load_table):
    with pytest.raises(UserError, match=message):
        load_table(make_frame(range(4), mode=["AUTO", "", "", ""]), settings)


def test_forward_fill_stops_at_invalid_cells_and_episodes(load_table):
    actions = [5, "", "Bad", "", 6, "", "", 7, ""]
    frame = make_frame(range(9), u=actions, run=["a", *[""] * 5, "b", "", ""])
    settings = {"forward_fill": "u,run", "columns.episode": "run"}
    with pytest.raises(UserError, match="row 4, column 'u': 'Bad' is not a number"):
        load_table(frame, settings)
    data = load_table(frame, settings | {"missing": "cut"})
    assert (get_observations(data), data.actions[:, 0].tolist()) == ([0, 4, 7], [5, 6, 7])


def test_resampling_averages_actions_and_sums_rewards(load_table):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 15, 60, 90, 120, 150], "s")
    frame = make_frame(times, u=[0, 8, 2, 4, 1, 1], r=[1, 2, 3, 4, 5, 6], done=[0] * 5 + [1])
    settings = {"resample": "1min", "columns.reward": "r", "columns.terminal": "done"}
    data = load_table(frame, TIME | settings)
    assert get_observations(data) == [0, 2, 4, 5]
    assert (data.actions[:, 0].tolist(), data.rewards.tolist()) == ([6, 3, 1, 1], [3, 7, 11, 0])
    assert (data.terminals.tolist(), data.process.sample_period) == ([False] * 3 + [True], 60)


def test_long_format_with_unsynchronized_tags_requires_resampling(load_table):
    cells = [(10 * index + 0.2, "x", index) for index in (0, 1, 2, 3, 7, 8)]
    cells += [(0, "u", 4), (15, "u", 6), (0, "mode", "AUTO"), (3, "unused", "text")]
    frame = pd.DataFrame(cells, columns=["time", "tag", "value"])
    with pytest.raises(UserError, match=r"data\.resample"):
        load_table(frame, LONG)
    settings = {"resample": 10, "forward_fill": "u,mode", "filter": 'mode == "AUTO"'}
    data = load_table(frame, LONG | settings)
    assert (get_observations(data), data.actions[:, 0].tolist()) == ([0, 1, 2, 7], [4, 5, 6, 6])


def test_long_format_locates_errors_and_filters_by_quality(load_table):
    frame = make_frame(range(6)).melt("time", var_name="tag").astype(str).assign(quality="Good")
    frame.loc[8, ["value", "quality"]] = "I/O Timeout", "Bad"
    with pytest.raises(UserError, match="row 10, 'u': 'I/O Timeout' is not a number"):
        load_table(frame, LONG)
    assert get_observations(load_table(frame, LONG | {"filter": "quality == 'Good'"})) == [0, 3, 4]
    frame.loc[8, ["time", "value"]] = "1", "7"
    with pytest.raises(UserError, match="different values at one time"):
        load_table(frame, LONG)


def test_long_format_assigns_a_rare_tag_to_the_repeated_hour(load_table):
    times = ["01:40", "02:00", "02:20", "02:40", "02:00", "02:20", "02:40", "03:00"]
    frame = make_frame([f"2024-10-27 {time}" for time in times], u=[1, *[None] * 4, 2, None, None])
    frame = frame.melt("time", var_name="tag", ignore_index=False).dropna().sort_index()
    data = load_table(frame, LONG | {"forward_fill": "u"})
    assert data.actions[:, 0].tolist() == [1] * 5 + [2] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("time;x;u\n0.5;1,125;1\n1.5;2,125;1\n2.5;3,125;1\n", [1125, 2125]),
        ("time,x,u\n0,0,1\n1,1,1\n1.1,2,1\n2,3,1\n", [0, 1, 2]),
        ('time,x,u,note\n0,0,1,"\n0.5,1,1,"\n1,2,1,\n2,3,1,\n', [0, 2]),
    ],
)
def test_stored_run_finds_a_dataset_that_predates_the_checks(text, expected, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    columns = Columns(observations=["x"], actions=["u"], reward="x", time="time")
    config = LenientDataConfig(columns=columns)
    assert get_observations(open_source(tmp_path / "log.csv", config)) == expected
