"""JAX under the watch: beside other libraries, and in training."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launching import answer_of, needs, run

pytestmark = needs("jax")

TRAIN = """
import json, threading
from concurrent.futures import ThreadPoolExecutor
from benchmarks.watched.jax_training import Training
from support.children import eventually
"""
ON_ITS_OWN = """
training = Training()
print(json.dumps([float(training.step()) for _ in range(100)]))
"""
POOLED = """
watch("jax")
training = Training()
losses = [float(training.step()) for _ in range(100)]
assert vrampool.stats().by_library.get("jax", 0) >= training.nbytes, vrampool.stats()
print(json.dumps(losses))
"""
DISTURBED = """
watch("jax")
training, is_over, trims = Training(), threading.Event(), []

def grow_and_trim():
    while not is_over.is_set():
        vrampool.pool().allocate((1 + len(trims) % 7) * 24 * MIB).free()
        trims.append(vrampool.free_unused().reserved)

with ThreadPoolExecutor() as threads:
    disturber, losses = threads.submit(grow_and_trim), []
    try:
        for _ in range(10):  # the first steps compile and capture
            seen = len(trims)
            losses += [training.step() for _ in range(10)]
            eventually(lambda: len(trims) > seen or disturber.done())
    finally:
        is_over.set()
    disturber.result()
assert min(trims) < vrampool.stats().peak_reserved, "nothing went back, so this shows nothing"
print(len(trims), "trims")
print(json.dumps([float(loss) for loss in losses]))
"""


@needs("torch", "cupy")
def test_four_libraries_take_4_gib_in_turn_under_a_limit_of_4_5(plain_library):
    code = """
        watch(everything=True, limit="4.5GiB")
        import cupy, jax.numpy as jnp, plain, torch

        SIZE = 4 * GIB

        def require_held(library):
            assert vrampool.stats().by_library.get(library, 0) >= SIZE, vrampool.stats()

        def with_jax(value):
            array = jnp.full(SIZE // 4, value, jnp.float32).block_until_ready()
            require_held("jax")
            # Not by JAX, which may copy an operation's input to tune it.
            return plain.last_of(array.unsafe_buffer_pointer(), SIZE)

        def with_torch(value):
            tensor = torch.full((SIZE // 4,), value, device="cuda")
            require_held("torch")
            return tensor[-1].item()

        def with_cupy(value):
            array = cupy.full(SIZE // 4, value, "f4")
            require_held("cupy")
            return float(array[-1])

        def with_cuda_malloc(value):
            plain.fill(block := plain.take(SIZE), SIZE, value)
            require_held(plain.NAME)
            last = plain.last_of(block, SIZE)
            plain.drop(block)
            return last

        turns = [with_jax, with_torch, with_cupy, with_cuda_malloc]
        for value, take in enumerate(turns * 2 + turns[::-1], 1):
            print(take.__name__, flush=True)
            assert take(float(value)) == value
        assert SIZE <= vrampool.stats().peak_reserved <= 4.5 * GIB, vrampool.stats()
    """
    run(code, PLAIN_LIBRARY=plain_library)


def test_training_gives_the_losses_of_its_own_allocator_also_while_the_pool_grows_and_trims():
    with ThreadPoolExecutor() as threads:
        runs = [
            threads.submit(run, TRAIN + ON_ITS_OWN, XLA_PYTHON_CLIENT_PREALLOCATE="false"),
            threads.submit(run, TRAIN + POOLED),
            threads.submit(run, TRAIN + DISTURBED),
        ]
    expected, pooled, disturbed = (answer_of(each.result()) for each in runs)
    assert expected[-1] < 0.9 * expected[0]
    # Each process tunes its own kernels, and those may add in another order.
    assert pooled == pytest.approx(expected, rel=2e-5)
    assert disturbed == pytest.approx(expected, rel=2e-5)
