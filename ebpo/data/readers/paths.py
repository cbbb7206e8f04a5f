"""Lookup of the table files that a path refers to. This module imports no parser."""

import glob
import re
from pathlib import Path

from ebpo.errors import UserError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
FORMATS = {  # by suffix
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat", *COMPRESSION_SUFFIXES), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".mat": "matlab",
}
_AUXILIARY_NAME = re.compile(r"\.|~\$|readme|licen[cs]e", re.IGNORECASE)  # ~$ is Excel's lock file
_BINARY_SUFFIXES = (".tar", ".pkl", ".pickle", ".npz", ".h5", ".hdf5", ".parquet", ".xlsx", ".mat")
_LFS_PREFIX = b"version https://git-lfs.github.com/spec/"


def find_table_files(path: Path) -> list[Path]:
    """Return the tables that a file name, a directory or a glob selects, in natural order."""
    if path.is_file():
        return [path] if _is_table(path) else []
    if any((path / name).exists() for name in ("metadata.json", "data/metadata.json")):  # Minari
        return []
    pattern = f"{glob.escape(str(path))}/*" if path.is_dir() else str(path)
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    files = [file for file in matches if _is_table(file) and file.is_file()]
    files = [file for file in files if not _AUXILIARY_NAME.match(file.name)]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(20), str(file)))


def reject_lfs_pointer(path: Path) -> None:
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_PREFIX):
        raise UserError(f"{path} is a Git LFS pointer; run `git lfs pull` to download the dataset")


def _is_table(path: Path) -> bool:
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        return not path.stem.lower().endswith(_BINARY_SUFFIXES)
    return path.suffix.lower() in FORMATS
