"""PyTorch's graph pools and MemPools, whose segments come from the pool."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GIB, MIB, stall
from support.pytorch import assert_books_agree, branching_step, cap_at, take, users_allocator

import vrampool


def captured(torch, work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def test_reduce_overhead_runs_on_the_pool(torch):
    torch._inductor.config.triton.slow_path_cudagraph_asserts = True
    branching_step(torch)(1, 1, 1, -1, -1, -1, 1, -1)
    assert any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())
    assert (vrampool.stats().outside, os.environ["NCCL_GRAPH_REGISTER"]) == ({}, "0")
    assert_books_agree(torch)


@pytest.mark.new_process(PYTORCH_ALLOC_CONF="expandable_segments:True")
def test_expandable_segments_are_kept_under_the_cap_until_there_is_a_limit(torch):
    shared = torch.cuda.graph_pool_handle()
    cap_at(torch, GIB)
    graphs = [
        captured(torch, lambda size=size: take(torch, size * MIB).fill_(1)[:8].sum(), pool=shared)
        for size in range(32, 513, 32)
    ]
    assert 512 * MIB <= vrampool.stats().outside["torch"] <= torch.cuda.max_memory_reserved() < 600 * MIB
    assert_books_agree(torch)
    kept = take(torch, 300 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        captured(torch, lambda: take(torch, 300 * MIB))
    assert torch.cuda.get_per_process_memory_fraction() == GIB / vrampool.device_memory()[1]

    del graphs, kept
    vrampool.pool().limit = "256MiB"
    with pytest.warns(UserWarning, match="take plain segments"):
        graph = captured(torch, lambda: take(torch, 200 * MIB).fill_(1))
    assert vrampool.stats().in_use >= graph[1].nbytes
    with pytest.raises(torch.OutOfMemoryError, match="limit of 256"):
        captured(torch, lambda: take(torch, 200 * MIB))


def test_memory_from_elsewhere_does_not_come_on_top_of_the_cache_past_the_cap(torch):
    cap_at(torch, GIB)
    allocator = users_allocator(torch)
    private = torch.cuda.MemPool(allocator)
    take(torch, 900 * MIB)
    with torch.cuda.use_mem_pool(private):
        kept = take(torch, 900 * MIB)
    assert kept.nbytes <= torch.cuda.memory_reserved() <= GIB


def test_a_segment_is_counted_once_and_outlives_its_first_tensor(torch, tmp_path):
    private, ordinary = torch.cuda.MemPool(), take(torch, 100 * MIB)
    with vrampool.record(tmp_path / "trace.csv"), torch.cuda.use_mem_pool(private):
        first, second = take(torch, 2 * MIB), take(torch, 4 * MIB).fill_(5)
    assert f",{20 * MIB}," in (tmp_path / "trace.csv").read_text()
    (segment,) = private.snapshot()
    assert segment["address"] == first.data_ptr()
    assert (vrampool.stats().by_library, vrampool.stats().outside) == ({"torch": 120 * MIB}, {})
    assert torch.cuda.memory_allocated() == torch.cuda.max_memory_allocated() == 106 * MIB
    assert_books_agree(torch)
    with pytest.raises(ValueError, match="not a live block"):
        vrampool.record_stream(first, torch.cuda.Stream())

    del first, ordinary
    assert vrampool.stats().in_use == 20 * MIB
    take(torch, 120 * MIB).fill_(7)
    assert second.max().item() == 5
    assert torch.cuda.max_memory_allocated() == 124 * MIB
    del second, private
    assert vrampool.stats().in_use == torch.cuda.memory_allocated() == 0
    assert_books_agree(torch)


@pytest.mark.parametrize("cap", ["limit", "fraction"])
def test_a_cap_covers_them_and_dead_graphs_make_room(torch, cap):
    cap_at(torch, GIB) if cap == "fraction" else vrampool.install("torch", limit=GIB)
    graph, result = captured(torch, lambda: take(torch, 700 * MIB).fill_(1))
    with pytest.raises(torch.OutOfMemoryError, match="limit"):
        take(torch, 700 * MIB)
    del graph, result
    kept = take(torch, 700 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="limit"):
        captured(torch, lambda: take(torch, 700 * MIB))
    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 700"):
            take(torch, 700 * MIB)
        del kept
        assert take(torch, 700 * MIB).fill_(2).max().item() == 2
    assert torch.cuda.memory_stats()["num_ooms"] == 3
    assert torch.cuda.max_memory_reserved() <= GIB


def test_a_dead_graphs_memory_is_safe_until_its_last_replay_ends(torch):
    total, busy = torch.zeros((), device="cuda"), torch.cuda.Stream()

    def work():
        ones = torch.ones(16 * MIB, device="cuda")
        torch.cuda._sleep(500_000_000)
        total.copy_(ones.max())

    work()
    graph, _ = captured(torch, work)
    total.zero_()
    vrampool.pool().limit = "120MiB"
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        graph.replay()
    del graph
    successor = torch.full((16 * MIB,), 7.0, device="cuda")
    torch.cuda.synchronize()
    assert (total.item(), successor.min().item()) == (1, 7)


def test_recorded_private_tensors_are_safe_and_come_back(torch):
    private, reader, seen = torch.cuda.MemPool(), torch.cuda.Stream(), take(torch, 32 * MIB)
    stall(torch, reader, 0)
    for _ in range(8):
        with torch.cuda.use_mem_pool(private):
            source = take(torch, 32 * MIB).fill_(1)
        torch.cuda.synchronize()
        stall(torch, reader, 0.05)
        with torch.cuda.stream(reader):
            seen.copy_(source)
        source.record_stream(reader)
        del source
        with torch.cuda.use_mem_pool(private):
            take(torch, 32 * MIB).fill_(7)
        torch.cuda.synchronize()
        assert seen.max().item() == 1
    assert len(private.snapshot()) == 2


def test_a_users_allocator_stays_outside_but_under_pytorchs_cap_and_a_pool_may_lend(torch):
    own = torch.cuda.MemPool(users_allocator(torch))
    cap_at(torch, GIB)
    vrampool.pool().limit = "800MiB"
    with torch.cuda.use_mem_pool(own):
        outside = take(torch, 400 * MIB)
    assert (vrampool.stats().in_use, list(vrampool.stats().outside.values())) == (0, [400 * MIB])
    assert_books_agree(torch, by_users_allocator=400 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        take(torch, 700 * MIB)
    inside = take(torch, 400 * MIB)
    with torch.cuda.use_mem_pool(own), pytest.raises(torch.OutOfMemoryError):
        take(torch, 400 * MIB)
    del outside, inside, own
    assert vrampool.stats().outside == {}

    lender = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(lender):
        address = take(torch, 700 * MIB).data_ptr()
    busy = torch.cuda.Stream()
    stall(torch, busy, 2)
    with torch.cuda.stream(busy):
        take(torch, 64 * MIB)
    assert take(torch, 300 * MIB).data_ptr() == address
    torch.cuda.current_stream().synchronize()
    assert not busy.query()
    assert lender.use_count() == 1
    assert_books_agree(torch)


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("debug", marks=pytest.mark.new_process(VRAMPOOL_DEBUG="1")),
        pytest.param("slabs", marks=pytest.mark.new_process(VRAMPOOL_MAPPING="slabs")),
    ],
)
def test_graphs_that_share_a_pool_replay_rightly(torch, mode):
    weight = torch.full((1024, 1024), 2.0, device="cuda")
    (weight @ weight).sum()
    first, product = captured(torch, lambda: (weight + 1) @ weight)
    second, total = captured(torch, lambda: (product * 2).mean(), pool=first.pool())
    for value in (1.0, 3.0):
        weight.fill_(value)
        torch.cuda.empty_cache()
        bystander = take(torch, 64 * MIB).fill_(7)
        first.replay()
        second.replay()
        assert (total.item(), bystander.min().item()) == (2048 * value * (value + 1), 7)
    assert_books_agree(torch)


def test_threads_fill_their_own_pools_while_one_trims_and_lines_are_recorded(torch, tmp_path):
    def fill(value):
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.use_mem_pool(pools[value]):
            tensors = [take(torch, size * MIB).fill_(value) for size in range(1, 30)]
            return all(tensor.min().item() == tensor.max().item() == value for tensor in tensors)

    pools = [torch.cuda.MemPool() for _ in range(3)]
    with vrampool.record(tmp_path / "trace.csv", lines=True), ThreadPoolExecutor() as threads:
        results = [threads.submit(fill, value) for value in range(3)]
        while not all(result.done() for result in results):
            take(torch, 32 * MIB).fill_(9)
            torch.cuda.memory_stats()
            torch.cuda.empty_cache()
    assert all(result.result() for result in results)
    assert_books_agree(torch)
