"""PyTorch, CuPy and Numba on 8 threads and 8 streams, under a limit 5% above the live peak.

Each block is filled when it is made, checked just before it is dropped, and dropped while that check is still
queued, so memory that is reused too early shows as wrong words. Prints its findings as JSON.

    python tests/gpu/pool/stress.py SECONDS [LIVE_GIB]
"""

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

vrampool.install("torch", "cupy", "numba")

import cupy  # noqa: E402
import numpy  # noqa: E402
import torch  # noqa: E402
from numba import cuda  # noqa: E402

THREADS = 8
# Numba caches each shape for ever, so sizes that never repeat would look like a leak.
SIZE_STEPS = 2000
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
}


@dataclass
class Block:
    array: object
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
        torch.cuda.synchronize()

    def launch(self, kernel, block, *more):
        address = numpy.uint64(block.array.__cuda_array_interface__["data"][0])
        arguments = (address, numpy.uint64(block.count), numpy.uint32(block.tag), *more)
        kernel((min(256, block.count // 256 + 1),), (256,), arguments)

    def make(self, rng, count, stream):
        array = rng.choice(list(MAKERS.values()))(count)
        block = Block(array, count, rng.getrandbits(32), torch.cuda.Event(), stream)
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

    def work(self, seed, deadline):
        rng, stream, made = random.Random(seed), torch.cuda.Stream(), 0
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            while time.monotonic() < deadline:
                count = int(256 * (self.most_live / 16 / 1024) ** (rng.randrange(SIZE_STEPS) / SIZE_STEPS))
                while not self.claim(4 * count):
                    self.drop_one(rng, stream)
                self.make(rng, count, stream)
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


def main(seconds, live_gib=16):
    stress, pool = Stress(int(live_gib * 2**30)), vrampool.pool()
    pool.limit = int(stress.most_live * 1.05)
    deadline, resident, heap = time.monotonic() + seconds, [], []
    with ThreadPoolExecutor(THREADS) as threads:
        workers = [threads.submit(stress.work, seed, deadline) for seed in range(THREADS)]
        for _ in range(10):
            time.sleep(seconds / 10)
            resident.append(resident_mib())
            heap.append(heap_mib())
        blocks = sum(worker.result() for worker in workers)
    torch.cuda.synchronize()
    stats = pool.stats()
    findings = {"blocks": blocks, "wrong_words": int(stress.wrong[0])}
    findings |= {"resident_mib": resident, "heap_mib": heap}
    findings |= {"limit_over_peak": pool.limit / stats.peak_in_use, "driver_calls": stats.driver_calls}
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
