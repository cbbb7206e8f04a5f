"""The `loading` command of benchmark.py."""

import json
import subprocess
import sys
from itertools import chain

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

SENSORS, VALVES = [f"sensor {i}" for i in range(6)], ["valve 0", "valve 1"]
CSV_OVERRIDES = {
    "data.columns.observations": SENSORS,
    "data.columns.actions": VALVES,
    "data.columns.reward": "-abs(sensor 0 - 20)",
    "data.columns.time": "time",
}
# A separate program, because this script's own imports would distort the time and the peak memory.
LOADING_PROGRAM = """
import json, re, sys, time
from pathlib import Path
import h5py, numpy as np

def read_memory_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

warmup_path, path, overrides = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
import_start = time.process_time()
from ebpo import load_dataset
load_dataset(warmup_path, overrides)
start, baseline = time.process_time(), read_memory_bytes("VmRSS")
dataset = load_dataset(path, overrides)
seconds, peak = time.process_time() - start, read_memory_bytes("VmHWM") - baseline
size = sum(value.nbytes for value in vars(dataset).values() if isinstance(value, np.ndarray))
print(f"{seconds:.2f} s of CPU time (+{start - import_start:.2f} s of imports), "
      f"peak {peak / 1e6:.0f} MB = {peak / size:.2f} x the arrays")
"""


def write_hdf5(path, row_count):
    """Write noise with HalfCheetah's sizes, in D4RL's v2 layout."""
    generator = np.random.default_rng(0)
    states = generator.standard_normal((row_count // 1000, 1001, 17), np.float32)
    with h5py.File(path, "w") as file:
        file["observations"] = states[:, :-1].reshape(row_count, -1)
        file["next_observations"] = states[:, 1:].reshape(row_count, -1)
        file["actions"] = generator.standard_normal((row_count, 6), np.float32)
        file["rewards"] = generator.standard_normal(row_count, np.float32)
        file["terminals"] = np.zeros(row_count, bool)
        file["timeouts"] = np.arange(row_count) % 1000 == 999


def iter_frames(row_count):
    """Yield a timestamp and eight numbers per row, in chunks."""
    generator = np.random.default_rng(0)
    for start in range(0, row_count, 125_000):
        seconds = np.arange(start, min(start + 125_000, row_count))
        frame = pd.DataFrame(generator.normal(20, 5, (len(seconds), 8)).round(4))
        frame.columns = SENSORS + VALVES
        frame.insert(0, "time", pd.to_datetime(seconds, unit="s", origin="2024-01-01").as_unit("s"))
        yield frame


def write_tables(path, frames):
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    if path.suffix == ".parquet":
        writer = parquet.ParquetWriter(path, first.schema)
    else:
        options = csv.WriteOptions(quoting_style="none")
        writer = csv.CSVWriter(str(path), first.schema, write_options=options)
    with writer:
        for table in chain([first], tables):
            writer.write_table(table)


def write_wide_table(path, row_count):
    write_tables(path, iter_frames(row_count))


def write_long_table(path, row_count):
    frames = (frame.melt("time", var_name="tag") for frame in iter_frames(row_count // 8))
    write_tables(path, (frame.sort_values("time", kind="stable") for frame in frames))


def benchmark_loading(arguments, directory):
    """Measure the CPU time and peak memory of loading files (docs/data.md, docs/tables.md)."""
    long_overrides = CSV_OVERRIDES | {"data.columns.tag": "tag", "data.columns.value": "value"}
    for name, write_file, max_row_count, overrides in (
        ("arrays.hdf5", write_hdf5, arguments.hdf5_rows, {}),
        ("wide.csv", write_wide_table, arguments.table_rows, CSV_OVERRIDES),
        ("long.csv", write_long_table, arguments.table_rows, long_overrides),
        ("wide.parquet", write_wide_table, arguments.table_rows, CSV_OVERRIDES),
    ):
        warmup_path, path = directory / f"warmup-{name}", directory / name
        write_file(warmup_path, 1000)
        for row_count in (max_row_count // 10, max_row_count):
            write_file(path, row_count)
            print(f"{name}, {row_count:,} rows: ", end="", flush=True)
            program = [sys.executable, "-c", LOADING_PROGRAM]
            subprocess.run([*program, warmup_path, path, json.dumps(overrides)], check=True)
        path.unlink()
