"""Times contenders in groups, and ends the run with their ratios."""

import os
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from bench import report
from tests.support.memory import workspace

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_GROUPS, _NOTES = defaultdict(list), []


def pytest_addoption(parser):
    parser.addoption("--plot", metavar="FILE", help="write the plot for the docs")
    sizes = {"type": lambda text: [int(size) for size in text.split(",")], "metavar": "8,2"}
    parser.addoption("--trl-micro-batches", default=[8], help="the set-ups of TRL's whole step to time", **sizes)
    parser.addoption("--rounds", type=int, default=10 if DEVICE == "cuda" else 1, help="timed runs of each contender")


def timed(function):
    """The seconds that a call takes, and its result."""
    started, result = time.perf_counter(), function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def error_against(actual, exact):
    """In pieces, since a float64 copy of a head's gradient takes longer to allocate than to compare."""
    pairs = zip(actual.flatten().split(2**20), exact.flatten().split(2**20), strict=True)
    return (sum((a - b).double().square().sum() for a, b in pairs).sqrt() / exact.double().norm()).item()


@pytest.fixture
def race(benchmark, pytestconfig):
    """Time `function`, which returns a dict of tensors. Returns their largest relative error against `exact`."""
    if DEVICE == "cuda" and os.environ.get("TRITON_INTERPRET", "0") != "0":
        pytest.fail("TRITON_INTERPRET is set, and the interpreter's times are not speed")

    def run(group, name, role, function, exact=None, rounds=1):
        def finished():
            function()
            if DEVICE == "cuda":
                torch.cuda.synchronize()

        size = error = None
        if exact is not None:  # this run is also the warm-up
            results, size = workspace(function, DEVICE)
            error = max((error_against(value, exact[key]) for key, value in results.items()), default=None)
            del results
        benchmark.group = group
        benchmark.pedantic(finished, rounds=max(rounds, pytestconfig.getoption("--rounds")))
        if benchmark.stats:
            _GROUPS[group].append(report.Entry(name, role, benchmark.stats.stats.min, size, error))
        return error

    return run


@pytest.fixture
def data():
    if "FASTRAGEN_TEST_DATA" not in os.environ:
        pytest.skip("set FASTRAGEN_TEST_DATA to a folder with the data sets that CONTRIBUTING.md lists")
    return Path(os.environ["FASTRAGEN_TEST_DATA"])


@pytest.fixture
def note():
    return _NOTES.append


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("ratios, from the best round of each; the error is relative to float64")
    for line in (*(report.table(_GROUPS) if _GROUPS else ()), *_NOTES):
        terminalreporter.line(line)
    if path := config.getoption("--plot", None):
        report.plot(_GROUPS, path)
