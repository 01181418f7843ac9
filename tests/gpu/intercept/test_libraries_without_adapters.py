"""Libraries that know nothing of the pool give the same results from it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import MIB
from support.launching import PROGRAMS, answer_of, launch, needs, run

NATIVE = """
import json, runpy
print(json.dumps(runpy.run_path({program!r})["result"]))
"""
POOLED = """
import gc, json, runpy
watch(everything={everything})
names = runpy.run_path({program!r})
result, while_live = names["result"], vrampool.stats()
del names
gc.collect()
print(while_live)
print(json.dumps([result, while_live.by_library, vrampool.stats().by_library]))
"""


def run_both_ways(name, everything, **variables):
    """Gives the result with no pool, and with it: the result, and each library's bytes during and after."""
    program = str(PROGRAMS / name)
    with ThreadPoolExecutor() as threads:
        native = threads.submit(run, NATIVE.format(program=program), **variables)
        pooled = run(POOLED.format(program=program, everything=everything), **variables)
    return answer_of(native.result()), *answer_of(pooled)


def cuda_wheels_on_the_library_path():
    """OpenMM looks for cuFFT and NVRTC only in the folder that it was installed in."""
    roots = wheels.submodule_search_locations if (wheels := find_spec("nvidia")) else []
    folders = [*(str(Path(root, "cu13", "lib")) for root in roots), os.environ.get("LD_LIBRARY_PATH")]
    return os.pathsep.join(filter(None, folders))


@needs("drjit")
def test_drjit_is_pooled_by_its_stream_ordered_calls(tmp_path):
    expected, result, held, _ = run_both_ways("drjit_sums.py", everything=False, HOME=tmp_path)  # its cache
    assert result == expected
    assert expected["total"] > 0
    assert held.get("libdrjit-core.so", 0) >= 32 * MIB, held


@needs("openmm")
def test_openmm_is_pooled_in_a_context_of_its_own_and_its_blocks_return():
    path = cuda_wheels_on_the_library_path()
    expected, energies, held, left = run_both_ways("openmm_melt.py", everything=True, LD_LIBRARY_PATH=path)
    assert energies == pytest.approx(expected, rel=1e-7)
    assert expected[0] != pytest.approx(expected[-1], rel=1e-4), "nothing moved"
    assert held.get("libOpenMMCUDA.so", 0) >= MIB, held
    assert sum(left.values()) == 0, left


@needs("torch")
def test_pytorch_without_its_adapter_is_under_the_limit_and_its_graphs_and_sharing_work():
    launch(sys.executable, PROGRAMS / "torch_without_adapter.py")


@needs("torch")
def test_pytorchs_async_backend_is_pooled_and_keeps_its_statistics():
    code = """
        watch("driver")
        import torch

        cuda = torch.cuda
        assert cuda.get_allocator_backend() == "cudaMallocAsync"
        kept, dropped = torch.ones(16 * MIB, device="cuda"), torch.ones(64 * MIB, device="cuda")
        figures = vrampool.pool().in_use, cuda.memory_allocated()
        assert figures == (320 * MIB, 320 * MIB), figures
        assert cuda.memory_reserved() >= 320 * MIB, cuda.memory_reserved()
        del dropped
        cuda.synchronize()
        figures = cuda.memory_allocated(), cuda.max_memory_allocated()
        assert figures == (64 * MIB, 320 * MIB), figures
        cuda.empty_cache()
        figures = vrampool.pool().reserved, cuda.memory_reserved()
        assert 64 * MIB <= min(figures) <= max(figures) <= 192 * MIB, figures
        cuda.reset_peak_memory_stats()
        assert cuda.max_memory_allocated() <= 64 * MIB, cuda.max_memory_allocated()
        assert kept.sum().item() == 16 * MIB
    """
    run(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


@needs("cupy")
def test_cupys_async_pool_is_pooled_and_keeps_its_statistics_and_its_limit():
    run("""
        watch("driver")
        import cupy

        theirs = cupy.cuda.MemoryAsyncPool()
        cupy.cuda.set_allocator(theirs.malloc)
        kept, dropped = cupy.ones(16 * MIB, "f4"), cupy.ones(64 * MIB, "f4")
        figures = vrampool.pool().in_use, theirs.used_bytes()
        assert figures == (320 * MIB, 320 * MIB), figures
        assert theirs.total_bytes() >= 320 * MIB, theirs.total_bytes()
        del dropped
        theirs.free_all_blocks()
        assert theirs.used_bytes() == 64 * MIB, theirs.used_bytes()
        figures = vrampool.pool().reserved, theirs.total_bytes()
        assert 64 * MIB <= min(figures) <= max(figures) <= 192 * MIB, figures

        theirs.set_limit(512 * MIB)  # which CuPy keeps in an attribute of the driver's pool
        assert theirs.get_limit() == 512 * MIB, theirs.get_limit()
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(GIB, "uint8")
        assert float(kept[-1]) == 1
    """)
