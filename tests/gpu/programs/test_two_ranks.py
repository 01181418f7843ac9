"""Two ranks over NCCL on one card learn the same on the pool, and hold no more. `-s` shows the figures."""

import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import MIB
from support.launching import launch

RANK = Path(__file__).with_name("two_ranks.py")
WAYS = ("ddp", "fsdp2", "pipeline", "captured_all_reduce")
POOLED = ("vrampool", "everything")


def run_ranks(folder, *allocators):
    """All pairs at once. Each rank ends itself when it hangs. Returns what the failed ones wrote."""
    children = {}
    try:
        for allocator, rank in itertools.product(allocators, (0, 1)):
            (folder / allocator).mkdir(exist_ok=True)
            command = [sys.executable, RANK, allocator, str(rank), folder / allocator]
            with open(log := folder / allocator / f"{rank}.log", "w") as output:
                children[log] = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + 280
        statuses = {log: child.wait(deadline - time.monotonic()) for log, child in children.items()}
    finally:
        for child in children.values():
            child.kill()
    return [f"{log} ended with {status}:\n{log.read_text()}" for log, status in statuses.items() if status]


def read_figures(folder):
    return {
        (figures["way"], int(path.stem), path.parent.name): figures
        for path in folder.glob("*/*.jsonl")
        for figures in map(json.loads, path.read_text().splitlines())
    }


def compare(native, pooled):
    """Prints a row, and yields each fault."""
    for name in ("live", "reserved", "card"):
        pair = " / ".join("?" if run[name] is None else f"{run[name] / MIB:.0f}" for run in (native, pooled))
        print(f"  {name} {pair}", end="")
    print(
        f"  pool {pooled['pool'] / MIB:.0f}  losses {pooled['losses'][0]:.6f} to {pooled['losses'][-1]:.6f}"
    )
    if not native["losses"][-1] < native["losses"][0] or min(native["live"], pooled["pool"]) < 200 * MIB:
        yield "it learns nothing, or is too small to tell"
    if pooled["losses"] != native["losses"]:
        yield f"its losses are {pooled['losses']}, not {native['losses']}"
    # With `everything` the pool also holds what NCCL and cuBLAS take, which PyTorch's own figure leaves out.
    if max(pooled["reserved"], pooled["pool"]) > native["reserved"] + sum(pooled["others"].values()):
        yield f"it reserves more, even allowing for {pooled['others']}"
    if native["card"] and pooled["card"] and pooled["card"] > native["card"]:
        yield "it has more on the card"


def test_two_ranks_get_the_same_losses_in_no_more_memory(tmp_path):
    faults = run_ranks(tmp_path, "native", *POOLED)
    figures = read_figures(tmp_path)
    print("\nMiB, native / pooled")
    for pooled, way, rank in itertools.product(POOLED, WAYS, (0, 1)):
        runs = [figures.get((way, rank, allocator)) for allocator in ("native", pooled)]
        print(f"{pooled:11}{way:20} rank {rank}", end="" if all(runs) else f"  {runs}\n")
        found = compare(*runs) if all(runs) else ["it did not finish"]
        faults += [f"{pooled}, {way}, rank {rank}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)


@pytest.mark.alone  # each of its many moves waits for its turn on a shared card
def test_two_ranks_that_overflow_and_sleep_between_steps_get_the_same_losses(tmp_path):
    faults = run_ranks(tmp_path, "native", "paging")
    assert not faults, "\n".join(faults)
    figures = read_figures(tmp_path)
    for way, rank in itertools.product(WAYS, (0, 1)):
        native, paging = figures[way, rank, "native"], figures[way, rank, "paging"]
        assert paging["losses"] == native["losses"]
        assert min(paging["pool"], paging["paged_in"]) > 192 * MIB


def test_a_drop_waits_for_a_collective_that_reads_the_tensor_and_not_for_a_posted_receive(tmp_path):
    launch(sys.executable, Path(__file__).with_name("drop_beside_a_receive.py"), tmp_path)
