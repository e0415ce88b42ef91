"""Errors that the command line reports as a message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in a config, a command or a data file. Exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a known reason. Exit status 1."""


class Interrupted(BaseException):
    """The run was asked to stop, and did so cleanly. Exit status 128 + the signal's number."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def suggest(wrong: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if nearest := get_close_matches(wrong, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
