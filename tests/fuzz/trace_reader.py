"""Reads, replays and summarises mutated traces: python tests/fuzz/trace_reader.py SECONDS [SEED]

Each input has a process of its own, so that a crash, a hang or a flood of memory is a finding like any other.
"""

import csv
import gzip
import io
import itertools
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import numpy.ma  # noqa: F401 (or NumPy would import it again in each process)
from campaign import run_for

import vrampool
from vrampool._trace.formats import plain_data, source
from vrampool._trace.model import KINDS, Skipped, TraceError, no_progress
from vrampool._trace.read import read_trace
from vrampool._trace.replay import replay_history
from vrampool._trace.report import write_report
from vrampool._trace.summary import Summary

SAMPLES = Path(__file__).parent.parent / "samples"
RMM_ROWS = list(csv.reader((SAMPLES / "rmm_log.dev0.csv").read_text().splitlines()))
SNAPSHOT = gzip.decompress((SAMPLES / "torch_snapshot.pickle.gz").read_bytes())
HEADER = [
    "Thread",
    "Time",
    "Action",
    "Pointer",
    "Size",
    "Stream",
    "Library",
    "Device",
    "Kind",
    "Line",
    "Region",
]
NAMES = ["torch", "cupy", "m\xe9moire", "a, b; c|d", 'say "x"', "two\nlines", "<b>", *"defgh"]
EDGES = [0, 1, -1, 255, 256, 2**31, 2**36, 2**40, 2**60, 2**60 + 1, 2**63, 2**64 - 1, 2**64]
PAGING = ["paged in", "paged out", "paging microseconds"]
FIELDS = [*map(str, EDGES), *map(hex, EDGES), *KINDS, *HEADER, "allocate", "free", "reserved"]
FIELDS += ["sleep", "wake", *PAGING]
FIELDS += ["allocate failure", "", " ", "none", "(nil)", "nan", "1e9", "1.000", "4,096", "8.0", "cuda:1"]
FIELDS += ["23:59:59.999999", "9" * 5000, "x" * 101, "\0", "\x1e", "\x1b[0m", "\u0663", "\xb2", "\u2028"]
VALUES = [*EDGES, 10**5000, None, True, 1.5, "", "\ud800.py", b"x", [], {}, [[]], [{}], (), {1}]
VALUES += ["alloc", "free", "free_requested", "segment_alloc", "segment_free", "oom", "active_allocated"]
OUTCOMES = ["read", "refused", "too much to replay"]
MOST_SECONDS, MOST_RESIDENT_KIB = 60, 1 << 20


def recorded_rows(rng):
    """A sound trace in our own format, and the peak of each pool. Pools use the same few addresses."""
    # A field is known to be cut by the longer ones above it.
    rows = [HEADER, ["1", "00:00:00", "allocate", "0xfffffff", "1", "0x0", "torch", "12", "device", "", ""]]
    live, peaks, clock = {("device", 12): {0xFFFFFFF: 1}}, {("device", 12): 1}, rng.randrange(90_000)
    asleep = set()
    most_bits = rng.choice([20, 28, 28, 40, 56])
    for _ in range(rng.choice([1, 5, 40, 200])):
        kind, device = rng.choice(["device", *KINDS]), rng.choice([0, 0, 1, 12])
        pool = kind, 0 if kind == "pinned" else device
        blocks = live.setdefault(pool, {})
        pointer, size = 16 ** rng.randint(3, 6), rng.randint(1, 2 ** rng.randrange(most_bits))
        action = rng.choice(
            [
                "reserved",
                "allocate failure",
                rng.choice(PAGING),
                *["free" if pointer in blocks else "allocate"] * 9,
            ]
        )
        if action == "free" and rng.random() < 0.4:
            action, size = "wake" if (pool, pointer) in asleep else "sleep", blocks[pointer]
            asleep ^= {(pool, pointer)}
        elif action == "free":
            asleep.discard((pool, pointer))
            size = rng.choice([blocks.pop(pointer), "", 0])
            # What no other block at this address could be mistaken for may be left blank.
            others = [other for other, held in live.items() if other != pool and pointer in held]
            if rng.random() < 0.3 and all(other[1] != device and other[0] != "pinned" for other in others):
                kind = ""
            elif rng.random() < 0.3 and all(other[0] != kind for other in others):
                device = ""
        elif action == "allocate":
            blocks[pointer] = size
        if awake := sum(size for at, size in blocks.items() if (pool, at) not in asleep):
            peaks[pool] = max(peaks.get(pool, 0), awake)
        clock += rng.randrange(3)
        time = f"{clock // 3600:02}:{clock // 60 % 60:02}:{clock % 60:02}.250000"
        address = hex(pointer) if action in ("allocate", "free", "sleep", "wake") else ""
        stream, line = rng.choice(["0x0", "none", "0x1", "0x2b7b"]), f"{rng.choice(NAMES)}.py:3 (step)"
        fields = [
            1,
            time,
            action,
            address,
            size,
            stream,
            rng.choice(NAMES),
            device,
            kind,
            rng.choice([line, ""]),
            rng.choice([*NAMES, "", ""]),
        ]
        rows.append([*map(str, fields)])
    return rows, peaks


