"""Table files: sets of files, workbooks, corrupt files and size limits."""

import bz2
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import savemat

from ebpo import UserError, load_dataset

FRAME = pd.DataFrame({"time": range(4), "x": [0.5, 1.001, 2.5, 3.5], "u": 1.0})
SETTINGS = {"data.columns": {"observations": "x", "actions": "u", "reward": "x"}}
TIME = {"data.columns.time": "time"}


@pytest.mark.parametrize("settings", [{}, TIME])
def test_files_that_do_not_continue_each_other_are_episodes(settings, tmp_path):
    for number in (10, 9):
        FRAME.assign(x=FRAME.time + 10 * number).to_csv(tmp_path / f"run{number}.csv")
    data = load_dataset(tmp_path, SETTINGS | settings)
    assert data.observations[:, 0].tolist() == [90, 91, 92, 100, 101, 102]
    assert data.timeouts.tolist() == [False, False, True] * 2


def test_error_in_a_directory_names_the_file(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv")
    FRAME.assign(u=[1, 1, "Bad", 1]).to_csv(tmp_path / "b.csv")
    with pytest.raises(UserError, match=r"b\.csv, row 4, column 'u': 'Bad'"):
        load_dataset(tmp_path, SETTINGS)
    FRAME.drop(columns="u").to_csv(tmp_path / "b.csv")
    with pytest.raises(UserError, match=r"b\.csv: unknown column 'u'"):
        load_dataset(tmp_path, SETTINGS)


def test_several_matching_worksheets_require_sheet_setting(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as writer:
        FRAME.to_excel(writer, sheet_name="May")
        FRAME.assign(u=["1,5", "2,5", "3,5", "4,5"]).to_excel(writer, sheet_name="June")
    with pytest.raises(UserError, match=r"set data\.sheet.*'May', 'June'"):
        load_dataset(path, SETTINGS)
    data = load_dataset(path, SETTINGS | {"data.sheet": "June"})
    assert data.observations[:, 0].tolist() == [0.5, 1.001, 2.5]
    assert data.actions[:, 0].tolist() == [1.5, 2.5, 3.5]


def test_matlab_matrices_are_named_by_variable_and_index(tmp_path):
    matrix = np.arange(8.0).reshape(4, 2)
    savemat(path := tmp_path / "log.mat", {"x": matrix.T, "u": np.ones(4), "other": np.ones(9)})
    data = load_dataset(path, SETTINGS | {"data.columns.reward": "-x[1]"})
    assert data.observation_names == ("x[0]", "x[1]")
    assert (data.observations.tolist(), data.rewards.tolist()) == (
        matrix[:3].tolist(),
        [-3, -5, -7],
    )
    with pytest.raises(UserError, match="differ in length"):
        load_dataset(path, SETTINGS | {"data.columns.reward": "other"})


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.xlsx", "a.mat", "a.parquet"])
def test_git_lfs_pointer_is_rejected(name, tmp_path):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(UserError, match="Git LFS pointer"):
        load_dataset(tmp_path / name, SETTINGS)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.xz", "a.zip", "a.xlsx", "a.mat"])
def test_truncated_file_is_rejected(name, tmp_path):
    path = tmp_path / name
    writers = {".xlsx": FRAME.to_excel, ".mat": lambda path: savemat(path, FRAME.to_dict("list"))}
    writers.get(path.suffix, FRAME.to_csv)(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="truncated, corrupt"):
        load_dataset(path, SETTINGS)


def test_zip_with_several_files_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for name in ("a.csv", "b.csv"):
            archive.writestr(name, FRAME.to_csv())
    with pytest.raises(UserError, match="contains 2 files"):
        load_dataset(tmp_path / "logs.zip", SETTINGS)


def test_decompression_bombs_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("ebpo.data.memory.MIN_EXPANSION_LIMIT", 100_000)
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(b"x,u\n" + b"1,1\n" * 100_000))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 1_000_000)
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1"], book.active["XFD1048576"] = "x", "u", 1
    book.save(tmp_path / "sparse.xlsx")
    for name in ("a.csv.bz2", "a.xlsx", "sparse.xlsx"):
        with pytest.raises(UserError, match="expands to more than 200 times"):
            load_dataset(tmp_path / name, SETTINGS)


def test_memory_limit_applies_to_the_decompressed_rows(tmp_path, monkeypatch):
    pd.DataFrame({"x": np.arange(20_000) % 7, "u": 1}).to_csv(tmp_path / "a.csv.gz", index=False)
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr("ebpo.data.memory._CGROUP_LIMIT_PATH", tmp_path / "limit")
    with pytest.raises(UserError, match="too large"):
        load_dataset(tmp_path / "a.csv.gz", SETTINGS)


def test_corrupt_parquet_footer_does_not_abort_the_process(tmp_path):
    columns = {"observations": list(np.eye(3)), "actions": 0.5, "rewards": 1.0}
    pd.DataFrame(columns).to_parquet(path := tmp_path / "a.parquet")
    content, messages = path.read_bytes(), []
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for index in range(footer_start, footer_start + 60):
        path.write_bytes(content[:index] + bytes([content[index] ^ 2]) + content[index + 1 :])
        try:
            load_dataset(path)
        except UserError as error:
            messages.append(str(error))
    assert any("histogram size mismatch" in message for message in messages)
