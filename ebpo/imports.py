"""Reduces the startup time of a run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Pause the garbage collector.

    Importing torch and Lightning, or tracing an update, allocates a million long-lived objects.
    Scanning them repeatedly would take a third of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move them to the oldest generation without a scan
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
