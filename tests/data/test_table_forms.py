"""A random log gives the same dataset in every supported form."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from ebpo import load_dataset

COLUMNS = {"observations": ["level", "flow"], "actions": ["valve"], "reward": "r", "time": "time"}
INDEXED = {"observations": ["1", "2"], "actions": ["3"], "reward": "4", "time": "0"}
LONG = {"columns.tag": "tag", "columns.value": "value"}
FORMS = {}


def make_log(seed):
    """Return a log with one outage. It crosses midnight and the end of a year."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(30, 60))
    steps = np.arange(row_count) + 12 * (np.arange(row_count) >= rng.integers(5, 25))
    period = pd.Timedelta(minutes=int(rng.choice([5, 15, 30])))
    columns = {
        "time": pd.Timestamp("2023-12-31 23:00") + period * steps,
        "level": rng.normal(0, 20, row_count).round(2),
        "flow": rng.normal(2000, 90, row_count).round(1),
        "valve": np.repeat(rng.uniform(0, 100, row_count).round(2), 3)[:row_count],
        "r": rng.normal(size=row_count).round(4),
    }
    return pd.DataFrame(columns)


def add_form(name, write, filename="log.csv", settings=None):
    FORMS[name] = write, filename, settings or {}


def add_csv_form(name, transform=lambda log: log, filename="log.csv", settings=None, **options):
    options = {"index": False} | options
    add_form(name, lambda log, path: transform(log).to_csv(path, **options), filename, settings)


def add_text_form(name, format_text, filename="log.csv", settings=None):
    add_form(name, lambda log, path: path.write_text(format_text(log)), filename, settings)


def to_seconds(log):
    return log.assign(time=(log.time - log.time[0]).dt.total_seconds())


def to_long(log):
    return log.melt("time", var_name="tag").dropna()


def blank_repeats(log):
    return log.assign(valve=log.valve.where(log.valve.diff() != 0))


def to_local_time(log, start):
    times = (log.time - log.time[0] + pd.Timestamp(start)).dt.tz_convert("Europe/Berlin")
    return log.assign(time=times.dt.tz_localize(None))


def log_beside_result(log):
    """Shift the actions and rewards down within each of the two episodes."""
    episodes = (log.time.diff() > log.time.diff().median()).cumsum()
    return log.assign(**log[["valve", "r"]].groupby(episodes).shift())


def write_workbook(log, path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"Notes": ["Line 2"]}).to_excel(writer, sheet_name="Notes")
        log.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)


def write_files(log, path):
    """The names are not in order of time, and the files differ in format and column order."""
    path.mkdir()
    log[:7].to_csv(path / "c.csv", index=False)
    log[7:20].to_parquet(path / "a.parquet")
    log[20:].iloc[:, ::-1].to_csv(path / "b.tsv.gz", sep="\t", index=False)
    (path / "README.txt").write_text("Daily exports")


def write_glob(log, path):
    for index in range(3):
        log[20 * index : 20 * index + 20][::-1].to_csv(path.with_name(f"day{index}.csv"))


for suffix in ("gz", "bz2", "xz", "zip"):
    add_csv_form(suffix, filename=f"log.csv.{suffix}")
