"""PyTorch, CuPy, Numba, JAX and plain cudaMalloc on 8 threads and 8 streams.

For the first fifth of the time another stream never finishes. Numba and cudaMalloc sit that out, since their
frees wait for every stream on any allocator. For the rest, the limit is 5% above the live peak, and the
process is put to sleep at random.

Each block is filled when it is made, checked just before it is dropped, and dropped while that check is still
queued, so memory that is reused too early shows as wrong words. Prints its findings as JSON.

    python tests/gpu/pool/stress.py SECONDS [LIVE_GIB [ENDLESS_SHARE]]

Under compute-sanitizer, which itself waits for every stream, give a share of 0. It also needs
--show-backtrace device, or it takes the GIL under the driver's lock.
"""

import contextlib
import ctypes
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import vrampool

vrampool.install("torch", "cupy", "numba", "jax", everything=True)
sys.path.insert(0, str(Path(__file__).parents[2]))

import cupy  # noqa: E402
import jax.numpy  # noqa: E402
import numpy  # noqa: E402
import torch  # noqa: E402
from numba import cuda  # noqa: E402
from support.endless import endless_stream  # noqa: E402

THREADS = 8
# Numba caches each shape for ever, so sizes that never repeat would look like a leak.
SIZE_STEPS = 2000
# JAX compiles for each shape.
JAX_COUNTS = [300, 70_000, 1_000_000, 3_000_000]
KERNELS = """
extern "C" __global__ void fill(unsigned* words, size_t count, unsigned tag) {
  for (size_t at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256) words[at] = tag + at;
}
extern "C" __global__ void check(unsigned* words, size_t count, unsigned tag, unsigned long long* wrong) {
  for (size_t at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256)
    if (words[at] != unsigned(tag + at)) atomicAdd(wrong, 1);
}
"""
MAKERS = {
    "torch": lambda count: torch.empty(count, dtype=torch.int32, device="cuda"),
    "cupy": lambda count: cupy.empty(count, cupy.int32),
    "numba": lambda count: cuda.device_array(count, numpy.int32),
    "jax": lambda count: jax.numpy.zeros(count, "int32").block_until_ready(),
    "cudaMalloc": lambda count: cupy.ndarray(
        count, "i4", cupy.cuda.MemoryPointer(cupy.cuda.Memory(4 * count), 0)
    ),
}


@dataclass
class Block:
    library: str
    array: object
    address: int
    count: int
    tag: int
    filled: torch.cuda.Event
    stream: torch.cuda.Stream


class Stress:
    def __init__(self, most_live):
        self.most_live, self.live, self.blocks = most_live, 0, []
        self.lock = threading.Lock()
        self.wrong = cupy.zeros(1, cupy.uint64)
        module = cupy.RawModule(code=KERNELS)
        self.fill, self.check = module.get_function("fill"), module.get_function("check")
        self.streams = [torch.cuda.Stream() for _ in range(THREADS)]
        # Loading a kernel waits for every stream.
        torch.cuda._sleep(1)
        for count in JAX_COUNTS:
            MAKERS["jax"](count)
        torch.cuda.synchronize()

    def launch(self, kernel, block, *more):
        arguments = (numpy.uint64(block.address), numpy.uint64(block.count), numpy.uint32(block.tag), *more)
        kernel((min(256, block.count // 256 + 1),), (256,), arguments)

    def make(self, rng, library, count, stream):
        array = MAKERS[library](count)
        block = Block(
            library,
            array,
            array.__cuda_array_interface__["data"][0],
            count,
            rng.getrandbits(32),
            torch.cuda.Event(),
            stream,
        )
        self.launch(self.fill, block)
        block.filled.record(stream)
        with self.lock:
            self.blocks.append(block)

    def drop_one(self, rng, stream):
        """Mostly the thread's own block, but now and then another's."""
        with self.lock:
            own = [at for at, block in enumerate(self.blocks) if block.stream is stream]
            choices = own if own and rng.random() < 0.8 else range(len(self.blocks))
            block = self.blocks.pop(rng.choice(choices)) if choices else None
        if block is None:
            return
        if block.stream is not stream:
            stream.wait_event(block.filled)
        # JAX frees on a stream of its own, and cudaFree waits for them all.
        if block.library == "jax" or (block.stream is not stream and block.library != "cudaMalloc"):
            vrampool.record_stream(block.array, stream)
        if rng.random() < 0.05:
            torch.cuda._sleep(2_000_000)
        self.launch(self.check, block, self.wrong)
        block.array = None
        with self.lock:
            self.live -= 4 * block.count

    def claim(self, size):
        with self.lock:
            has_room = self.live + size <= self.most_live
            self.live += size * has_room
            return has_room

    def work(self, seed, libraries, deadline):
        rng, stream, made = random.Random(seed), self.streams[seed], 0
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            while time.monotonic() < deadline:
                count = int(256 * (self.most_live / 16 / 1024) ** (rng.randrange(SIZE_STEPS) / SIZE_STEPS))
                if (library := rng.choice(libraries)) == "jax":
                    count = rng.choice(JAX_COUNTS)
                while not self.claim(4 * count):
                    self.drop_one(rng, stream)
                self.make(rng, library, count, stream)
                made += 1
            while self.blocks:
                self.drop_one(rng, stream)
        return made


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) // 256


class HeapInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("unused", ctypes.c_size_t * 2),
        ("taken", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


def heap_mib():
    """Unlike resident memory, this leaves out what malloc keeps free for each thread."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = HeapInfo
    heap = ask()
    return (heap.taken + heap.mapped) >> 20


def main(seconds, live_gib=16, endless_share=0.2):
    stress, pool, rng = Stress(int(live_gib * 2**30)), vrampool.pool(), random.Random(0)
    findings = {"sleeps": 0, "resident_mib": [], "heap_mib": []}
    with ThreadPoolExecutor(THREADS) as threads:

        def start(libraries, deadline):
            return [threads.submit(stress.work, seed, libraries, deadline) for seed in range(THREADS)]

        endless, rest = seconds * endless_share, seconds * (1 - endless_share)
        with endless_stream(endless + 30) if endless else contextlib.nullcontext():
            workers = start(["torch", "cupy", "jax"], time.monotonic() + endless)
            findings["blocks_beside_endless_stream"] = sum(worker.result() for worker in workers)
        findings["held_over_live_beside_it"] = pool.reserved / stress.most_live

        pool.free_unused()
        pool.reset_peaks()
        # Its few hundred blocks pin parts of pages, however small they are.
        pool.limit = stress.most_live + max(stress.most_live // 20, 768 << 20) + pool.reserved
        began = time.monotonic()
        workers = start(list(MAKERS), began + rest)
        for tenth in range(1, 11):
            while (left := began + rest * tenth / 10 - time.monotonic()) > 0:
                time.sleep(min(left, rng.uniform(0, min(6, seconds / 5))))
                if rng.random() < 0.7:
                    vrampool.sleep()
                    findings["sleeps"] += 1
            findings["resident_mib"].append(resident_mib())
            findings["heap_mib"].append(heap_mib())
        findings["blocks"] = sum(worker.result() for worker in workers)
    torch.cuda.synchronize()
    stats = pool.stats()
    findings |= {"wrong_words": int(stress.wrong[0]), "libraries": sorted(stats.by_library)}
    findings |= {"limit_over_peak": pool.limit / stats.peak_in_use, "driver_calls": stats.driver_calls}
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
