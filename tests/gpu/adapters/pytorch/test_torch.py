"""PyTorch on the pool."""

import gc
import pickle
import re

import pytest
from support import GIB, MIB, stall
from support.pytorch import cap_at, take

import vrampool


def test_its_statistics_keep_their_meaning(torch, cupy):
    tensor, array = take(torch, 64 * MIB), cupy.empty(32 * MIB, "uint8")
    take(torch, 16 * MIB)
    assert vrampool.stats().by_library == {"torch": tensor.nbytes, "cupy": array.nbytes}
    for module in (torch.cuda, torch.accelerator):
        assert module.memory_allocated() == 64 * MIB
        assert module.memory_reserved() == module.max_memory_allocated() == 80 * MIB
    torch.cuda.reset_peak_memory_stats()
    torch.accelerator.empty_cache()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_reserved() == 64 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    vrampool.pool().reserve("256MiB")
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    assert vrampool.pool().reserved == 256 * MIB


def test_running_out_raises_its_own_class_and_tells_observers(torch, cupy):
    array, seen = cupy.empty(600 * MIB, "uint8"), []
    vrampool.pool().limit = GIB
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda *details: seen.append(details[1]))
    with pytest.raises(
        torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 500"
    ) as failure:
        take(torch, 500 * MIB)
    for fact in ["for 500.00 MiB", "limit of 1.00 GiB", "cupy 600.00 MiB", "others hold"]:
        assert fact in str(failure.value)
    assert re.search(r"(Process \d+|this process) has .* memory in use", str(failure.value))
    assert (seen, torch.cuda.memory_stats()["num_ooms"]) == ([500 * MIB], 1)
    del array
    assert take(torch, 500 * MIB).fill_(1).max().item() == 1

    vrampool.pool().limit = None
    cap_at(torch, GIB)
    with pytest.raises(torch.OutOfMemoryError, match="torch's own limit"):
        take(torch, 2 * GIB)
    assert cupy.empty(2 * GIB, "uint8").nbytes == 2 * GIB


def test_two_libraries_take_turns_with_one_stretch_of_memory(torch, cupy):
    for _ in range(20):
        take(torch, 600 * MIB)
        cupy.empty(600 * MIB, "uint8")
    assert vrampool.stats().peak_reserved < 620 * MIB


def test_a_slow_recorded_stream_under_a_limit_reads_the_right_data(torch):
    slow, sums = torch.cuda.Stream(), torch.zeros(50, device="cuda")
    vrampool.pool().limit = "256MiB"
    for number in range(50):
        block = torch.full((16 * MIB,), float(number), device="cuda")
        slow.wait_stream(torch.cuda.current_stream())
        stall(torch, slow, 0.01)
        with torch.cuda.stream(slow):
            sums[number] = block.max()
        block.record_stream(slow)
        del block
    torch.cuda.synchronize()
    assert sums.tolist() == list(range(50))


@pytest.mark.parametrize(
    "mapping",
    [pytest.param(m, marks=pytest.mark.new_process(VRAMPOOL_MAPPING=m)) for m in ("pages", "slabs")],
)
def test_an_unrecorded_reader_is_safe_from_other_streams_and_from_trimming(torch, mapping):
    reader, third = torch.cuda.Stream(), torch.cuda.Stream()
    block, result = torch.ones(16 * MIB, device="cuda"), torch.zeros(16 * MIB, device="cuda")
    assert vrampool.pool()._native.maps_pages == (mapping == "pages")
    stall(torch, reader, 0)
    torch.cuda.synchronize()
    stall(torch, reader)
    with torch.cuda.stream(reader):
        result.copy_(block)
    del block
    with torch.cuda.stream(third):
        successor = torch.full((16 * MIB,), 7.0, device="cuda")
    assert vrampool.stats().pending >= 64 * MIB
    assert vrampool.free_unused().pending == 0
    assert (result.max().item(), successor.min().item()) == (1, 7)


def test_a_graph_survives_what_the_pool_does_during_and_after_its_capture(torch):
    older, spare = torch.full((MIB,), 3.0, device="cuda"), take(torch, 64 * MIB)
    graph = torch.cuda.CUDAGraph()
    (older * 2).sum()
    vrampool.pool().release_after = 0
    with torch.cuda.graph(graph):
        result = older * 2
        del older, spare
        vrampool.free_unused()
        vrampool.pool().allocate(128 * MIB).free()
    newcomers = [torch.full((MIB,), 7.0, device="cuda") for _ in range(40)]
    assert vrampool.free_unused().in_use >= 41 * result.nbytes
    graph.replay()
    assert result.min().item() == result.max().item() == 6
    assert all((tensor == 7).all() for tensor in newcomers)
    del graph, result, newcomers
    gc.collect()
    torch.cuda.synchronize()
    stats = vrampool.free_unused()
    assert (stats.outside, stats.pending, stats.reserved) == ({}, 0, 0)


def test_a_capture_that_fails_leaves_the_pool_working(torch):
    tensor = torch.ones(MIB, device="cuda")
    with pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        (tensor * 2).sum().item()
    torch.cuda.set_stream(torch.cuda.default_stream())
    take(torch, 64 * MIB)
    stats = vrampool.free_unused()  # PyTorch never releases the segments of a failed capture
    assert stats.reserved < stats.in_use + 16 * MIB < 64 * MIB