def sound_rows(rng):
    return recorded_rows(rng)[0] if rng.random() < 0.7 else [RMM_ROWS[0], *RMM_ROWS[rng.randint(1, 99) :]]


def write(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def respell(rng, rows):
    """The same trace in other bytes."""
    order = rng.sample(range(len(rows[0])), len(rows[0])) if rng.random() < 0.7 else range(len(rows[0]))
    case, space = rng.choice([str, str.upper, str.lower]), rng.choice(["", "", " "])
    keeps_case = [name in ("Library", "Line", "Region") for name in rows[0]]
    spelt = rng.choice([[], [], [["Run 7"], []]])
    end = rng.choice([[], [], [""]])
    for row in rows:
        fields = [row[at] if keeps_case[at] and row is not rows[0] else case(row[at]) for at in order]
        spelt.append([space + field + space for field in fields] + end)
        if rng.random() < 0.02:
            spelt.append(rng.choice([[], ["  "], [""] * len(order)]))
    text = write(spelt, delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, 0, csv.QUOTE_ALL]))
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))


def pack(rng, data):
    at = rng.choice([0, 1, 2, rng.randint(0, len(data))])
    members = rng.choice([[], [], [data], [data[:at], data[at:]]])
    return b"".join(gzip.compress(member, 1, mtime=0) for member in members) or data


def damage(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, start = (rng.randint(0, rng.choice([min(len(data), 90), len(data)])) for _ in range(2))
        copied = data[start : start + rng.randrange(200)] * rng.choice([1, 1, 1, 500])
        patch = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), b'"', b",", b"\n", b"\r", copied])
        data[at : at + rng.choice([0, 1, len(patch), 30, len(data) * (rng.random() < 0.2)])] = patch
    return bytes(data)


def change_rows(rng, rows):
    rows = [list(row) for row in rows]
    for _ in range(rng.choice([1, 1, 2, 6])):
        row, other, at = rng.choice(rows[1:]), rng.choice(rows[1:]), rng.randrange(len(rows[0]))
        if rng.random() < 0.2:
            rows.insert(rng.randint(1, len(rows)), list(row))
        else:
            row[at] = rng.choice([other[at], rng.choice(FIELDS)])
    return rows


def changed_snapshot(rng):
    content = pickle.loads(SNAPSHOT)
    start = rng.randrange(900)
    entries = content["device_traces"][0][start : start + rng.choice([0, 5, 100, 900])]
    content["device_traces"] = [entries, entries[: rng.choice([0, 9])]]
    for _ in range(rng.choice([0, 1, 2, 6])):
        parent = rng.choice([content, entries or content])
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9):
                break
            parent = parent[key]
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = pickle.loads(pickle.dumps(rng.choice(VALUES)))
        content = content or {"segments": []}
    return pickle.dumps(content, rng.choice([3, 4, 5]))


def figures(trace):
    pools = {
        history.pool: [
            *map(list, [history.events, history.sizes, history.times, history.reserved.totals]),
            *map(list, [history.streams, history.libraries, history.lines, history.regions, history.sleeps]),
            history.paging.amounts.tolist(),
        ]
        for history in trace.pools
    }
    return pools, trace.skipped


def check_error(error, path, needs_row=False):
    assert str(error).startswith(str(path)), error
    assert 0 < len(error.cause) < 1000, error
    assert error.where or not (needs_row or "row " in error.cause), error
    # Only the unpickler may fail in the child process, not our own code.
    assert "ended with" not in error.cause or "Error" not in error.cause, error


def read(path, data):
    path.write_bytes(data)
    try:
        return read_trace(path)
    except TraceError as error:
        check_error(error, path)
        return None


def check_summary(rng, history):
    live, asleep, peak = {}, {}, 0
    for event, sleeps in zip(history.events.tolist(), history.sleeps.tolist(), strict=True):
        if event >= 0:
            live[event] = asleep.pop(event) if sleeps else int(history.sizes[event])
            assert live[event] > 0
        elif sleeps > 0:
            asleep[~event] = live.pop(~event)
        else:
            (asleep if sleeps else live).pop(~event)
        peak = max(peak, sum(live.values()))
    held = [*live.values(), *asleep.values()]
    summary = Summary(history, history.reserved, rng.choice([10, 20_000]))
    timeline = summary.timeline
    assert peak == history.peak_live == summary.at_peak.total.nbytes
    assert peak == sum(band[timeline.peak] for band in timeline.by_library)
    assert (summary.never_freed.total.blocks, summary.never_freed.total.nbytes) == (len(held), sum(held))
    assert sum(counts.sum() for counts in summary.counts_by_library) == len(history.sizes)
    assert timeline.times.tolist() == sorted(timeline.times)
    if stretches := summary.paging_stretches:
        assert sum(paged.bytes_in for *_, paged in stretches) == summary.paged.bytes_in >= 0
    if timeline.recorded is not None:
        assert 0 <= timeline.recorded.min() <= timeline.recorded.max() == history.reserved.totals.max()
    if history.failures:
        at_failure = sum(band[timeline.failures[-1]] for band in timeline.by_library)
        assert history.failures[-1].live == at_failure == summary.at_last_failure.total.nbytes


