"""Spread a matrix of cases over `make test`, `make test-slow` and `make test-all`."""

import pytest


def tiered(names, quick=(), slow=()):
    """Return the names as parameters: unmarked if in `quick`, else marked slow if in `slow`, else exhaustive."""
    unknown = {*quick, *slow} - set(names)
    assert not unknown, f"{unknown} are not among the cases"
    return [name if name in quick else (slow_case if name in slow else exhaustive_case)(name) for name in names]


def slow_case(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def exhaustive_case(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)
