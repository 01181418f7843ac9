"""An allocation and its free through the C interface, beside cudaMallocAsync and cudaFreeAsync.

Compiles calls.cpp against the installed package and runs it. The speed-up is the median over rounds of
the ratio within a round. "current device" has the pool look the device up, where the others name it.
"11 sizes" takes 512 bytes to 512 KiB in turn, and "6 large sizes" 2 to 64 MiB. "churn" keeps 300 blocks of
512 bytes to 16 MiB live, and replaces one at random. A trace's requests come in their recorded order, on one
stream, after five passes to warm up. With 8 threads, each has a stream of its own, and the time is the
wall's over the calls of all. The shares are those of 64 threads that do nothing else, on two cores.
"""

import json
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median

import numpy as np

from ..commands import TOOLKIT, find_nvcc, output_of, pool_flags
from ..report import Failure, Report, Table, say

SOURCE = Path(__file__).parents[1] / "calls.cpp"
TRACES = ("llama_generate", "lora_checkpointed", "mixed_pipeline")
SPEED_UP_TARGETS = {
    "11 sizes": {"legacy": 10, "stays alive": 10, "no flag": 7},
    "64 MiB": {"legacy": 8, "stays alive": 8, "no flag": 4},
}
SPEED_UP_TARGETS["1 KiB"] = SPEED_UP_TARGETS["64 MiB"] | {
    "8 threads, stays alive": 4,
    "8 threads, no flag": 4,
}
MOST_UNEVEN = 4


def run(options: Namespace, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "calls"
        output_of(compile_command(program))
        traces = [write_steps(name, Path(folder)) for name in TRACES]
        samples = [json.loads(line) for line in output_of([program, *traces]).splitlines()]
    table = Table({"stream": 22, "load": 17, "vrampool ns": 0, "async ns": 0, "speed-up": 0, "target": 11})
    for sample in samples:
        report.record(**sample)
        if "driver_call" in sample:
            say(f"{sample['driver_call']}: {median(sample['ns']):.1f} ns")
            continue
        if shares := sample.get("shares"):
            uneven = max(shares) / max(min(shares), 1)
            say(f"shares differ {uneven:.1f}-fold: <= {MOST_UNEVEN} {report.verdict(uneven <= MOST_UNEVEN)}")
            continue
        ours, theirs = sample["vrampool_ns"], sample["async_ns"]
        speed_up = median(their / our for our, their in zip(ours, theirs, strict=True))
        target = SPEED_UP_TARGETS.get(sample["load"], {}).get(sample["stream"])
        table.row(
            sample["stream"],
            sample["load"],
            f"{median(ours):.1f}",
            f"{median(theirs):.1f}",
            f"{speed_up:.2f}",
            f">= {target} {report.verdict(speed_up >= target)}" if target else "",
        )


def write_steps(name: str, folder: Path) -> Path:
    """As calls.cpp reads them. What the trace leaves live is freed at its end."""
    from vrampool._trace.read import read_trace

    (history,) = read_trace(SOURCE.parent / "traces" / f"{name}.csv.gz").pools
    left = np.setdiff1d(np.arange(len(history.sizes)), ~history.events)
    blocks = np.concatenate([history.blocks(), left])
    sizes = np.concatenate([history.changes().clip(min=0), np.zeros_like(left)])
    np.column_stack([blocks, sizes]).astype(np.uint64).tofile(folder / name)
    return folder / name


def compile_command(program: Path) -> list[object]:
    flags = ["-std=c++17", "-O2", SOURCE, "-o", program, "-ldl", "-lpthread", *pool_flags()]
    if nvcc := find_nvcc():
        return [nvcc, *flags]
    wheels = [root for folder in sys.path for root in Path(folder).glob("nvidia/*")]
    for root in [TOOLKIT, *wheels]:
        for runtime in root.glob("lib*/libcudart.so.*"):
            if (root / "include" / "cuda_runtime_api.h").exists():
                return [os.environ.get("CXX", "g++"), *flags, f"-I{root / 'include'}", *link_flags(runtime)]
    raise Failure("found neither nvcc nor the CUDA runtime's headers: set CUDA_HOME")


def link_flags(library: Path) -> list[str]:
    return [f"-L{library.parent}", f"-l:{library.name}", "-Xlinker", f"-rpath={library.parent}"]
