"""What the pool holds on the recorded traces, and how often it calls the driver."""

import functools

import pytest
from support.traces import PEAK_LIVE, TRACES, figures

# With only pages of 4 MiB, the first passes take this many in all.
CALLS_ON_SMALLEST_PAGES = 70_505


@functools.cache
def in_four_passes(name):
    return figures(TRACES / f"{name}.csv.gz", "--passes", 4)


@pytest.mark.parametrize("name", PEAK_LIVE)
def test_peak_reserved_is_within_two_percent_of_peak_live(name):
    result = in_four_passes(name)
    assert result["peak_live"] == PEAK_LIVE[name]
    assert 1 <= result["peak_reserved"] / PEAK_LIVE[name] <= 1.02


@pytest.mark.parametrize("name", PEAK_LIVE)
def test_finishes_under_a_limit_two_percent_above_peak_live(name):
    limit = PEAK_LIVE[name] * 102 // 100
    assert figures(TRACES / f"{name}.csv.gz", "--limit", limit)["peak_reserved"] <= limit


@pytest.mark.parametrize("name", PEAK_LIVE)
def test_the_last_of_four_passes_makes_no_driver_call(name):
    first, _, _, last = in_four_passes(name)["driver_calls"]
    assert first > 0
    assert last == 0


def test_large_pages_halve_the_driver_calls_of_the_first_passes():
    assert sum(in_four_passes(name)["driver_calls"][0] for name in PEAK_LIVE) <= CALLS_ON_SMALLEST_PAGES / 2
