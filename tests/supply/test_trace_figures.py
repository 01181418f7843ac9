"""What the pool holds on the recorded traces, and how often it calls the driver."""

import functools

import pytest
from support.traces import PEAK_LIVE, TRACES, figures

NAMES = sorted(path.name.removesuffix(".csv.gz") for path in TRACES.glob("*.csv.gz"))
# With only pages of 4 MiB, the first passes of those in PEAK_LIVE take this many in all.
CALLS_ON_SMALLEST_PAGES = 70_505


@functools.cache
def in_four_passes(name):
    return figures(TRACES / f"{name}.csv.gz", "--passes", 4)


@pytest.mark.parametrize("name", NAMES)
def test_the_pool_holds_barely_more_than_is_live(name):
    result = in_four_passes(name)
    assert 1 <= result["peak_reserved"] / result["peak_live"] <= 1.015


@pytest.mark.parametrize("name", PEAK_LIVE)
def test_finishes_under_a_limit_two_percent_above_peak_live(name):
    limit = PEAK_LIVE[name] * 102 // 100
    result = figures(TRACES / f"{name}.csv.gz", "--limit", limit)
    assert PEAK_LIVE[name] == result["peak_live"] <= result["peak_reserved"] <= limit


@pytest.mark.parametrize("name", NAMES)
def test_the_last_of_four_passes_makes_no_driver_call(name):
    first, _, _, last = in_four_passes(name)["driver_calls"]
    assert first > 0
    assert last == 0


def test_large_pages_halve_the_driver_calls_of_the_first_passes():
    assert sum(in_four_passes(name)["driver_calls"][0] for name in PEAK_LIVE) <= CALLS_ON_SMALLEST_PAGES / 2
