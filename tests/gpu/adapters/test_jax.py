"""JAX on the pool. It reads its settings once, so each test has a process."""

import textwrap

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


def run(code, **variables):
    return run_python(PRELUDE + textwrap.dedent(code), **UNSET | variables)


def test_it_is_pooled_and_limited_and_keeps_its_statistics():
    result = run("""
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


def test_the_programs_own_allocator_is_kept_and_counted():
    run(
        """
        assert (statuses["driver"].state, statuses["jax"].state) == ("pooled", "cooperating"), statuses
        array = take(64 * MIB)
        assert outside() >= jax.devices()[0].memory_stats()["pool_bytes"] >= 64 * MIB, vrampool.stats()
        assert vrampool.pool().in_use == 0, vrampool.stats()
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
