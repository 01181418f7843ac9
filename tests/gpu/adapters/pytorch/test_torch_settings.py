"""PyTorch's allocator settings keep their meaning."""

import os
import warnings

import pytest
from support import GIB, MIB, run_python
from support.pytorch import assert_books_agree, take, users_allocator

import vrampool

HARMLESS = (
    "backend:native,max_split_size_mb:64,max_non_split_rounding_mb:32,large_segment_size_mb:24,"
    "garbage_collection_threshold:0.6,roundup_power2_divisions:[64:2,>:4],expandable_segments:False,"
    "release_lock_on_cudamalloc:True,graph_capture_record_stream_reuse:True,pinned_num_register_threads:2,"
    "pinned_use_cuda_host_register:True,pinned_use_background_threads:True"
)


@pytest.mark.parametrize("source", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "a call"])
def test_the_cap_holds_and_the_rest_is_harmless(torch, source):
    settings = f"{HARMLESS},per_process_memory_fraction:{GIB / vrampool.device_memory()[1]}"
    change = torch._C._accelerator_setAllocatorSettings
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        change(settings) if source == "a call" else os.environ.update({source: settings})
        kept = torch.ones(150 * MIB).pin_memory().to("cuda", non_blocking=True)
        change(settings)
    with pytest.raises(torch.OutOfMemoryError, match=r"allowed; .*torch's own limit"):
        take(torch, 600 * MIB)
    graph, private = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    with torch.cuda.graph(graph):
        result = kept[:MIB] * 2
    graph.replay()
    assert result.min().item() == 2
    with torch.cuda.use_mem_pool(private):  # the second fits only once the first's segment has gone
        take(torch, 256 * MIB)
        take(torch, 320 * MIB)
    assert (torch.cuda.get_allocator_backend(), vrampool.stats().outside) == ("native", {})
    assert_books_agree(torch)

    with pytest.warns(RuntimeWarning, match="changes nothing"):
        change("per_process_memory_fraction:0.001")
    with pytest.warns(RuntimeWarning, match="pinned_reserve_segment_size_mb has no effect"):
        change("pinned_reserve_segment_size_mb:64")
    with pytest.raises(ValueError, match="Unrecognized key 'nonsense'"):
        change("nonsense:1")
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert take(torch, GIB).nbytes == GIB


@pytest.mark.parametrize("settings", ["nonsense:1", "per_process_memory_fraction:2"])
def test_a_bad_setting_gets_pytorchs_own_error(settings):
    def complaint(start):
        code = f"{start}; import torch; torch.ones(1, device='cuda')"
        return run_python(code, check=False, PYTORCH_ALLOC_CONF=settings).stderr.strip().splitlines()[-1:]

    assert complaint("import vrampool; vrampool.install('torch')") == complaint("pass") != []


@pytest.mark.new_process(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
def test_variables_that_defeat_the_pool_are_warned_of_when_cuda_starts(torch):
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    with (
        pytest.warns(RuntimeWarning, match="bypasses vrampool and its limit"),
        pytest.warns(RuntimeWarning, match="REGISTER_ALLOCATOR_HOOK is on"),
    ):
        tensor = torch.ones(8, device="cuda")
    assert (tensor.sum().item(), vrampool.stats().in_use) == (8, 0)


@pytest.mark.new_process(VRAMPOOL_LIMIT="1GiB")
def test_another_allocator_may_take_over_and_the_limit_says_so(torch):
    with pytest.warns(RuntimeWarning, match="limit does not cover it"):
        torch.cuda.change_current_allocator(torch.cuda.memory._CUDAAllocator(users_allocator(torch)))
    assert vrampool.install()["torch"].state == "left out"
    torch.cuda.synchronize()  # so that the allocator has a context
    assert (torch.ones(8, device="cuda").sum().item(), vrampool.stats().in_use) == (8, 0)
