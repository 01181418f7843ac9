"""Ordinary programs, on which the pool must be no worse than no pool."""

import ctypes
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from support import GIB, MIB, run_python, stall
from support.loading import prefetch, upload

import vrampool

RECEIVER = """
import io, pickle, vrampool
vrampool.install()
import torch, torch.multiprocessing

class OnlyTorch(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] in ("torch", "collections"), module + " is not allowed"
        return super().find_class(module, name)

data = {data!r}
{opening}
assert tensor.sum().item() == 4 << 20
"""


@pytest.fixture
def torch():
    """As most programs get it: imported after a plain install()."""
    if "TEST_IS_IN_NEW_PROCESS" not in os.environ:
        return None
    vrampool.install()
    import torch
    import torch.multiprocessing

    assert vrampool.install()["torch"].state == "pooled"
    return torch


def empty(torch, size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def runs_out():
    return pytest.raises((MemoryError, RuntimeError), match=r"(?i)out of memory")


def in_a_graph(torch, size):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        empty(torch, size).fill_(1)


def beside_a_busy_stream(torch, work):
    busy = torch.cuda.Stream()
    stall(torch, busy, 0)  # first, since loading a kernel would wait for the busy stream
    work(4)
    torch.cuda.synchronize()
    stall(torch, busy, 3)
    work(60)
    assert not busy.query(), "it waited for an unrelated kernel"


@pytest.mark.alone
def test_prefetching_beside_a_busy_stream_neither_waits_nor_grows(torch):
    copier = torch.cuda.Stream()
    beside_a_busy_stream(torch, lambda count: prefetch(torch, count, copier))
    assert torch.cuda.max_memory_reserved() < 256 * MIB


@pytest.mark.alone
def test_pinning_beside_a_busy_stream_neither_waits_nor_grows(torch):
    target = empty(torch, 64 * MIB)
    beside_a_busy_stream(torch, lambda count: upload(torch, count, target))
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] <= 256 * MIB


def test_a_rank_works_on_while_its_receive_is_posted(tmp_path):
    def run_rank(rank):
        script = str(Path(__file__).with_name("posted_receive.py"))
        run_python(
            f"import runpy, sys; sys.argv[1:] = '{rank}', {str(tmp_path)!r}; runpy.run_path({script!r})"
        )

    with ThreadPoolExecutor() as threads:
        list(threads.map(run_rank, (0, 1)))


def test_growing_pinned_batches_stay_near_what_is_live(torch):
    for size in range(1, 101):
        batch = torch.empty(size * MIB, dtype=torch.uint8, pin_memory=True)
        batch.to("cuda", non_blocking=True)
        torch.cuda.synchronize()
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] <= 512 * MIB


@pytest.mark.new_process(PYTORCH_CUDA_ALLOC_CONF="backend:native,max_split_size_mb:512")
def test_the_settings_may_name_the_native_backend(torch):
    assert torch.ones(1000, device="cuda").sum().item() == 1000
    assert torch.cuda.get_allocator_backend() == "native"


def test_cupys_pool_is_found_through_its_allocator(cupy):
    array, pool = cupy.empty(8 * MIB, "uint8"), cupy.cuda.get_allocator().__self__
    assert pool.total_bytes() >= pool.used_bytes() >= array.nbytes


def test_the_fraction_covers_graphs(torch):
    torch.cuda.set_per_process_memory_fraction(GIB / torch.cuda.mem_get_info()[1])
    kept = empty(torch, 700 * MIB)
    with runs_out():
        in_a_graph(torch, kept.numel())


@pytest.mark.new_process(VRAMPOOL_LIMIT="2GiB")
def test_the_limit_covers_graphs_and_mem_pools(torch):
    with runs_out():
        in_a_graph(torch, 3 * GIB)
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()), runs_out():
        empty(torch, 3 * GIB)


@pytest.mark.new_process(VRAMPOOL_LIMIT="2GiB")
def test_libraries_see_the_limit_as_the_size_of_the_card(torch):
    kept, (free, total) = empty(torch, GIB), torch.cuda.mem_get_info()
    assert total == 2 * GIB < vrampool.device_memory()[1]
    assert GIB // 2 < free <= total - kept.numel()


