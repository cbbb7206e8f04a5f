"""Removes the working directory from the import path of this process and its children.

`python -m` and `python -c` put it first, so a `wandb/` directory or a `random.py` beside a
dataset would be imported and executed.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def remove_working_directory_from_path() -> None:
    """Give `python -m ebpo` the import path of the `ebpo` script."""
    if not sys.flags.safe_path:
        del sys.path[0]


@contextmanager
def isolate_child_imports() -> Iterator[None]:
    """Set PYTHONSAFEPATH, which processes started by libraries also inherit."""
    previous = os.environ.get("PYTHONSAFEPATH")
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        os.environ.pop("PYTHONSAFEPATH", None)
        if previous is not None:
            os.environ["PYTHONSAFEPATH"] = previous
