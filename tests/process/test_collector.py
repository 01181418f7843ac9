"""Finalisers that run in the middle of our own calls, and inside our own locks."""

import contextlib
import gc
import itertools
import random
import sys
import threading

import numpy
import pytest
from support import KIB, Stream, run_together
from support.disturbed_calls import (
    at_step,
    disturb_each_step,
    make_garbage,
    new_variable,
    quick_rounds,  # noqa: F401
    scenarios_without,
    values_of,
)
from support.suites.host import is_pinned

import vrampool

pytestmark = pytest.mark.usefixtures("quick_rounds")


@pytest.fixture
def _no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def suspended_in(block):
    def steps():
        with block as entered:
            yield entered

    next(generator := steps())
    return generator


def litter():
    """One of everything that has something to do when it is collected."""
    array, stream = numpy.ones(64, "uint8"), Stream(held=True)
    make_garbage(
        suspended_in(vrampool.pin(array)),
        vrampool.device_view(array),
        memoryview(vrampool.pool("pinned").allocate(64, stream)),
        vrampool.empty(64, "uint8", stream=stream).__dlpack__(),
    )


@pytest.mark.usefixtures("_no_automatic_collection")
@pytest.mark.parametrize(
    "name", scenarios_without("large", "managed", "direct", "no stream", "foreign", "new")
)
def test_a_collection_at_any_step_changes_nothing(name):
    def collect(call, step):
        litter()
        return at_step(step, gc.collect, call)

    assert disturb_each_step(name, collect) > 1


@pytest.mark.parametrize(("outer", "inner"), [*itertools.product(["host", "device"], repeat=2)])
def test_a_finaliser_that_writes_the_variable_being_opened_counts_or_is_refused(outer, inner):
    def add_one(side):
        with variable.on_host() if side == "host" else variable.on_device(library="numpy") as array:
            array += 1

    def finaliser():
        with contextlib.suppress(vrampool.Error):
            add_one(inner)
            added.append(1)

    for step in itertools.count():
        variable, added = new_variable(), []
        add_one("host" if outer == "device" else "device")
        was_reached = at_step(step, finaliser, lambda: add_one(outer))
        assert values_of(variable) == {3 + len(added)}, step
        variable.clear()
        if not was_reached:
            break


def test_threads_that_collect_at_every_allocation_agree_on_the_data():
    variable, shared, errors = new_variable(), numpy.ones(9 * KIB, "uint8"), []

    def count():
        with variable.on_device(library="numpy") as array:
            array += 1
            make_garbage(array)

    def round_trip():
        back = numpy.zeros_like(shared)
        vrampool.copy(block := vrampool.pool().allocate(shared.nbytes), shared.copy(), stream=Stream())
        vrampool.copy(back, block)
        make_garbage(block)
        assert back.all()

    def view():
        with vrampool.pin(shared):
            make_garbage(kept := vrampool.device_view(shared))
        assert (is_pinned(shared), kept.nbytes) == (True, shared.nbytes)

    def work(seed):
        calls = [count, round_trip, view, litter, vrampool.free_unused] * 30
        random.Random(seed).shuffle(calls)
        try:
            for call in calls:
                call()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(seed,), daemon=True) for seed in range(4)]
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(1, 1, 1)
    sys.setswitchinterval(1e-5)
    try:
        run_together(threads)
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
    assert (errors, values_of(variable)) == ([], {1 + 4 * 30})
    variable.clear()
    gc.collect()
    assert (is_pinned(shared), vrampool.pool("pinned").in_use) == (False, 0)
