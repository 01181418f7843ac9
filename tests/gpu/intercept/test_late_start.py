"""install() after the libraries have started, and have the driver's addresses."""

import sys

import pytest
from support.launching import PROGRAMS, answer_of, launch, needs, run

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
def test_the_watch_sees_a_library_that_has_used_the_gpu(module):
    code = f"""
        import {module}

        {PROBES[module]}
        assert not is_seen
        watch("driver", limit=GIB)
        {PROBES[module]}
        assert is_seen
    """
    run(code, XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false")


@needs("torch", "cupy", "jax", "numba_cuda", "triton")
def test_it_counts_as_many_launches_as_the_profiler(tmp_path):
    counts = answer_of(launch(sys.executable, PROGRAMS / "launch_counts.py", tmp_path))
    assert len(counts) == 11
    assert {name: both for name, both in counts.items() if not both[0] == both[1] >= 5} == {}


@needs("torch")
@pytest.mark.parametrize("libraries", ["", "'torch'"])
def test_it_starts_under_a_profiler_and_beside_launches_and_wakes_a_sleeper(libraries):
    run(f"""
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor

        def add(is_done):
            with torch.cuda.stream(torch.cuda.Stream()):
                total, count = torch.zeros(1, dtype=torch.int64, device="cuda"), 0
                while not is_done.is_set():
                    total += 1
                    count += 1
                    has_begun.set()
                return total.item() == count

        has_begun, is_done = threading.Event(), threading.Event()
        torch.ones(1, device="cuda")
        with ThreadPoolExecutor(3) as threads:
            results = [threads.submit(add, is_done) for _ in range(3)]
            has_begun.wait()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
                vrampool._core.start_watch()
            vrampool.install({libraries})
            is_done.set()
        assert all(result.result() for result in results)

        vrampool.pool().limit = 2 * GIB
        assert torch.cuda.mem_get_info()[1] == 2 * GIB
        tensor = torch.ones(MIB, device="cuda")
        assert vrampool.sleep().reserved == 0
        assert tensor.add_(1)[-1].item() == 2
    """)
