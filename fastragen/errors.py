"""Errors that the command line reports as a message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.metadata import version

from fastragen.redaction import without_secrets
from fastragen.terminal import printable

OLDEST_TRANSFORMERS = (5, 16)
NEWEST_TRANSFORMERS = (5, 27)

# By their packages, so that the command works however fastragen itself was installed.
_EXTRAS = {
    "data": "datasets",
    "math": "math-verify datasets",
    "search": "bm25s datasets",
    "webshop": "bm25s rapidfuzz",
    "reasoning-gym": "reasoning-gym",
    "agent": "aiohttp llguidance psutil",
    "mcp": "'mcp>=2,<3' psutil",
    "openenv": "websockets",
    "verifiers": "'verifiers>=0.4,<0.5' aiohttp llguidance psutil",
    "lora": "peft",
    "vision": "pillow",
    "report": "plotly",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
}


class _Printable(Exception):
    """Its message may quote a task, a model or a file, and is printed by programs other than ours."""

    def __str__(self) -> str:
        return printable(without_secrets(super().__str__()))


class UserError(_Printable, ValueError):
    """A mistake in a config, a command or a data file. Exit status 2."""


class ModelError(UserError):
    """A model that cannot be used. `problem` does not name the setting, for commands that take a model by a flag."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"model.name: {super().__str__()}"


class ImageError(UserError):
    """An image that cannot be used. In a rollout it costs only its episode."""


class RunError(_Printable, RuntimeError):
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


def missing_extra(what: str, extra: str) -> UserError:
    return UserError(f"{what} needs the `{extra}` extra: run `pip install {_EXTRAS[extra]}`.")


def requirement(package: str, oldest: tuple[int, int], newest: tuple[int, int]) -> str:
    """Return what pip takes for these minor releases of a package and those between them."""
    return f"{package}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"


def blame_old_transformers(error: Exception) -> None:
    """Add the likely cause to a traceback, if transformers has been downgraded, as installing verl does."""
    installed = version("transformers")
    if tuple(map(int, installed.split(".")[:2])) < OLDEST_TRANSFORMERS:
        needed = requirement("transformers", OLDEST_TRANSFORMERS, NEWEST_TRANSFORMERS)
        error.add_note(f"transformers is {installed}, which is too old for fastragen. Run `pip install '{needed}'`.")


def first_line(error: BaseException) -> str:
    lines = without_secrets(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
