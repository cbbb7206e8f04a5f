"""User-facing errors. The command line prints them as one line, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MIN_SIMILARITY = 0.75  # difflib ratio of a name that is suggested as a correction
MAX_LISTED_CHOICES = 30


class UserError(Exception):
    """An error that the user can correct. The message states the reason."""


class DivergenceError(UserError):
    """Training produced NaN, or values beyond the bound that the rewards imply."""


class InterruptError(UserError):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.signal = signal


def make_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Return an error that suggests a similar choice, or lists up to MAX_LISTED_CHOICES."""
    message, names = f"unknown {kind} {name!r}", sorted(choices)
    by_lowercase = {choice.lower(): choice for choice in names}
    if matches := get_close_matches(name.lower(), by_lowercase, n=1, cutoff=MIN_SIMILARITY):
        message += f"; did you mean {by_lowercase[matches[0]]!r}?"
    elif 0 < len(names) <= MAX_LISTED_CHOICES:
        message += f"; choose from {', '.join(names)}"
    return UserError(message)


def flatten_message(message: object) -> str:
    """Return an exception's or a program's message as one line."""
    return " ".join(str(message).split())
