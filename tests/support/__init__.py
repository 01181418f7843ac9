"""What the tests share."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import vrampool
from vrampool import _core

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE = 4 * MIB
simulator = _core.simulator


def add_in_place_of_others(pool, live, size, most, draws):
    """Frees live blocks at random until the new one leaves at most so much in use."""
    while pool.in_use + size > most:
        live.pop(draws.randrange(len(live))).free()
    live.append(pool.allocate(size, stream=0))


class Stream:
    """A simulated stream, spelt as CuPy spells one. A held stream's work waits until it is resumed."""

    def __init__(self, device=0, held=False):
        self.ptr = simulator.create_stream(device)
        if held:
            self.hold()

    def hold(self):
        simulator.hold(self.ptr, True)

    def resume(self):
        simulator.hold(self.ptr, False)

    def destroy(self):
        simulator.destroy_stream(self.ptr)

    def fill(self, buffer, value):
        simulator.fill(buffer.ptr, buffer.nbytes, value, self.ptr)

    def add_one(self, *buffers, table=None, stale=(), size=None, kernel=1, stride=1, passes=1):
        """Launches a kernel on these buffers, and on those that a table lists."""
        addresses, unused = ([buffer.ptr for buffer in some] for some in (buffers, stale))
        size = size or buffers[0].nbytes
        simulator.launch(kernel, self.ptr, size, addresses, table.ptr if table else 0, unused, stride, passes)

    def copy(self, destination, source):
        _core.copy(0, destination.ptr, source.ptr, source.nbytes, self.ptr)


class ByteAt:
    """Some library's slice of a device array."""

    def __init__(self, address):
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (1,), "typestr": "|u1"}


def table_of(pool, buffers):
    table = pool.allocate(8 * (len(buffers) + 1))
    table.write(
        b"".join(address.to_bytes(8, sys.byteorder) for address in [*(one.ptr for one in buffers), 0])
    )
    return table


def holds_only(buffer, value):
    return buffer.read().count(value) == buffer.nbytes


@contextlib.contextmanager
def clean_pool(kind):
    pool = vrampool.pool(kind)
    limit = pool.limit
    gc.collect()
    vrampool.free_unused()
    pool.reset_peaks()
    in_use = pool.in_use
    try:
        yield pool
    finally:
        if _core.is_simulated():
            simulator.fail_calls(0, 0, False)
            simulator.finish_all()
        pool.release_after = None
        gc.collect()
        pool.free_unused()
        pool.limit, pool.overflow = limit, None
    if _core.is_simulated():
        assert simulator.report().violations == []
        assert pool.in_use == in_use


def run_together(threads):
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def run_python(code, *, check=True, **variables):
    """Runs code in a new interpreter that can import this module. A variable set to None is removed."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={name: value for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=240,
    )
    if check:
        assert result.returncode == 0, result.stdout + result.stderr
    return result


def stall(torch, stream, seconds=0.3):
    """Keeps a real stream busy."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * 1.7e9))


@contextlib.contextmanager
def providing(give, cost=_core.Cost.cache):
    """Meanwhile, `give` is asked for memory under pressure."""
    provider = _core.add_provider(cost, give)
    try:
        yield
    finally:
        provider.remove()
