"""The Region column, and the rows of blocks that sleep and wake."""

import pytest
from support.traces import MIB, RECORDED, SLEEPING, error_line, figures, replay, save

from vrampool._trace.model import Skipped, TraceError
from vrampool._trace.read import read_trace


@pytest.fixture
def read(tmp_path):
    return lambda text: read_trace(save(tmp_path, text))


def rows(*lines):
    return "\n".join(["Action,Pointer,Size", *lines, ""])


def test_a_sleeping_block_is_not_live(read):
    trace = read(SLEEPING)
    (history,) = trace.pools
    assert list(history.changes().cumsum() // MIB) == [64, 96, 32, 0, 48, 48, 112, 64, 0]
    assert list(history.asleep_changes().cumsum() // MIB) == [0, 0, 64, 96, 96, 64, 0, 0, 64]
    assert list(history.regions) == ["weights", '<i>kv, "b"', ""]
    assert (trace.skipped, trace.warnings) == ({}, [])


def test_a_trace_without_the_column_has_no_regions(read):
    assert {region for history in read(RECORDED).pools for region in history.regions} == {""}


def test_rows_may_end_before_a_blank_line_and_region(read):
    text = "Action,Pointer,Size,Line,Region\nallocate,0x1,8\nallocate,0x2,8,a.py\nallocate,0x3,8,,kv\n"
    history = read(text.replace(",", "\t")).choose()
    assert (list(history.lines), list(history.regions)) == (["", "a.py", ""], ["", "", "kv"])


def test_a_replay_needs_no_room_for_what_sleeps(tmp_path):
    lines = [f"allocate,0x1,{64 * MIB}", "sleep,0x1,", f"allocate,0x2,{64 * MIB}", "sleep,0x2,"]
    path = save(tmp_path, rows(*lines, "wake,0x1,", "free,0x2,", "sleep,0x1,"))
    result = figures(path, "--limit", "64MiB", "--passes", 2)
    assert (result["allocations"], result["peak_live"], result["peak_reserved"]) == (2, 64 * MIB, 64 * MIB)


def test_a_wake_that_does_not_fit_names_its_own_row(tmp_path):
    naps = ["sleep,0x1,", "wake,0x1,", "sleep,0x1,"]
    path = save(tmp_path, rows(f"allocate,0x1,{64 * MIB}", *naps, f"allocate,0x2,{8 * MIB}", "wake,0x1,"))
    assert "row 7: the wake of 67,108,864 bytes does not fit" in error_line(replay(path, "--limit", "64MiB"))


def test_a_block_is_followed_through_many_sleeps_and_its_address_is_used_again(read):
    naps = ["sleep,0x1,8", "wake,0x1,8"] * 1000
    history = read(rows("allocate,0x1,8", *naps, "sleep,0x1,8", "free,0x1,8", "allocate,0x1,5")).choose()
    assert (history.peak_live, history.changes().sum(), history.asleep_changes().sum()) == (8, 5, 0)


def test_a_block_from_before_the_trace_is_skipped_asleep_too(read):
    trace = read(rows("wake,0x1,8", "sleep,0x1,8", "free,0x1,", "allocate,0x1,5"))
    assert trace.skipped == {Skipped.EARLIER: 1, Skipped.EARLIER_SLEEP: 2}
    assert list(trace.choose().changes()) == [5]


def test_a_sleep_with_no_device_finds_its_block(read):
    text = "Action,Pointer,Size,Device\nallocate,0x1,8,0\nallocate,0x2,5,1\nsleep,0x2,,\nfree,0x2,,\n"
    assert [list(history.asleep_changes()) for history in read(text).pools] == [[0], [0, 5, -5]]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["wake,0x1,8"], "row 3: wakes 0x1, which has been awake since row 2"),
        (["sleep,0x1,8", "sleep,0x1,8"], "row 4: puts to sleep 0x1, which has been asleep since row 3"),
        (["sleep,0x1,8", "allocate,0x1,8"], "row 4: allocates 0x1, which is still live from row 3"),
        (["sleep,0x1,8", "free,0x1,", "wake,0x1,8"], "row 5: wakes 0x1, which row 4 freed already"),
        (["sleep,0x1,", "wake,0x1,9"], "row 4: wakes 9 bytes at 0x1, but row 2 allocated 8"),
    ],
)
def test_a_sleep_or_wake_that_cannot_have_happened_is_refused(read, lines, message):
    with pytest.raises(TraceError, match=message):
        read(rows("allocate,0x1,8", *lines))
