"""PyTorch, CuPy, Numba, JAX and plain cudaMalloc on 6 threads and streams, with twice the limit live.

Each thread changes its blocks by kernels, hidden pointers, copies and graphs, and checks every word of one
before it drops it. Meanwhile regions and the whole process sleep, and now and then a long kernel keeps all
from moving. Prints its findings as JSON.

    python tests/gpu/sleep/soak.py SECONDS [LIVE_GIB]
"""

import collections
import contextlib
import json
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "pool"))

from stress import JAX_COUNTS, KERNELS, MAKERS, cupy, heap_mib, numpy, torch

import vrampool

THREADS, REGIONS = 6, [f"region {number}" for number in range(20)]
MORE_KERNELS = """
extern "C" __global__ void add(unsigned* words, size_t count) {
  for (size_t at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256) ++words[at];
}
extern "C" __global__ void add_hidden(size_t disguised, size_t count) {
  unsigned* words = (unsigned*)~disguised;
  for (size_t at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256) ++words[at];
}
"""
MODULE = cupy.RawModule(code=KERNELS + MORE_KERNELS)
KERNEL = {name: MODULE.get_function(name) for name in ("fill", "check", "add", "add_hidden")}
WRONG = cupy.zeros(1, cupy.uint64)
# Waiting for the whole device is an error on any allocator while another thread captures.
NO_CAPTURE = threading.Lock()


@dataclass
class Block:
    library: str
    array: object
    address: int
    count: int
    tag: int = 0
    graph: object = None


def launch(name, address, count, *more):
    KERNEL[name]((min(256, count // 256 + 1),), (256,), (numpy.uint64(address), numpy.uint64(count), *more))


class Worker:
    def __init__(self, seed, most_live):
        self.rng, self.most_live, self.blocks = random.Random(seed), most_live, []
        self.stream, self.steps = torch.cuda.Stream(), collections.Counter()
        self.cupy_stream = cupy.cuda.Stream.from_external(self.stream)

    def take(self, library, count):
        in_region = (
            vrampool.region(self.rng.choice(REGIONS)) if self.rng.random() < 0.4 else contextlib.nullcontext()
        )
        with in_region, contextlib.nullcontext() if library in ("torch", "cupy") else NO_CAPTURE:
            array = MAKERS[library](count)
        return Block(library, array, array.__cuda_array_interface__["data"][0], count)

    def drop(self, block):
        launch("check", block.address, block.count, numpy.uint32(block.tag % 2**32), WRONG)
        if block.library == "jax":
            vrampool.record_stream(block.array, self.stream)
        with contextlib.nullcontext() if block.library in ("torch", "cupy") else NO_CAPTURE:
            block.graph = block.array = None

    def make(self, _):
        library = self.rng.choice(list(MAKERS))
        count = int(256 * (self.most_live / 4096) ** (self.rng.randrange(500) / 500) ** 0.5)
        count = self.rng.choice(JAX_COUNTS) if library == "jax" else count
        while 4 * (count + sum(block.count for block in self.blocks)) > self.most_live:
            self.drop(self.blocks.pop(self.rng.randrange(len(self.blocks))))
        self.blocks.append(block := self.take(library, count))
        block.tag = self.rng.getrandbits(31)
        launch("fill", block.address, count, numpy.uint32(block.tag))

    def add(self, block):
        launch("add", block.address, block.count)
        block.tag += 1

    def add_hidden(self, block):
        launch("add_hidden", ~block.address % 2**64, block.count)
        block.tag += 1

    def add_by_library(self, block):
        if block.library not in ("torch", "cupy"):
            return self.add(block)
        block.array += 1
        block.tag += 1

    def copy(self, block):
        twin = self.take(self.rng.choice(["torch", "cupy"]), block.count)
        cupy.cuda.runtime.memcpyAsync(
            twin.address, block.address, 4 * block.count, 3, self.stream.cuda_stream
        )
        twin.tag = block.tag
        self.blocks[next(at for at, other in enumerate(self.blocks) if other is block)] = twin
        self.drop(block)

    def replay(self, block):
        """A small block's graph goes by way of a temporary one, which it keeps."""
        if not block.graph:
            with NO_CAPTURE:
                self.cupy_stream.begin_capture()
                if 4 * block.count < self.most_live / 64:
                    temporary, copy = cupy.empty(block.count, "i4"), cupy.cuda.runtime.memcpyAsync
                    copy(temporary.data.ptr, block.address, 4 * block.count, 3, self.stream.cuda_stream)
                    launch("add", temporary.data.ptr, block.count)
                    copy(block.address, temporary.data.ptr, 4 * block.count, 3, self.stream.cuda_stream)
                    del temporary
                else:
                    launch("add", block.address, block.count)
                block.graph = self.cupy_stream.end_capture()
        block.graph.launch(self.cupy_stream)
        block.tag += 1

    def work(self, deadline):
        steps = [self.make] * 3 + [self.add, self.add_hidden, self.add_by_library, self.copy, self.replay]
        with torch.cuda.stream(self.stream), self.cupy_stream:
            while time.monotonic() < deadline:
                step = self.rng.choice(steps) if self.blocks else self.make
                step(self.blocks and self.rng.choice(self.blocks))
                self.steps[step.__name__] += 1
            while self.blocks:
                self.drop(self.blocks.pop())
        return self.steps


def main(seconds, live_gib=8):
    warnings.filterwarnings("ignore", "vrampool")
    live, pool, rng = int(live_gib * 2**30), vrampool.pool(), random.Random(0)
    pool.limit, pool.overflow = live // 2, 3 * live
    for name in REGIONS:
        with vrampool.region(name):
            pass
    busy = torch.cuda.Stream()

    def keep_busy():
        with torch.cuda.stream(busy):
            torch.cuda._sleep(1_000_000_000)

    meddling = [
        *[("sleep a region", lambda: vrampool.sleep(*rng.sample(REGIONS, 3)))] * 3,
        ("wake a region", lambda: vrampool.wake(*rng.sample(REGIONS, 3))),
        ("sleep", vrampool.sleep),
        ("long kernel", keep_busy),
    ]
    steps, heaps, samples, deadline = collections.Counter(), [], [], time.monotonic() + seconds
    with ThreadPoolExecutor(THREADS) as threads:
        workers = [threads.submit(Worker(seed, live // THREADS).work, deadline) for seed in range(THREADS)]
        while time.monotonic() < deadline and not any(worker.done() for worker in workers):
            name, meddle = meddling[steps.total() % len(meddling)]
            time.sleep(rng.uniform(0, min(2, seconds / 20)))
            stats = pool.stats()
            samples.append(stats.in_use + stats.asleep), heaps.append(heap_mib())
            meddle()
            steps[name] += 1
        steps = sum((worker.result() for worker in workers), steps)
    torch.cuda.synchronize()
    stats = pool.stats()
    findings = {"wrong_words": int(WRONG[0]), "steps": steps, "libraries": sorted(stats.by_library)}
    findings |= {"paged_in_gib": stats.paged_in / 2**30, "paged_out_gib": stats.paged_out / 2**30}
    findings |= {
        "live_over_limit": numpy.median(samples) / pool.limit,
        "heap_mib": heaps[:: len(heaps) // 10 + 1],
    }
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
