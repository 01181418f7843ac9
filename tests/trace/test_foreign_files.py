"""What else people bring: older formats, a snapshot as JSON, and files that only look like traces."""

import gzip
import json
import pickle

import pytest
from support.traces import RECORDED, SNAPSHOT, figures, replay, save

from vrampool._trace.model import TraceError
from vrampool._trace.read import read_trace

EARLY_RMM = """\
Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,\
Current Allocs,Start,End,Elapsed,Location
Alloc,1,0x7f20,0,2048,0,0,1,5e-05,0.2,0.2,sort.cu:4
Alloc,1,0x7f90,0,512,0,0,2,0.50005,0.6,0.1,sort.cu:8
Free,1,0x7f20,0,0,0,0,1,1.00005,1.1,0.1,sort.cu:9
"""


@pytest.fixture
def read(tmp_path):
    return lambda content: read_trace(save(tmp_path, content))


def segment(*blocks):
    return {"device": 0, "address": 1 << 33, "total_size": 1 << 21, "blocks": list(blocks)}


def block(size, **more):
    return {"size": size, "state": "active_allocated", **more}


def test_the_list_that_memory_snapshot_returns_is_read(read):
    segments = [segment(block(512), block(4096, state="inactive"), block(1024))]
    assert read(pickle.dumps(segments)).choose().peak_live == 1536


def test_an_older_snapshot_has_its_frames_in_each_blocks_history(read):
    request = {"real_size": 500, "frames": [{"filename": "train.py", "line": 7, "name": "step"}]}
    history = read(pickle.dumps({"segments": [segment(block(512, history=[request]))]})).choose()
    assert (list(history.lines), history.peak_live) == (["train.py:7 (step)"], 500)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_snapshot_as_json_reads_as_its_pickle_does(read, encoding):
    text = json.dumps(pickle.loads(gzip.decompress(SNAPSHOT.read_bytes())), indent=1)
    history, expected = read(text.encode(encoding)).choose(), read_trace(SNAPSHOT).choose()
    assert list(history.changes()) == list(expected.changes())
    assert list(history.reserved.totals) == list(expected.reserved.totals)


def test_json_may_write_whole_numbers_with_a_point(read):
    frames = [{"filename": "train.py", "line": 7.0, "name": "step"}]
    history = read(json.dumps([segment(block(512.0, frames=frames))])).choose()
    assert (history.peak_live, list(history.lines)) == (512, ["train.py:7 (step)"])
    with pytest.raises(TraceError, match="'size' is not a number"):
        read(json.dumps([segment(block(512.5))]))


def test_rmms_first_format_is_read(read):
    history = read(EARLY_RMM).choose()
    assert (history.pool.device, list(history.changes())) == (1, [2048, 512, -2048])
    assert list(history.lines) == ["sort.cu:4", "sort.cu:8"]
    assert list(history.times) == pytest.approx([0, 0.5, 1])


def test_a_trace_that_is_copied_from_markdown_is_read(read):
    assert read(f"```csv\n{RECORDED}```\n").choose().peak_live == read(RECORDED).choose().peak_live


def test_an_unreadable_time_is_named(read):
    assert read(EARLY_RMM.replace("0.50005", "#N/A")).warnings == [
        "row 3: its Time can't be read, so no times are used"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "[ 4711][10:15:02:000417][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
            "RMM's debug log.*logging=True",
        ),
        ("[ 4711][10:15:02:000417][error ] [A][Stream 0x0][Upstream 256B][FAILURE]\n", "RMM's debug log"),
        ("|===|\n|   PyTorch CUDA memory summary, device ID 0   |\n", "memory summary.*_dump_snapshot"),
        ('{"schemaVersion": 1, "traceEvents": []}', "profiler's timeline.*_dump_snapshot"),
        ('{"loss": 0.5}', "is JSON, but not a memory snapshot"),
        ('// from rank 0\n{"segments": []}', "other text before a snapshot's JSON"),
        ('{"segments": [{"address"', "the JSON is damaged or cut short"),
        ("<!DOCTYPE html><html></html>", "is a web page"),
        ("", "is empty"),
    ],
)
def test_a_lookalike_is_refused_by_name_with_what_to_bring(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_a_report_is_not_taken_for_its_trace(report):
    with pytest.raises(TraceError, match="is a report; open it in a browser"):
        read_trace(report(RECORDED))


def test_a_replay_names_each_allocators_peak():
    assert figures(SNAPSHOT)["recorded_peak_reserved"] == 950 << 20
    assert "Peak reserved by PyTorch 950.00 MiB (1.398 x peak live) Peak reserved by vrampool" in " ".join(
        replay(SNAPSHOT).stdout.split()
    )
