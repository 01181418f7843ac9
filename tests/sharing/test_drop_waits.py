"""The wait of a drop shortens beside work that never ends, and recovers."""

import threading

from support import MIB, Stream

from vrampool import _core
from vrampool._sharing.drop_waits import Kept, Patience


def wait_beside(pool, patience, seconds=None):
    """True if the work was waited for."""
    stream = Stream(held=True)
    with pool.allocate(8, stream) as block:
        stream.fill(block, 1)
    if seconds:
        threading.Timer(seconds, stream.resume).start()
    patience.wait_for(mark := _core.Mark(0, None))
    has_finished = mark.has_finished()
    stream.resume()
    return has_finished


def test_patience_shrinks_to_its_floor_and_grows_back(pool):
    patience = Patience(0.02, 0.05)
    assert [wait_beside(pool, patience), wait_beside(pool, patience), patience.seconds] == [
        False,
        False,
        0.02,
    ]
    patience = Patience(1, 100)
    patience.seconds = 2
    assert wait_beside(pool, patience, 0.5)
    assert patience.seconds > 2


def test_a_guess_about_small_tensors_does_not_wear_down_the_wait_for_large_ones():
    kept = Kept()
    for size in (MIB, MIB, MIB, 64 * MIB):
        kept.add(size)
    large, among_many, packed, last = (kept.remove(size, 0) for size in (64 * MIB, MIB, MIB, MIB))
    assert (large.seconds, among_many.seconds, packed, last.seconds) == (10, 1, None, float("inf"))
