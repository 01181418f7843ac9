"""What each command and each Python call takes, small and large, beside the least that does its job."""

import contextlib
import gzip
import itertools
import os
import resource
import sys
import tempfile
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ..commands import output_of
from ..report import KIB, MIB, Report, Table, size_label
from ..watched.child_starts import environment_in_a_run
from ..worker import Worker
from .traces import FOLDER

ROUNDS = 5
MANY = 10_000
PYTHON, VRAMPOOL = (sys.executable, "-c"), (sys.executable, "-m", "vrampool")
SPLIT_ROWS = "import csv, sys; sum(map(len, csv.reader(open(sys.argv[1]))))"

# What is timed and its peer, each with its seconds.
Row = tuple[str, float, str, float]


def run(options: Namespace, report: Report) -> None:
    table = Table({"what": 36, "ms": 10, "peer": 24, "peer's ms": 10, "ratio": 7})

    def show(rows: Iterator[Row] | list[Row]) -> None:
        for what, seconds, peer, peers in rows:
            report.record(what=what, seconds=seconds, peer=peer, peer_seconds=peers)
            table.row(what, f"{seconds * 1e3:.4g}", peer, f"{peers * 1e3:.4g}", f"{seconds / peers:.2f}")

    for name, rows in [("starts", starts()), ("traces", traces())]:
        with report.attempt(name):
            show(rows)
    worker = Worker()
    try:
        show(worker.call(calls))
    finally:
        worker.stop()


def processor_time(*command: object, rounds: int = ROUNDS, **variables: str) -> float:
    """The least of some rounds, with the children's. Other load disturbs it less than the clock."""

    def once() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        output_of(command, **variables, OPENBLAS_NUM_THREADS="1")  # or its threads spin on every core
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return min(once() for _ in range(rounds))


def starts() -> Iterator[Row]:
    bare = "python -c pass", processor_time(*PYTHON, "pass")
    with environment_in_a_run() as inside:
        yield "a child in a run", processor_time(*PYTHON, "pass", **inside), *bare
        for module in ("json", "numpy"):
            command = (*PYTHON, f"import {module}")
            alone = processor_time(*command)
            yield f"a child that imports {module}", processor_time(*command, **inside), "outside a run", alone
    yield "import vrampool", processor_time(*PYTHON, "import vrampool"), *bare
    yield "install()", processor_time(*PYTHON, "import vrampool; vrampool.install()"), *bare
    yield "run python -c pass", processor_time(*VRAMPOOL, "run", *PYTHON, "pass"), *bare
    for words in ("run true", "--help", "config --libs", "top"):
        yield words, processor_time(*VRAMPOOL, *words.split()), *bare
    yield "doctor", processor_time(*VRAMPOOL, "doctor", rounds=1), *bare


def traces() -> Iterator[Row]:
    timed = partial(processor_time, rounds=1, VRAMPOOL_BACKEND="simulated")
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        for count in (1_000, 1_000_000):
            trace.write_text("\n".join(itertools.islice(endless_trace(), 1 + count)) + "\n")
            peer = "csv.reader", timed(*PYTHON, SPLIT_ROWS, trace)
            yield f"replay, {count:,} rows", timed(*VRAMPOOL, "replay", trace), *peer
            yield f"report, {count:,} rows", timed(*VRAMPOOL, "report", trace, "-o", os.devnull), *peer


def endless_trace() -> Iterator[str]:
    """A recorded program, run again and again. Each run frees what the last one left."""
    header, *rows = gzip.decompress((FOLDER / "mixed_pipeline.csv.gz").read_bytes()).decode().splitlines()
    last_rows = {row.split(",")[header.split(",").index("Pointer")]: row for row in rows}
    frees = [row.replace(",allocate,", ",free,") for row in last_rows.values() if ",allocate," in row]
    return itertools.chain([header], itertools.cycle(rows + frees))


def each(call: Callable[[], object], number: int = 200) -> float:
    return min(timeit.repeat(call, number=number, repeat=ROUNDS)) / number


def enter(make: Callable[..., contextlib.AbstractContextManager[object]], *arguments: object) -> None:
    with make(*arguments):
        pass


def calls() -> list[Row]:
    import numpy

    import vrampool

    pool = vrampool.pool()
    block = "allocate and free", each(partial(pool.allocate, KIB))
    empty_block = "an empty with", each(partial(enter, contextlib.nullcontext))
    rows = [
        ("stats()", each(vrampool.stats), *block),
        ("empty()", each(partial(vrampool.empty, KIB, "uint8")), *block),
        ("region()", each(partial(enter, vrampool.region, "weights")), *empty_block),
    ]
    held = [pool.allocate(KIB) for _ in range(MANY)]
    rows.append((f"stats(), {MANY:,} blocks", each(vrampool.stats), *block))
    held.clear()
    for size, number in ((KIB, 200), (64 * MIB, 1)):
        label, host = size_label(size), numpy.ones(size, "uint8")
        on_host = "numpy.copyto", each(partial(numpy.copyto, host.copy(), host), number)
        device = vrampool.empty(size, "uint8")
        for way, ends in (("to", (device, host)), ("from", (host, device))):
            seconds = each(partial(vrampool.copy, *ends), number)
            rows.append((f"copy() {way} the card, {label}", seconds, *on_host))
        variable = vrampool.persistent(label, host.copy)
        rows.append((f"on_device(), {label}", each(partial(enter, variable.on_device)), *empty_block))
    return rows
