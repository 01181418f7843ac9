"""JAX on the pool, and beside it with no watch. It reads its settings once, so each test has a process."""

import textwrap

import pytest
from support import run_python

UNSET = {"XLA_PYTHON_CLIENT_ALLOCATOR": None, "XLA_PYTHON_CLIENT_PREALLOCATE": None, "JAX_PLATFORMS": None}
PRELUDE = """
import time, vrampool
from support import GIB, MIB
statuses = vrampool.install("jax")
import jax, jax.numpy as jnp

def take(size):
    return jnp.ones(size // 4, jnp.float32).block_until_ready()

def outside():
    return vrampool.stats().outside.get("jax", 0)

def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
"""


def run_watched(code, **variables):
    return run_python(PRELUDE + textwrap.dedent(code), **UNSET | variables)


def run_unwatched(code, **variables):
    check = (
        'assert (statuses["driver"].state, statuses["jax"].state) == ("left out", "cooperating"), statuses'
    )
    return run_watched(check + textwrap.dedent(code), VRAMPOOL_INTERCEPT="0", **variables)


def test_under_the_watch_it_is_pooled_and_limited_and_keeps_its_statistics():
    result = run_watched("""
        import pytest

        assert statuses["driver"].state == statuses["jax"].state == "pooled", statuses
        vrampool.pool().limit = 2 * GIB
        array = take(GIB)
        stats, its_own = vrampool.stats(), jax.devices()[0].memory_stats()
        assert GIB <= stats.by_library.get("jax", 0) < 1.25 * GIB and outside() < 128 * MIB, stats
        assert GIB <= its_own["bytes_in_use"] <= its_own["peak_bytes_in_use"], its_own
        assert vrampool.pool().release_after is None
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED|(?i:out of memory)"):
            take(3 * GIB)
        del array
        assert eventually(lambda: vrampool.stats().by_library["jax"] < 128 * MIB), vrampool.stats()
        assert float(take(MIB)[-1]) == 1
    """)
    assert "Traceback" not in result.stderr


def test_under_the_watch_the_programs_own_allocator_is_kept_and_counted():
    run_watched(
        """
        assert (statuses["driver"].state, statuses["jax"].state) == ("pooled", "cooperating"), statuses
        array = take(64 * MIB)
        assert outside() >= jax.devices()[0].memory_stats()["pool_bytes"] >= 64 * MIB, vrampool.stats()
        assert vrampool.pool().in_use == 0, vrampool.stats()
        """,
        XLA_PYTHON_CLIENT_ALLOCATOR="bfc",
    )


def test_its_bytes_are_counted_and_both_pools_give_back_when_idle():
    result = run_unwatched("""
        pool = vrampool.pool()
        pool.allocate(256 * MIB).free()
        assert pool.release_after is None
        array = take(GIB)
        assert pool.release_after == 1
        assert GIB <= outside() < 1.25 * GIB
        assert float(array[-1]) == 1
        del array
        assert eventually(lambda: outside() < 128 * MIB and pool.reserved == 0), vrampool.stats()
    """)
    assert "Traceback" not in result.stderr


def test_free_unused_trims_it_but_not_during_a_capture():
    run_unwatched("""
        vrampool.install("cupy")
        import cupy

        vrampool.pool().release_after = None
        array = take(GIB)
        assert vrampool.pool().release_after is None
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            result = cupy.empty(4, cupy.uint8)
            del array
            stream.begin_capture()
            result.data.memset_async(7, 4)
            vrampool.free_unused()
            stream.end_capture().launch()
            stream.synchronize()
            assert result.get().tolist() == [7] * 4
        assert eventually(lambda: vrampool.free_unused().outside.get("jax", 0) < 128 * MIB)
    """)


@pytest.mark.alone
def test_it_is_trimmed_for_a_caller_that_does_not_hold_the_gil():
    run_unwatched("""
        vrampool.install("torch")
        import torch

        vrampool.pool().release_after = None
        torch.empty(1, device="cuda"), take(MIB)
        size = vrampool.device_memory()[0] * 6 // 10 // GIB * GIB
        arrays = [take(GIB) for _ in range(size // GIB)]
        del arrays
        kept, _ = vrampool._core.default_pool_usage(0)
        assert kept >= size, "the driver gave it back by itself, so this shows nothing"
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        assert outside() < 2 * GIB
    """)


def test_the_programs_own_allocator_is_kept():
    run_unwatched(
        """
        array = take(64 * MIB)
        assert "XLA_PYTHON_CLIENT_ALLOCATOR=bfc is kept" in vrampool.install("jax")["jax"].reason
        assert jax.devices()[0].memory_stats()["pool_bytes"] >= 64 * MIB
        assert (outside(), vrampool.pool().release_after) == (0, 1)
        """,
        XLA_PYTHON_CLIENT_ALLOCATOR="bfc",
    )


def test_too_late_it_keeps_its_own_allocator():
    run_python(
        """
        import jax.numpy as jnp, pytest, vrampool

        array = jnp.ones(4)
        with pytest.raises(vrampool.Error, match="can't put jax on the pool: .*started its backend already"):
            vrampool.install("jax")
        assert (float(array.sum()), vrampool.pool().release_after) == (4, None)
        """,
        **UNSET | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