def respelt(rng, path):
    rows, peaks = recorded_rows(rng)
    path.write_bytes(pack(rng, respell(rng, rows)))
    trace = read_trace(path)
    assert {history.pool: history.peak_live for history in trace.pools if history.peak_live} == peaks
    assert Skipped.EARLIER not in trace.skipped
    return trace


def changed_and_respelt(rng, path):
    rows = change_rows(rng, sound_rows(rng))
    plain, other = read(path, write(rows).encode()), read(path, pack(rng, respell(rng, rows)))
    assert (plain and figures(plain)) == (other and figures(other))
    return other


def cut(rng, path):
    """Past the header, no cut makes a sound trace unreadable, and only the last row may read differently."""
    rows = sound_rows(rng)
    data = respell(rng, rows)
    path.write_bytes(data)
    whole = read_trace(path)
    data = data[: rng.randint(min(300, len(data)), len(data))]
    # A line end after an open quote is refused, as it looks like a stray quote.
    path.write_bytes(data.rstrip(b"\r\n\0"))
    part = read_trace(path)
    sizes = {history.pool: history.sizes.tolist() for history in whole.pools}
    for history in part.pools:
        sure = history.sizes[:-1].tolist()
        assert sure == sizes.get(history.pool, [])[: len(sure)]
    return part


def damaged_table(rng, path):
    return read(path, pack(rng, damage(rng, respell(rng, sound_rows(rng)))))


def damaged_gzip(rng, path):
    data = respell(rng, sound_rows(rng)) if rng.random() < 0.8 else SNAPSHOT
    return read(path, damage(rng, gzip.compress(data, 1, mtime=0)))


def odd_snapshot(rng, path):
    data = changed_snapshot(rng)
    plain, packed = read(path, data), read(path, pack(rng, data))
    assert (plain and figures(plain)) == (packed and figures(packed))
    return packed


def damaged_snapshot(rng, path):
    return read(path, pack(rng, damage(rng, changed_snapshot(rng))))


MUTATIONS = [respelt, changed_and_respelt, cut, damaged_table, damaged_gzip, odd_snapshot, damaged_snapshot]


def run_here(function, *arguments, progress, variables):
    """Starting an interpreter for each snapshot would take most of the time."""
    address_space = resource.getrlimit(resource.RLIMIT_AS)
    try:
        return function(*arguments, progress)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, address_space)


def check(rng, path):
    is_end_to_end = rng.random() < 0.005
    if not is_end_to_end:
        plain_data.run_in_child = run_here
    source._CHUNK_BYTES = rng.choice([251, source._CHUNK_BYTES])
    trace = rng.choice(MUTATIONS)(rng, path)
    if trace is None:
        return "refused"
    if is_end_to_end:
        write_report(path, path.with_suffix(".html"))
    for history in trace.pools:
        check_summary(rng, history)
    history = rng.choice(trace.pools)
    try:
        replay = replay_history(history, rng.randint(1, 2), no_progress)
    except TraceError as error:
        check_error(error, path, needs_row=True)
        return "too much to replay"
    assert replay.peak_reserved >= history.peak_live
    assert vrampool.pool(history.pool.kind).in_use == 0
    return "read"


def outcomes(seed):
    """Checks one input for each outcome that is asked for. One that fails is left on disk."""
    os.environ |= {"VRAMPOOL_BACKEND": "simulated", "VRAMPOOL_SIMULATED_MEMORY": "1GiB"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace"
        for number in itertools.count():
            if not (child := os.fork()):
                try:
                    signal.alarm(MOST_SECONDS)
                    os._exit(10 + OUTCOMES.index(check(random.Random(f"{seed} {number}"), path)))
                finally:
                    traceback.print_exc()
                    os._exit(1)
            _, status, usage = os.wait4(child, 0)
            status = os.waitstatus_to_exitcode(status)
            if status < 10 or usage.ru_maxrss > MOST_RESIDENT_KIB:
                kept = path.rename(f"{folder}.trace")
                raise AssertionError(f"input {number}, {kept}: status {status}, {usage.ru_maxrss:,} KiB")
            yield OUTCOMES[status - 10]


if __name__ == "__main__":
    run_for(outcomes, *map(int, sys.argv[1:]))
