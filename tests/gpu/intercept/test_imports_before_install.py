"""An import may take the driver's addresses before the watch is there. Its status must tell the truth."""

import pytest
from support.launching import needs, run

# With no adapter, each sets `is_seen` by whether the library's own call to the driver reached the watch.
PROBES = {
    "torch": "is_seen = torch.cuda.mem_get_info()[1] == GIB",
    "cupy": "is_seen = cupy.cuda.runtime.memGetInfo()[1] == GIB",
    "numba.cuda": "is_seen = numba.cuda.current_context().get_memory_info().total == GIB",
    "rmm": "is_seen = rmm.mr.available_device_memory()[1] == GIB",
    "cuda.core": (
        "device = cuda.core.Device(); device.set_current(); stream = device.create_stream(); "
        "buffer = device.allocate(8 * MIB, stream=stream); is_seen = vrampool.pool().in_use >= buffer.size"
    ),
    "jax": (
        "array = jax.numpy.ones(2 * MIB).block_until_ready(); "
        "is_seen = vrampool.pool().in_use >= array.nbytes"
    ),
}
PACKAGES = {"numba.cuda": "numba_cuda", "cuda.core": "cuda"}


@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=needs(PACKAGES.get(name, name))) for name in PROBES]
)
def test_the_watch_is_pooled_only_if_it_sees_the_library(module):
    code = f"""
        import {module}

        try:
            state, reason = vrampool.install("driver", limit=GIB)["driver"]
        except vrampool.Error as error:
            state, reason = "left out", str(error)
        print("after importing {module}, the watch is", state, "-", reason)
        {PROBES[module]}
        assert (state, is_seen) in [("pooled", True), ("left out", False)], (state, reason, is_seen)
        assert state == "pooled" or "{module}" != "torch", "most programs import PyTorch first: " + reason
    """
    run(code, XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false")
