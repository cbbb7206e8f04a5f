"""One reader per file format."""

from collections.abc import Iterator
from contextlib import contextmanager

from ebpo.errors import UserError, flatten_message


@contextmanager
def wrap_parse_errors(path: object, file_format: str, *types: type[Exception]) -> Iterator[None]:
    """Convert exceptions of the given `types` to a UserError that names `path`."""
    try:
        yield
    except types as error:
        reason = flatten_message(error)
        raise UserError(f"{path} is truncated, corrupt or not {file_format}: {reason}") from error


@contextmanager
def wrap_library_errors(path: object, file_format: str) -> Iterator[None]:
    """Apply `wrap_parse_errors` to a library whose exceptions have no common base class."""
    try:
        yield
    except (UserError, PermissionError, MemoryError):
        raise
    except Exception:
        with wrap_parse_errors(path, file_format, Exception):
            raise
