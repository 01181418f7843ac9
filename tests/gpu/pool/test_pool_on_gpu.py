"""The suites that every back end must pass, and the recorded traces."""

import pytest
from support import MIB, run_python
from support.suites.device import *  # noqa: F403
from support.suites.pool import *  # noqa: F403
from support.traces import PEAK_LIVE, TRACES, figures

import vrampool


@pytest.mark.alone
@pytest.mark.parametrize("name", PEAK_LIVE)
def test_a_trace_gives_the_same_figures_as_on_the_simulated_device(name):
    arguments = [TRACES / f"{name}.csv.gz", "--passes", 4, "--limit", PEAK_LIVE[name] * 102 // 100]
    on_gpu, simulated = figures(*arguments), figures(*arguments, VRAMPOOL_BACKEND="simulated")
    assert on_gpu == simulated | {"backend": "cuda"}


def test_a_low_number_is_not_taken_for_a_stream(pool):
    with pytest.raises(vrampool.Error, match="not a stream handle"):
        pool.allocate(MIB, stream=7)


def test_a_stream_of_another_context_can_be_waited_for():
    """As a second GPU's would be."""
    code = """
        import ctypes, vrampool
        from vrampool import _core

        vrampool.pool().allocate(1)
        cuda, context, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
        assert cuda.cuStreamCreate(ctypes.byref(stream), 0) == 0
        mark = _core.Mark(0, stream.value)
        mark.wait_on_host()
        print(mark.has_finished())
    """
    assert run_python(code).stdout == "True\n"


def test_import_and_install_do_not_start_cuda():
    code = """
        import ctypes, vrampool
        vrampool.install(limit="90%")
        import cupy, torch
        assert {vrampool.install()[name].state for name in ("torch", "cupy")} == {"pooled"}
        print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    """
    not_initialised = "3"
    assert run_python(code).stdout.strip() == not_initialised


def test_exit_is_silent_with_arrays_live_and_a_fork_is_harmless():
    code = """
        import os, sys, warnings, cupy, torch, vrampool
        warnings.simplefilter("ignore", DeprecationWarning)
        vrampool.install("torch", "cupy")
        vrampool.pool().release_after = 0
        tensor, array, buffer = torch.ones(9, device="cuda"), cupy.ones(9), vrampool.pool().allocate(9)
        if os.fork() == 0:
            del tensor, array, buffer
            os._exit(0)
        print(os.wait()[1], tensor.sum().item(), array.sum())
        torch.cuda._sleep(100_000_000)
    """
    result = run_python(code)
    assert (result.stdout, result.stderr) == ("0 9.0 9.0\n", "")
