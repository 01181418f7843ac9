"""Building C++ against the pool, and running on the simulated device whatever needs no kernel."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import building, run_python
from support.building import EXAMPLES, NVCC, TESTS, config, output_of

import vrampool

CXX = shlex.split(os.environ.get("CXX", "c++"))
# Thrust then runs its algorithms on the host, which can touch the simulated device's memory.
ON_THE_HOST = "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP"
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")


def installed_in(folder):
    shutil.copytree(Path(vrampool.__file__).parent, folder / "vrampool")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


@pytest.mark.parametrize("compiler", [CXX, pytest.param([NVCC], marks=needs_nvcc)], ids=["c++", "nvcc"])
@pytest.mark.parametrize("folder", ["plain", "my tools; (old) & new"])
def test_the_flags_build_a_program_with_no_python(tmp_path, compiler, folder):
    flags = config("--cflags", "--libs", **installed_in(tmp_path / folder))
    assert folder in flags
    command = shlex.join([*compiler, str(EXAMPLES / "no_python.cpp"), "-o", str(tmp_path / "program")])
    output_of("sh", "-c", f"{command} {flags}")
    assert output_of(tmp_path / "program") == building.NO_PYTHON_OUTPUT


def test_config_refuses_a_path_that_nvcc_would_expand(tmp_path):
    command = [sys.executable, "-m", "vrampool", "config", "--cflags"]
    result = subprocess.run(command, env=os.environ | installed_in(tmp_path / "$HOME"), capture_output=True)
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"which holds '$'" in result.stderr


def test_config_asks_what_to_print():
    result = subprocess.run([sys.executable, "-m", "vrampool", "config"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "--cflags, --libs or --cmake-dir" in result.stderr


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_finds_the_package(tmp_path):
    package = config("--cmake-dir", **installed_in(tmp_path / "my tools"))
    build = tmp_path / "build"
    # The CUDA examples are slow to compile, and other tests do that.
    output_of(
        "cmake", "-S", EXAMPLES, "-B", build, f"-Dvrampool_DIR={package}", "-DCMAKE_CUDA_COMPILER=NOTFOUND"
    )
    output_of("cmake", "--build", build)
    assert output_of(build / "no_python") == building.NO_PYTHON_OUTPUT


@pytest.fixture(scope="module")
def allocators(tmp_path_factory):
    program = tmp_path_factory.mktemp("allocators") / "program"
    return building.nvcc(TESTS / "cpp/allocators.cu", program, ON_THE_HOST)


@needs_nvcc
@pytest.mark.parametrize("case", building.ALLOCATOR_CASES)
def test_allocators(allocators, case):
    assert output_of(allocators, case) == "passed\n"


@needs_nvcc
def test_a_derived_allocator_sees_one_allocation_and_one_deallocation(tmp_path):
    program = building.nvcc(EXAMPLES / "watched_vector.cu", tmp_path / "program", ON_THE_HOST)
    assert output_of(program) == building.WATCHED_VECTOR_OUTPUT


@needs_nvcc
def test_modules_share_the_pool_with_python_under_their_own_names(tmp_path):
    scan = building.module("scan_module", tmp_path, "-DVRAMPOOL_OWNER=scan")
    fill = building.module("fill_module", tmp_path)
    # With no GPU in sight their kernels fail, but by then each has taken its block.
    run_python(
        f"""
        import ctypes, vrampool
        vrampool.pool().allocate("64MiB").free()
        assert ctypes.CDLL({str(scan)!r}).scan_ones(ctypes.c_size_t(16 << 20)) == -1
        assert ctypes.CDLL({str(fill)!r}).fill_positions(ctypes.c_size_t(16 << 20)) == -1
        stats = vrampool.stats()
        assert stats.by_library == dict(python=0, scan=0, fill=0), stats
        assert stats.peak_reserved == 64 << 20, stats
        """,
        CUDA_VISIBLE_DEVICES="",
    )
