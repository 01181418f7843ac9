"""Random programs against a model: every block keeps its bytes, and the books match the driver's."""

import random

import pytest
from support import MIB, PAGE, Stream, simulator

import vrampool
from vrampool import _core

STRIDE = PAGE // 2  # a mark this often reaches every page of a block


def marked_offsets(buffer):
    return [*range(0, buffer.nbytes, STRIDE), buffer.nbytes - 1]


class Program:
    def __init__(self, pool, seed):
        self.pool, self.random = pool, random.Random(seed)
        self.streams = [Stream() for _ in range(3)]
        self.live = []
        self.results = vrampool.pool(device=1).allocate(MIB)
        self.expected = bytearray()

    def allocate(self):
        stream = self.random.choice(self.streams)
        size = int(2 ** self.random.uniform(8, 26))
        try:
            buffer = self.pool.allocate(size, self.random.choice([stream, stream, stream.ptr, None]))
        except vrampool.OutOfMemoryError:
            # Each live block can strand most of a page at either end.
            assert self.pool.in_use + size + 2 * PAGE * (len(self.live) + 1) > self.pool.limit
            return
        value = self.random.randrange(1, 256)
        for offset in marked_offsets(buffer):
            simulator.fill(buffer.ptr + offset, 1, value, stream.ptr)
        self.live.append((buffer, stream, value))

    def check_and_free(self):
        if not self.live:
            return
        buffer, own, value = self.live.pop(self.random.randrange(len(self.live)))
        reader = self.random.choice([own, own, *self.streams])
        _core.order_streams(0, own.ptr, reader.ptr)
        for offset in marked_offsets(buffer):
            _core.copy(0, self.results.ptr + len(self.expected), buffer.ptr + offset, 1, reader.ptr)
            self.expected.append(value)
        vrampool.record_stream(buffer, reader)
        buffer.free()

    def hold_or_resume(self):
        simulator.hold(self.random.choice(self.streams).ptr, self.random.random() < 0.5)

    def trim(self):
        self.pool._native.trim(self.random.choice(list(_core.Trim)))

    def step(self):
        actions = [self.allocate, self.check_and_free, self.hold_or_resume, self.trim, self.pool.stats]
        self.random.choices(actions, [40, 36, 12, 1, 2])[0]()


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_keep_their_bytes(pool, seed):
    pool.limit = "192MiB" if seed % 2 else "2GiB"
    program = Program(pool, seed)
    for _ in range(600):
        program.step()
        free, total = vrampool.device_memory()
        assert pool.reserved == total - free <= pool.limit
        assert pool.in_use == sum(-(-buffer.nbytes // 512) * 512 for buffer, _, _ in program.live)
    while program.live:
        program.check_and_free()
    simulator.finish_all()
    assert program.results.read(len(program.expected)) == program.expected
