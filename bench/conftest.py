"""Times contenders in groups, and ends the run with their ratios."""

import os
from collections import defaultdict

import pytest
import torch

from bench import report
from bench.memory import workspace
from fastragen.selfcheck import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_GROUPS, _NOTES = defaultdict(list), []


def pytest_addoption(parser):
    parser.addoption("--plot", metavar="FILE", help="write the plot for the docs")


@pytest.fixture
def race(benchmark):
    """Time `function`, which returns a dict of tensors. Returns their largest relative error against `exact`."""
    if DEVICE == "cuda" and os.environ.get("TRITON_INTERPRET", "0") != "0":
        pytest.fail("TRITON_INTERPRET is set, and the interpreter's times are not speed")

    def run(group, name, role, function, exact=None, rounds=2):
        def finished():
            function()
            if DEVICE == "cuda":
                torch.cuda.synchronize()

        size = error = None
        if exact is not None:  # this run is also the warm-up
            results, size = workspace(function, DEVICE)
            error = max((relative_error(value, exact[key]) for key, value in results.items()), default=None)
            del results
        benchmark.group = group
        benchmark.pedantic(finished, rounds=max(rounds, 10) if DEVICE == "cuda" else rounds)
        if benchmark.stats:
            _GROUPS[group].append(report.Entry(name, role, benchmark.stats.stats.min, size, error))
        return error

    return run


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