add_form("xlsx", write_workbook, "log.xlsx")
add_form("directory", write_files, "logs")
add_form("glob", write_glob, "day*.csv")
add_form(
    "MATLAB matrix",
    lambda log, path: savemat(path, {"data": to_seconds(log).to_numpy(), "Ts": 1}),
    "log.mat",
    {"columns": INDEXED},
)
add_form(
    "MATLAB vectors",
    lambda log, path: savemat(path, to_seconds(log).to_dict("list") | {"note": "x"}),
    "log.mat",
)
add_form(
    "savetxt",
    lambda log, path: np.savetxt(path, to_seconds(log), header=" ".join(log.columns)),
    "log.txt",
)
add_csv_form("no header", settings={"columns": INDEXED}, header=False)
add_csv_form("numbered header", settings={"columns": INDEXED}, header=list("01234"))
add_csv_form("decimal commas", sep=";", decimal=",")
add_csv_form("newest first", lambda log: log[::-1])
add_csv_form("duplicate rows", lambda log: log.loc[log.index.repeat(1 + (log.index % 7 == 0))])
add_csv_form("percent signs", lambda log: log.assign(valve=log.valve.map("{} %".format)))
add_csv_form(
    "ditto marks",
    lambda log: log.assign(note=np.where(log.index % 4, '"', "ok")),
    quoting=3,
    quotechar="'",
)
add_csv_form("multiline notes", lambda log: log.assign(note='5" pipe,\nreplaced'))
add_csv_form("times of day", date_format="%H:%M:%S")
add_csv_form("dates without a year", date_format=" %m/%d  %H:%M:%S")
add_csv_form("durations", lambda log: log.assign(time=log.time - log.time[0]))
add_csv_form(
    "ISO durations",
    lambda log: log.assign(time=(log.time - log.time[0]).map(pd.Timedelta.isoformat)),
)
add_csv_form(
    "date and time columns",
    lambda log: log.assign(date=log.time.dt.strftime("%d.%m.%Y"), time=log.time.dt.time),
    settings={"columns.time": "[date, time]"},
)
for season, start in {"autumn": "2024-10-27 00:45Z", "spring": "2024-03-31 00:45Z"}.items():
    add_csv_form(season, lambda log, start=start: to_local_time(log, start))
    add_csv_form(
        f"{season}, long", lambda log, s=start: to_long(to_local_time(log, s)), settings=LONG
    )
add_csv_form("on change", blank_repeats, settings={"forward_fill": "valve"})
add_csv_form("beside result", log_beside_result, settings={"alignment": "action_then_observation"})
add_csv_form("long", lambda log: to_long(log).sample(frac=1, random_state=0), settings=LONG)
add_csv_form(
    "long, on change, times of day",
    lambda log: to_long(blank_repeats(log)).sort_values("time"),
    settings=LONG | {"forward_fill": "valve"},
    date_format="%H:%M",
)
add_text_form(
    "aligned columns",
    lambda log: to_seconds(log).to_string(index=False, header=False),
    "log.dat",
    {"columns": INDEXED},
)
add_text_form(
    "title and units",
    lambda log: (
        "Log of level, flow and valve\n\n"
        + log.to_csv(index=False).replace("\n", "\n,m,l/h,%,-\n", 1)
    ),
)
add_text_form("summary", lambda log: log.to_csv(index=False) + "Average,1,2,3,4\nMax,5,6,7,8\n")
add_text_form("truncated", lambda log: log.to_csv(index=False) + "2024-01-03 00:00:00,1.5,20")
add_text_form("concatenated", lambda log: log[:9].to_csv(index=False) + log[9:].to_csv(index=False))


@pytest.mark.parametrize("form", FORMS)
def test_random_log_gives_the_same_dataset(form, tmp_path, monkeypatch):
    write, filename, settings = FORMS[form]
    for seed, block_size in enumerate([1 << 20, 500]):
        monkeypatch.setattr("ebpo.data.readers.text.BLOCK_SIZE", block_size)
        log, path = make_log(seed), tmp_path / str(seed) / filename
        path.parent.mkdir()
        write(log, path)
        data = load_dataset(path, {"data": {"columns": COLUMNS} | settings})
        period = log.time.diff().min()
        rows = np.flatnonzero(log.time.diff()[1:] == period)
        observations = log[["level", "flow"]].to_numpy()
        assert np.array_equal(data.observations, observations[rows])
        assert np.array_equal(data.next_observations, observations[rows + 1])
        assert np.array_equal(data.actions[:, 0], log.valve[rows])
        assert np.array_equal(data.rewards, log.r[rows])
        assert data.timeouts.sum() == 2
        assert data.process.sample_period == period.total_seconds()
        assert np.array_equal(data.times - data.times[0], to_seconds(log).time[rows])
