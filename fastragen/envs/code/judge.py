"""Run a submission's tests, and compare its results. Expected results never enter the process that runs it."""

import atexit
import builtins
import importlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Collection
from decimal import Decimal
from functools import cache
from multiprocessing.pool import ThreadPool
from subprocess import PIPE
from typing import Any

from fastragen.distributed.launch import cores_for_each
from fastragen.envs.code.problems import Pair, Problem
from fastragen.envs.code.sandbox import TIMED_OUT, Sandbox, read_back
from fastragen.envs.code.script import Assertions

_TOLERANCE = Decimal("1e-6")
# Leading zeros make a word text, as in a string of bits. The lengths keep Decimal's arithmetic within its range.
_NUMBER = re.compile(r"-?((0|[1-9][0-9]{0,999})(\.[0-9]{0,999})?|\.[0-9]{1,999})([eE][-+]?[0-9]{1,3})?")
# LiveCodeBench's judge imports these modules for every solution, and all their names. A later one hides an earlier.
_USUAL_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json"),
)

WRONG = "wrong result"


def judge(sandbox: Sandbox, problem: Problem, code: str) -> list[str | None]:
    """Run the tests, and return why each failed, or None. Those after the first time-out fail with it."""
    if isinstance(problem.tests, Assertions):
        return _workers().apply(_check, (sandbox, [problem.preamble, code], problem.tests))
    sources = [usual_imports(code, problem.names), code]
    pairs = problem.tests
    slow = [len(problem.tests)]

    def run(number: int) -> str | None:
        failure = _try(sandbox, sources, pairs[number]) if number < min(slow) else TIMED_OUT
        slow.extend([number] * (failure == TIMED_OUT))
        return failure

    failures = _workers().map(run, range(len(pairs)), chunksize=1)
    return failures[: min(slow)] + [TIMED_OUT] * (len(pairs) - min(slow))


def same_output(printed: str, expected: str) -> bool:
    """Compare two outputs word by word, and numbers by their value."""
    words = printed.split()
    wanted = expected.split()
    return len(words) == len(wanted) and all(a == b or _same_number(a, b) for a, b in zip(words, wanted, strict=True))


def same_value(value: Any, expected: Any) -> bool:
    """Compare two values read from JSON, with a tolerance wherever a float is expected."""
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e300:
        return math.isclose(value, expected, rel_tol=1e-6, abs_tol=1e-6)
    if isinstance(expected, list) and isinstance(value, list):
        return len(value) == len(expected) and all(map(same_value, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        return value.keys() == expected.keys() and all(same_value(value[key], expected[key]) for key in expected)
    return value == expected


def usual_imports(code: str, asked_for: Collection[str]) -> str:
    """Return those of the usual imports that the code mentions. Importing them all would slow every test.

    What is asked for is left out, such as `gcd`, unless the code makes it a method of `Solution`.
    """
    words = set(re.findall(r"\w+", code))
    needed = words if "Solution" in words else words.difference(asked_for)
    return "".join(f"{statement}\n" for name, statement in _usual_statements().items() if name in needed)


@cache
def _workers() -> ThreadPool:
    """Return the threads that run tests: one for each of this rank's cores, shared by all episodes.

    Unlike an executor's threads, a pool's do not delay the exit.
    """
    pool = ThreadPool(cores_for_each(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    atexit.register(pool.close)  # left open, it would try to close itself when its pipes are gone, with a traceback
    return pool


def _check(sandbox: Sandbox, sources: list[str], tests: Assertions) -> list[str | None]:
    """Run the assertions in one sandbox, and the submission in another. Return why each test failed, or None."""
    count = sum(is_test for _, is_test in tests.steps)
    with tempfile.TemporaryFile() as verdicts, sandbox.start("serve", sources, stdin=PIPE, stdout=PIPE) as server:
        requests = server.process.stdin
        replies = server.process.stdout
        report = verdicts.fileno()
        assert requests is not None and replies is not None
        with sandbox.start("check", *tests, report, stdin=replies, stdout=requests, keep=(report,)) as checker:
            requests.close()
            replies.close()
            ending = checker.wait()
        ready, *lines = read_back(verdicts).split("\n")
        if ready != "ready":
            raise RuntimeError(f"The problem's own set-up code failed: {ending}")
        failures = [line or None for line in lines[:-1]]
        if len(failures) > count:  # a step after the last test failed, so that test cannot have shown all to be right
            late = failures.pop()
            failures[-1] = failures[-1] or late
        if len(failures) < count:
            ending = ending if ending == TIMED_OUT else server.wait() or "the program ended early"
        return failures + [ending] * (count - len(failures))


def _try(sandbox: Sandbox, sources: list[str], pair: Pair) -> str | None:
    """Run the submission on one pair's input. Return why it failed, or None."""
    if pair.function is None:
        printed, failure = sandbox.run("program", sources, stdin=pair.given)
        return failure or (None if same_output(printed, pair.expected) else WRONG)
    printed, failure = sandbox.run("call", sources, pair.function, pair.given)
    if failure:
        return failure
    try:
        result = json.loads(printed, parse_int=_integer)
        return None if any(same_value(result, value) for value in pair.expected) else WRONG
    except (ValueError, RecursionError):
        return WRONG


def _integer(digits: str) -> int | Decimal:
    """Parse a JSON integer. A long one becomes a Decimal, which equals the int but is read in linear time."""
    return int(digits) if len(digits) < sys.int_info.str_digits_check_threshold else Decimal(digits)


def _same_number(word: str, wanted: str) -> bool:
    if not _NUMBER.fullmatch(word) or not _NUMBER.fullmatch(wanted):
        return False
    error = abs(Decimal(word) - Decimal(wanted))
    if wanted.lstrip("-").isdigit():
        return error <= _TOLERANCE  # a relative tolerance would pass the neighbours of a large integer
    if re.fullmatch(r"[0-9]+[eE][0-9]+", wanted):
        return False  # no program prints a float so: it is text, such as a hexadecimal number
    return error <= _TOLERANCE * max(Decimal(1), abs(Decimal(wanted)))


@cache
def _usual_statements() -> dict[str, str]:
    statements = {}
    for name in ("typing", *_USUAL_MODULES):  # typing's `Counter` and `OrderedDict` are only aliases
        module = importlib.import_module(name)
        public = getattr(module, "__all__", None) or [item for item in vars(module) if not item.startswith("_")]
        # This process may have set more of sys's names, such as `ps1`, than the sandbox has.
        for item in ("argv", "maxsize", "setrecursionlimit", "stderr", "stdin", "stdout") if name == "sys" else public:
            statements[item] = f"from {name} import {item}"
    statements |= {name: f"import {name}" for name in ("typing", *_USUAL_MODULES)}
    return {name: statement for name, statement in statements.items() if name not in vars(builtins)}
