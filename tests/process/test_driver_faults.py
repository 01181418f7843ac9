"""Each driver call that the Python layer makes fails in turn."""

import pytest
from support import simulator
from support.disturbed_calls import disturb_each_step, quick_rounds, scenarios_without  # noqa: F401

import vrampool

FOR_GOOD = 2**60


@pytest.mark.usefixtures("quick_rounds")
@pytest.mark.parametrize("as_out_of_memory", [False, True])
@pytest.mark.parametrize("count", [1, FOR_GOOD], ids=["once", "for good"])
@pytest.mark.parametrize("name", scenarios_without("clearing", "joining"))
def test_a_failed_driver_call_loses_nothing(name, count, as_out_of_memory):
    def fail(call, step):
        failures = simulator.report().failures
        simulator.fail_calls(step, count, as_out_of_memory)
        try:
            call()
        finally:
            simulator.fail_calls(0, 0, False)
        report = simulator.report()
        assert report.violations == []
        return report.failures > failures

    assert disturb_each_step(name, fail, vrampool.Error) > 0
