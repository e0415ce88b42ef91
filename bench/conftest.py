"""Ends a benchmark run with each contender's time as a ratio to its group's peer."""

from collections import defaultdict

import pytest

_TIMES = defaultdict(dict)
_NOTES = []


@pytest.fixture
def race(benchmark):
    """Time `function` in `group`. The contender named `peer` is what the others are divided into."""

    def run(group, name, function, rounds=3, peer=False):
        benchmark.group = group
        result = benchmark.pedantic(function, rounds=rounds, warmup_rounds=1)
        if benchmark.stats:
            _TIMES[group][name] = (benchmark.stats.stats.min, peer)
        return result

    return run


@pytest.fixture
def note():
    return _NOTES.append


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("speed over the peer, from the best round of each")
    for group, contenders in _TIMES.items():
        peers = [seconds for seconds, is_peer in contenders.values() if is_peer]
        terminalreporter.line(group)
        for name, (seconds, _) in contenders.items():
            ratio = f"{peers[0] / seconds:6.2f}×" if peers else "no peer ran"
            terminalreporter.line(f"    {name:<28}{seconds * 1e3:12.2f} ms  {ratio}")
    for line in _NOTES:
        terminalreporter.line(line)
