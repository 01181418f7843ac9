"""Recording, leak checks and the debug mode, under real libraries."""

import pytest
from support import MIB
from support.suites.debugging import *  # noqa: F403
from support.suites.debugging import rows_of, this_line
from support.traces import figures

import vrampool


def test_the_timeline_shows_who_holds_what(torch, cupy, tmp_path):
    with vrampool.record(tmp_path / "trace.csv", lines=True):
        tensor, first = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"), this_line()
        array, second = cupy.zeros(32 * MIB, "uint8"), this_line()
        del tensor
    rows = [row for row in rows_of(tmp_path / "trace.csv") if row["Action"] != "reserved"]
    assert [(row["Action"], row["Library"], row["Size"], row["Line"]) for row in rows] == [
        ("allocate", "torch", str(64 * MIB), first),
        ("allocate", "cupy", str(array.nbytes), second),
        ("free", "torch", "", ""),
    ]


@pytest.mark.new_process
def test_a_recorded_program_replays_with_no_gpu_to_the_same_peaks(tmp_path):
    from benchmarks import workloads

    vrampool.install("torch", "cupy")
    with vrampool.record(tmp_path / "trace.csv"):
        workloads.mixed_pipeline()
    on_gpu = vrampool.stats()
    replayed = figures(tmp_path / "trace.csv", VRAMPOOL_BACKEND="simulated")
    live, peak = {}, 0
    for row in rows_of(tmp_path / "trace.csv"):
        if row["Kind"] == "device" and row["Action"] in ("allocate", "free"):
            live[row["Pointer"]] = -(-int(row["Size"] or 0) // 512) * 512
            peak = max(peak, sum(live.values())) if row["Size"] else peak
    print(f"on the GPU: {on_gpu.peak_in_use}, {on_gpu.peak_reserved}; replayed: {replayed}")
    assert peak == on_gpu.peak_in_use
    assert replayed["peak_live"] == pytest.approx(peak, rel=1e-4)
    assert replayed["peak_reserved"] == pytest.approx(on_gpu.peak_reserved, rel=0.01)


@pytest.mark.new_process(VRAMPOOL_DEBUG="1")
def test_debug_mode_catches_a_kernels_overrun_and_lets_training_through(torch, cupy, capfd):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 2)).cuda()
    with vrampool.record("/dev/null", lines=True):
        model(torch.ones(4, 3, 8, 8).pin_memory().cuda(non_blocking=True)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert torch.empty(8, device="cuda").isnan().all()
    assert "vrampool" not in capfd.readouterr().err

    array, line = cupy.empty(1000, "uint8"), this_line()
    cupy.RawKernel('extern "C" __global__ void over(char* bytes) { bytes[1000] = 0; }', "over")(
        (1,), (1,), (array,)
    )
    address = array.data.ptr
    del array
    assert f"block of 1000 bytes at {address:#x}, which cupy made at {line}" in capfd.readouterr().err


def test_a_leaked_tensor_is_named_and_workspaces_are_not(torch, cupy):
    with vrampool.check_leaks():
        weights = torch.ones(64, 64, device="cuda", requires_grad=True)
        torch.nn.functional.linear(weights, weights, weights[0]).sum().backward()
        cupy.fft.fft(cupy.ones(100_003))
        del weights
    with pytest.raises(AssertionError) as failure, vrampool.check_leaks():
        kept, line = torch.ones(MIB, device="cuda") * 2, this_line()
    assert f"{kept.data_ptr():#x} of device memory, made by torch at {line}" in str(failure.value)
