"""Decompression and decoding of text files, within the size limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO
from zipfile import ZipFile

from fsspec.implementations.local import LocalFileSystem

from ebpo.data.memory import check_expansion
from ebpo.data.readers import wrap_library_errors
from ebpo.data.readers.paths import COMPRESSION_SUFFIXES
from ebpo.errors import UserError

MAX_LINE_LENGTH = 1 << 17  # characters
BLOCK_SIZE = 1 << 20  # characters


def check_line_length(line: str, origin: str) -> None:
    if len(line) >= MAX_LINE_LENGTH:
        raise UserError(f"{origin} has a line of {MAX_LINE_LENGTH:,} characters or more")


class TextFile:
    """The text of `path`, or `content` if the caller has converted the file to text."""

    def __init__(self, path: Path, encoding: str, content: bytes | None = None) -> None:
        self.origin, self._path, self._encoding, self._content = str(path), path, encoding, content
        self.size = path.stat().st_size if content is None else len(content)
        if path.suffix.lower() in COMPRESSION_SUFFIXES:
            file_size, self.size = self.size, 0
            with wrap_library_errors(path, "a text table"), self._open_bytes() as file:
                while block := file.read(BLOCK_SIZE):
                    self.size += len(block)
                    check_expansion(self.size, file_size, path)

    def iter_blocks(self, skip_lines: int = 0) -> Iterator[str]:
        """Yield complete lines, about BLOCK_SIZE characters at a time."""
        with self._open() as file:
            for _ in range(skip_lines):
                self._read_line(file)
            while text := file.read(BLOCK_SIZE) + self._read_line(file):
                yield text

    def read_lines(self, count: int) -> list[str]:
        with self._open() as file:
            return [line for _ in range(count) if (line := self._read_line(file))]

    def _read_line(self, file: TextIO) -> str:
        check_line_length(line := file.readline(MAX_LINE_LENGTH), self.origin)
        return line

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        with wrap_library_errors(self.origin, "a text table"):
            try:
                with self._open_bytes() as raw, io.TextIOWrapper(raw, self._encoding) as file:
                    yield file
            except (UnicodeError, LookupError) as error:
                raise UserError(
                    f"cannot decode {self.origin} as {self._encoding}; set data.encoding, for "
                    f"example to cp1252 or utf-16 ({error})"
                ) from error

    def _open_bytes(self) -> IO[bytes]:
        if self._content is not None:
            return io.BytesIO(self._content)
        if self._path.suffix.lower() != ".zip":
            return LocalFileSystem().open(self._path, "rb", compression="infer")
        with ZipFile(self._path) as archive:  # fsspec would silently read only the first member
            names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
            if len(names) != 1:
                reason = f"contains {len(names)} files; extract it and pass the directory"
                raise UserError(f"{self.origin} {reason}")
            return archive.open(names[0])
