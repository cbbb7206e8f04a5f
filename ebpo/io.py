"""The cache directory, atomic writes, directory locks and digests."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ebpo.errors import UserError

TEMPORARY_SUFFIX = ".partial"


def get_cache_directory(kind: str) -> Path:
    """Return the cache's subdirectory `kind`, creating it. `EBPO_CACHE` overrides the root."""
    directory = Path(os.environ.get("EBPO_CACHE") or user_cache_path("ebpo")) / kind
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {directory}: {error.strerror}; set EBPO_CACHE") from error
    return directory


def compute_digest(value: object) -> str:
    """Return a short hash of a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, to a UserError that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then sync it and rename it to `path`.

    Its name is fixed, so crashes leave at most one such file. Concurrent writers must hold a lock.
    """
    temporary_path = path.with_name(f".{path.name}{TEMPORARY_SUFFIX}")
    with wrap_write_errors(path):
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def lock_directory(directory: Path, busy_message: str) -> Iterator[None]:
    """Create and lock `directory`. The operating system releases the lock if the process dies."""
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(directory / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(busy_message) from None
    with lock:
        yield
