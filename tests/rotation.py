"""Which cases of a large product the usual run leaves to `pytest --full`."""

from collections import defaultdict
from itertools import combinations

import pytest


def seeds(count, usual):
    """All of `range(count)` for the full run, and the first `usual` otherwise."""
    return [pytest.param(seed, marks=[pytest.mark.full] if seed >= usual else []) for seed in range(count)]


def mark_rotated_cases(items):
    """Of each test that is marked `rotate`, keep cases in which every two values meet, and mark the rest `full`."""
    tests = defaultdict(dict)
    for item in items:
        if item.get_closest_marker("rotate") and not item.get_closest_marker("full"):
            tests[item.function][item] = set(combinations(_values(item), 2))
    for cases in tests.values():
        unmet = set().union(*cases.values())
        assert unmet, f"{next(iter(cases)).nodeid} has nothing to rotate"
        while unmet:
            unmet -= cases.pop(max(cases, key=lambda item: len(cases[item] & unmet)))
        for item in cases:
            item.add_marker("full")


def _values(item):
    """The case's value on each axis. An axis is one `parametrize`, or one fixture that has parameters."""
    given, axes = dict(item.callspec.params), []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        axes.append(tuple((name, id(given.pop(name))) for name in names))
    return axes + list(given.items())