@pytest.mark.alone
def test_unused_memory_makes_room_for_cuda_malloc(torch):
    import cupy

    empty(torch, 1)
    empty(torch, torch.cuda.mem_get_info()[0] - 24 * MIB)
    assert vrampool.device_memory()[0] < 2 * GIB, "the card has room, so this shows nothing"
    cupy.cuda.runtime.malloc(2 * GIB)
    assert sum(vrampool.stats().outside.values()) >= 2 * GIB


@pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
@pytest.mark.new_process(VRAMPOOL_LIMIT="5GiB")
def test_jax_takes_turns_with_cupy_and_pytorch(torch):
    import cupy
    import jax.numpy as jnp

    for ones in (jnp.ones, lambda n: cupy.ones(n, "f4"), lambda n: torch.ones(n, device="cuda")) * 3:
        assert float(ones(GIB)[-1]) == 1
    kept = jnp.ones(GIB).block_until_ready()
    assert vrampool.stats().by_library["jax"] >= kept.nbytes


def test_the_drivers_address_range_holds_the_whole_tensor(torch):
    tensor, base, size = empty(torch, 200 * MIB), ctypes.c_uint64(), ctypes.c_size_t()
    ask = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    for address in (tensor.data_ptr(), tensor.data_ptr() + tensor.numel() - 1):
        assert ask(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)) == 0
        assert base.value <= tensor.data_ptr() <= base.value + size.value - tensor.numel()


def test_a_snapshot_adds_up(torch):
    kept = [empty(torch, size * MIB) for size in (3, 40, 200)]
    del kept[1]
    segments = torch.cuda.memory_snapshot()
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    assert torch.cuda.memory_stats()["num_device_alloc"] > 0


def send(torch, export, opening):
    """`export` gives bytes, and the line `opening` makes `tensor` of that `data` in another process."""
    tensor = torch.ones(4 * MIB, device="cuda")
    torch.cuda.synchronize()
    run_python(RECEIVER.format(data=export(tensor), opening=opening))


def test_a_tensor_travels_as_pytorchs_arguments_with_its_device_edited(torch):
    send(
        torch,
        lambda tensor: pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(tensor)[1]),
        "sent = pickle.loads(data)\n"
        "tensor = torch.multiprocessing.reductions.rebuild_cuda_tensor(*sent[:6], 0, *sent[7:])",
    )


def test_a_storage_travels_by_its_own_methods(torch):
    send(
        torch,
        lambda tensor: pickle.dumps(tensor.untyped_storage()._share_cuda_()),
        "torch.cuda.init()\n"
        "storage = torch.UntypedStorage._new_shared_cuda(*pickle.loads(data))\n"
        "tensor = torch.empty(0, device='cuda').set_(storage)",
    )


@pytest.mark.new_process(VRAMPOOL_SHARING="torch")
def test_a_tensor_travels_to_an_unpickler_that_allows_only_pytorch(torch):
    opening = "tensor = OnlyTorch(io.BytesIO(data)).load()"
    send(torch, lambda tensor: bytes(ForkingPickler.dumps(tensor)), opening)


def test_a_tensor_travels_as_a_legacy_handle(torch):
    def export(tensor):
        import cupy

        return cupy.cuda.runtime.ipcGetMemHandle(tensor.data_ptr())

    send(
        torch,
        export,
        "import cupy\n"
        "memory = cupy.cuda.UnownedMemory(cupy.cuda.runtime.ipcOpenMemHandle(data), 16 << 20, None)\n"
        "tensor = cupy.ndarray(4 << 20, 'f4', cupy.cuda.MemoryPointer(memory, 0))",
    )


@pytest.mark.new_process
def test_pytorch_joins_after_cuda_has_started():
    import torch

    old = torch.ones(8, device="cuda")
    vrampool.install("torch")
    new = old.repeat(MIB)
    del old
    assert vrampool.stats().by_library["torch"] >= new.nbytes == 32 * MIB