def test_snapshots_and_the_profiler_see_its_tensors(torch, tmp_path):
    torch.cuda.memory._record_memory_history()
    kept = take(torch, 12_345_856)
    take(torch, 1000)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    (block,) = [block for block in blocks if block["state"] != "inactive"]
    assert (block["address"], block["size"]) == (kept.data_ptr(), kept.nbytes)
    assert "take" in [frame["name"] for frame in block["frames"]]
    events = [(event["action"], event["size"]) for event in snapshot["device_traces"][0]]
    assert events.index(("alloc", 1000)) < events.index(("free_completed", 1000))
    viewer = torch.cuda._memory_viz
    assert all(
        show(snapshot) for show in (viewer.trace, viewer.segsum, viewer.trace_plot, viewer.segment_plot)
    )
    torch.cuda.memory._record_memory_history(None)

    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        take(torch, 5 * MIB)
    assert 5 * MIB in [event.device_memory_usage for event in profile.events()]


def test_arrays_of_the_pool_cross_to_both_libraries(torch, cupy):
    stream = torch.cuda.Stream()
    array = vrampool.empty((3, 4), torch.float32, stream=stream)
    tensor = torch.from_dlpack(array).fill_(2)
    assert cupy.asarray(array).data.ptr == cupy.from_dlpack(array).data.ptr == tensor.data_ptr()
    vrampool.record_stream(tensor[1:], cupy.cuda.Stream())
    vrampool.record_stream(cupy.ones(8)[4:], torch.Stream())
    del array
    assert tensor.sum().item() == 24
    del tensor
    assert vrampool.stats().by_library["python"] == 0


def test_while_caching_is_off_memory_is_the_drivers_and_private_tensors_may_be_dropped(torch, cupy):
    private = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        first, second, third = (torch.full((256,), float(value), device="cuda") for value in range(3))
    torch.cuda.memory.caching_allocator_enable(False)
    in_use = vrampool.pool().in_use
    uncached, raw = torch.ones(256, device="cuda"), torch.cuda.caching_allocator_alloc(MIB)
    assert vrampool.pool().in_use == in_use
    assert cupy.cuda.runtime.ipcGetMemHandle(raw)
    torch.cuda.caching_allocator_delete(raw)
    del first, third
    assert (second + uncached).sum().item() == 512
    torch.cuda.memory.caching_allocator_enable(True)
    assert torch.cuda.memory_allocated() == second.nbytes
    vrampool.pool().limit = GIB
    with pytest.warns(RuntimeWarning, match="bypasses vrampool and its limit"):
        torch.cuda.memory.caching_allocator_enable(False)


def test_a_pinned_tensor_waits_for_the_streams_that_copied_it_and_for_no_other(torch):
    def pinned(value):
        return torch.empty(16 * MIB, dtype=torch.uint8, pin_memory=True).fill_(value)

    copier, unrelated, target = torch.cuda.Stream(), torch.cuda.Stream(), take(torch, 8 * MIB)
    stall(torch, copier, 0)
    spare, source = pinned(0), pinned(1)
    del spare
    torch.cuda.synchronize()
    stall(torch, unrelated, 3)
    stall(torch, copier, 0.5)
    with torch.cuda.stream(copier):
        target.copy_(source[8 * MIB :], non_blocking=True)
    address = source.data_ptr()
    del source
    assert address not in [pinned(7).data_ptr() for _ in range(3)]
    assert not copier.query()
    copier.synchronize()
    assert address in [tensor.data_ptr() for tensor in (pinned(7), pinned(7))]
    assert not unrelated.query()
    assert target.max().item() == 1
    stats = torch.cuda.host_memory_stats()
    assert (stats["active_bytes.current"], stats["active_bytes.peak"]) == (0, 32 * MIB)
    assert stats["num_host_alloc"] > 0


@pytest.mark.new_process(TORCH_CUDA_SANITIZER="1")
def test_its_sanitizer_finds_a_real_race_and_none_in_a_reused_block(torch):
    other = torch.cuda.Stream()
    start = torch.ones(4 * MIB, device="cuda").data_ptr()
    while vrampool.stats().pending:  # unlike a synchronise, the sanitizer does not see this wait
        pass
    with torch.cuda.stream(other):
        reused = torch.ones(4 * MIB, device="cuda")
    assert reused.data_ptr() == start
    with pytest.raises(torch.cuda._sanitizer.CUDASanitizerErrors):
        reused.add_(1)


@pytest.mark.new_process(TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1")
def test_it_is_left_out_if_nccl_registers_its_segments():
    with pytest.raises(vrampool.Error, match="REGISTER_ALLOCATOR_HOOK is on"):
        vrampool.install("torch")


def test_a_borrowed_stream_is_not_kept_past_the_call(torch, cupy):
    from numba import cuda

    owner, own = cupy.cuda.Stream(), torch.cuda.Stream()
    borrowed = torch.cuda.get_stream_from_external(owner.ptr)
    for stream in (borrowed, cupy.cuda.Stream.from_external(borrowed), cuda.external_stream(owner.ptr)):
        assert vrampool.pool().allocate(MIB, stream)._stream.later is None
    for stream in (owner, own, cupy.cuda.Stream.from_external(own), cuda.stream()):
        assert vrampool.pool().allocate(MIB, stream)._stream.later is not None
