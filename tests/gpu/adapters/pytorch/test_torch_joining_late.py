"""install() after PyTorch has started CUDA, as in a notebook."""

import os

import pytest
from support import GIB, MIB, stall
from support.pytorch import assert_books_agree, branching_step, cap_at, take

import vrampool


@pytest.fixture
def torch():
    """Not on the pool yet."""
    return pytest.importorskip("torch") if "TEST_IS_IN_NEW_PROCESS" in os.environ else None


def test_graphs_and_their_trees_carry_on(torch):
    x, graph, private = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    compare = branching_step(torch)
    compare(1, 1)
    with torch.cuda.graph(graph):
        doubled = x * 2
    vrampool.install("torch")
    compare(1, -1, -1, -1, 1, -1)
    later = torch.cuda.CUDAGraph()
    with torch.cuda.graph(later, pool=graph.pool()):
        result = doubled + 1
    with torch.cuda.use_mem_pool(private):
        x.copy_(x * 3)
    graph.replay()
    later.replay()
    assert result.min().item() == 7
    assert_books_agree(torch)
    del graph, later, private


def test_earlier_tensors_count_as_outside_and_under_the_cap_until_they_go(torch):
    cap_at(torch, GIB)
    take(torch, 800 * MIB)
    torch.cuda.empty_cache()
    old, resized, private = take(torch, 600 * MIB).fill_(3), take(torch, 0), torch.cuda.MemPool()
    assert vrampool.install()["torch"].state == "pooled"
    new = take(torch, 100 * MIB)
    assert (vrampool.stats().in_use, vrampool.stats().outside) == (100 * MIB, {"torch": 600 * MIB})
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (700 * MIB, 800 * MIB)
    assert_books_agree(torch)
    with pytest.raises(torch.OutOfMemoryError):
        take(torch, 600 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        resized.resize_(400 * MIB)
    with torch.cuda.use_mem_pool(private), pytest.raises(torch.OutOfMemoryError):
        take(torch, 400 * MIB)
    assert old[-1].item() == 3
    del old
    assert take(torch, 900 * MIB).nbytes + new.nbytes == vrampool.stats().peak_in_use
    assert vrampool.stats().outside == {}
    assert_books_agree(torch)


def test_their_memory_goes_before_the_pool_grows_but_nobody_waits_for_that(torch):
    old, busy = take(torch, 600 * MIB), torch.cuda.Stream()
    stall(torch, busy, 0)
    torch.cuda.memory._record_memory_history()
    with pytest.warns(RuntimeWarning, match="history was started before"):
        vrampool.install("torch")
    take(torch, 1)
    stall(torch, busy, 2)
    del old
    kept = take(torch, 64 * MIB)
    assert not busy.query()
    busy.synchronize()
    take(torch, 600 * MIB)
    assert torch.cuda.memory_reserved() < kept.nbytes + 620 * MIB


def test_earlier_tensors_keep_their_streams_and_may_be_resized(torch):
    def pinned(value):
        return torch.empty(16 * MIB, dtype=torch.uint8, pin_memory=True).fill_(value)

    reader, from_device, from_host = torch.cuda.Stream(), take(torch, 16 * MIB), take(torch, 16 * MIB)
    old, resized, old_pinned = take(torch, 16 * MIB).fill_(1), take(torch, 16 * MIB), pinned(2)
    stall(torch, reader, 0)
    resized.untyped_storage().resize_(0)
    vrampool.install("torch")
    assert vrampool.pool("pinned").stats().outside == {"torch": 16 * MIB}
    torch.cuda.synchronize()
    stall(torch, reader, 0.5)
    with torch.cuda.stream(reader):
        from_device.copy_(old)
        from_host.copy_(old_pinned, non_blocking=True)
    old.record_stream(reader)
    del old, old_pinned
    resized.untyped_storage().resize_(16 * MIB)
    resized.fill_(7)
    new_pinned = pinned(7)
    torch.cuda.synchronize()
    assert (from_device.max().item(), from_host.max().item()) == (1, 2)
    stats = vrampool.pool("pinned").free_unused()
    assert (stats.by_library, stats.outside) == ({"torch": new_pinned.nbytes}, {})
    assert_books_agree(torch)
