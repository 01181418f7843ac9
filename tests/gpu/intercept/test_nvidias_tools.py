"""The profiler and the sanitizer stand between a program and the driver too."""

import shutil
from pathlib import Path

import pytest
from support.launching import launch, needs, python, run


@needs("torch")
def test_pytorchs_profiler_sees_kernels_across_sleeps():
    run("""
        watch(everything=True)
        import torch
        from torch.profiler import DeviceType, ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            for step in range(20):
                matrix = torch.zeros(512, 512, device="cuda").cos()
                if step % 10 == 5:
                    vrampool.sleep()
                assert (matrix @ matrix)[0, 0].item() == 512
        kernels = {event.name for event in profiler.events() if event.device_type == DeviceType.CUDA}
        assert any("cos_kernel" in name for name in kernels), kernels
        assert any("gemm" in name or "nvjet" in name for name in kernels), kernels
        assert vrampool.stats().by_library["torch"] >= matrix.nbytes, vrampool.stats()
    """)


def test_compute_sanitizer_finds_nothing(nvcc, plain_library):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(Path(nvcc).with_name("compute-sanitizer"))
    if not sanitizer:
        pytest.skip("there is no compute-sanitizer")
    code = """
        watch(everything=True)
        import plain

        for value, size in enumerate([4000, 3 * MIB, 40 * MIB] * 2):
            in_order = value % 2 == 1
            plain.fill(block := plain.take(size, in_order), size, value)
            if value >= 4:
                vrampool.sleep()
            assert plain.last_of(block, size) == value
            assert vrampool.stats().by_library.get(plain.NAME, 0) >= size, vrampool.stats()
            plain.drop(block, in_order)
            if value == 2:
                vrampool.free_unused()
    """
    result = launch(sanitizer, *python(code), check=False, PLAIN_LIBRARY=plain_library)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert (result.returncode, "ERROR SUMMARY: 0 errors" in result.stdout) == (0, True), result.stderr
