"""Converts termination signals into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Before a time limit, Slurm sends the signal given to `--signal`: commonly USR1; USR2 in submitit.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class SignalAbort(BaseException):
    """Not an Exception, so that it passes through the compiler's exception handlers."""


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0  # the number of the signal received, or 0
        self._interruptible = False

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle STOP_SIGNALS in the main thread. Ignored signals, as under nohup, stay ignored."""
        numbers = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous_handlers = {
            number: signal.signal(number, self._handle_signal)
            for number in numbers
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def set_interruptible(self, interruptible: bool) -> None:
        """While true, a signal raises SignalAbort immediately. Use it when nothing is unsaved."""
        self._interruptible = interruptible
        if interruptible:
            self.raise_if_signaled(self.signal)

    def raise_if_signaled(self, number: int) -> None:
        """Raise SignalAbort unless `number`, which may come from another rank, is 0."""
        if number:
            self.signal, self._interruptible = number, False
            raise SignalAbort

    def _handle_signal(self, number: int, frame: Any) -> None:
        self.signal = int(number)
        self.set_interruptible(self._interruptible)
