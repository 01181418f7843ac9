"""PyTorch's memory snapshots."""

import gzip
import os
import pickle

import pytest
from support.traces import SNAPSHOT, save

from vrampool._trace.model import Skipped, TraceError
from vrampool._trace.read import read_trace

SAMPLE = gzip.decompress(SNAPSHOT.read_bytes())


@pytest.fixture
def load(tmp_path):
    return lambda content: read_trace(
        save(tmp_path, content if isinstance(content, bytes) else pickle.dumps(content))
    )


def entry(action, addr=0x10, size=8, **more):
    return {"action": action, "addr": addr, "size": size, "stream": 0, **more}


def history(*entries):
    return {"segments": [], "device_traces": [list(entries)]}


def test_a_real_snapshot_gives_the_peak_that_pytorch_reported(load):
    trace = load(SAMPLE)
    (device,) = trace.pools
    assert device.peak_live == 712_748_568
    assert device.reserved.totals[-1] == sum(each["total_size"] for each in pickle.loads(SAMPLE)["segments"])
    assert set(device.libraries) == {"torch"}
    assert (trace.skipped, trace.warnings) == ({}, [])


@pytest.mark.parametrize("kept", [500, 0])
def test_a_history_that_lost_its_start_ends_as_the_whole_one_does(load, kept):
    whole, snapshot = load(SAMPLE).choose(), pickle.loads(SAMPLE)
    entries = snapshot["device_traces"][0]
    del entries[: len(entries) - kept]
    trace = load(snapshot)
    part = trace.choose()
    live, whole_live = part.changes().cumsum(), whole.changes().cumsum()
    events = sum(each["action"] in ("alloc", "free_requested") for each in entries)
    assert list(live[-events - 1 :]) == list(whole_live[-events - 1 :])
    assert part.reserved.totals[-1] == whole.reserved.totals[-1]
    assert ("starts mid-run" if kept else "has no history") in trace.warnings[0]


def test_a_failed_request_is_named(load):
    (warning,) = load(history(entry("alloc", size=4096), {"action": "oom", "size": 2048})).warnings
    assert warning.startswith("entry 2: a request for 2.00 KiB failed with 4.00 KiB live")


def test_devices_failures_and_unknown_actions(load):
    first = [entry("alloc"), {"action": "oom", "size": 2**63}, entry("snapshot"), entry("defragment")]
    second = [entry("segment_map", size=64), entry("alloc", size=40), entry("segment_unmap", size=16)]
    trace = load({"segments": [], "device_traces": [first, [], second]})
    assert [(each.pool.device, each.peak_live) for each in trace.pools] == [(0, 8), (2, 40)]
    assert list(trace.choose().reserved.totals) == [64, 48]
    assert trace.skipped == {Skipped.FAILED: 1, Skipped.UNKNOWN: 1}


def test_a_blocks_line_is_the_innermost_outside_pytorch(load):
    names = ["CUDACachingAllocator.cpp", "/env/site-packages/torch/nn/linear.py", "model.py", "main.py"]
    frames = [{"filename": name, "line": line, "name": "f"} for line, name in enumerate(names)]
    entries = [entry("alloc", depth, frames=frames[:depth]) for depth in (4, 2, 1)]
    assert list(load(history(*entries)).choose().lines) == ["model.py:2 (f)", f"{names[1]}:1 (f)", ""]


@pytest.mark.parametrize("odd", [10**5000, [10**5000], None], ids=["huge", "list", "none"])
def test_a_frames_line_and_name_may_be_anything(load, odd):
    frames = [{"filename": "a.py", "line": odd, "name": odd}]
    assert list(load(history(entry("alloc", frames=frames))).choose().lines) == ["a.py:? (?)"]


def test_a_pickle_that_calls_a_function_is_refused_and_not_run(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(TraceError, match=r"refers to 'posix\.mkdir'.*nothing was run"):
        load(history(MakesFolder()))
    assert not (tmp_path / "made").exists()


BROKEN = {
    "something else": ([1, 2], "holds plain data, but not a PyTorch memory snapshot"),
    "cut": (SAMPLE[:30_000], "damaged or cut short"),
    "cut gzip": (SNAPSHOT.read_bytes()[:3_000], "the gzip data is cut short"),
    "huge memo index": (b"\x80\x04}r\xff\xff\xff\x7f.", "damaged"),
    "deep key": (b"\x80\x04})" + b"\x85" * 1_000_000 + b"K\x01s.", "damaged|not a PyTorch memory snapshot"),
    "no list": ({"device_traces": 3}, "device_traces is not a list"),
    "no dictionary": (history(entry("alloc"), 7), "entry 2 of device 0: it is not a dictionary"),
    "negative size": (history(entry("alloc", size=-1)), "entry 1 of device 0: 'size' is not a number"),
    "bad segment": ({"segments": [{"address": 1}]}, "segment 1: 'total_size' is missing"),
    "second device": ({"device_traces": [[], [entry("free")] * 2]}, "entry 2 of device 1: frees 0x10"),
    "live address": (
        history(entry("alloc"), entry("alloc")),
        "entry 2 of device 0: .* still live from entry 1",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_snapshot_is_refused(load, fault):
    content, message = BROKEN[fault]
    with pytest.raises(TraceError, match=message):
        load(content)
