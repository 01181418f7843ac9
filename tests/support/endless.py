"""A real stream that stays busy for as long as a test needs."""

import contextlib

# It gives up in the end, so that a wait for it is a failure and no hang.
SOURCE = """extern "C" __global__ void endless(volatile char* is_over, unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (!*is_over && now - start < nanoseconds);
}"""


@contextlib.contextmanager
def endless_stream(most_seconds=15):
    """Fails if the block waits for it. Loading a kernel would, on any allocator: run each one before."""
    import cupy

    flag, stream = cupy.cuda.PinnedMemory(1), cupy.cuda.Stream(non_blocking=True)
    is_over = memoryview(cupy.cuda.PinnedMemoryPointer(flag, 0))
    is_over[0] = 0
    cupy.RawKernel(SOURCE, "endless")(
        (1,), (1,), (cupy.uint64(flag.ptr), cupy.uint64(most_seconds * 1e9)), stream=stream
    )
    try:
        yield
        assert not stream.done, "it waited for the endless stream"
    finally:
        is_over[0] = 1
        stream.synchronize()
