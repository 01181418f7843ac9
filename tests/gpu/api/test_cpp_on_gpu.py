"""Thrust, graphs and separately built modules on a real GPU. Each case is a process of its own."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import building
from support.building import EXAMPLES, TESTS, output_of
from support.stand_in import built_once

pytestmark = pytest.mark.skipif(not building.NVCC, reason="needs nvcc")

PROGRAMS = [
    TESTS / "cpp/allocators.cu",
    TESTS / "gpu/cpp/streams.cu",
    TESTS / "gpu/cpp/graphs.cu",
    EXAMPLES / "watched_vector.cu",
    EXAMPLES / "no_python.cpp",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Everything is compiled side by side, and once for all of xdist's workers."""
    return built_once(tmp_path_factory, "cpp", build_all)


def build_all(folder):
    native = "-arch=native"
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs = [threads.submit(building.nvcc, source, folder / source.stem, native) for source in PROGRAMS]
        jobs.append(threads.submit(building.module, "scan_module", folder, native, "-DVRAMPOOL_OWNER=scan"))
        jobs.append(threads.submit(building.module, "fill_module", folder, native))
        for job in jobs:
            job.result()


@pytest.mark.parametrize("case", building.ALLOCATOR_CASES)
def test_allocators(built, case):
    assert output_of(built / "allocators", case) == "passed\n"


@pytest.mark.parametrize(
    "case",
    [
        "scans_beside_a_held_stream",
        "vector_reuses_a_busy_block",
        "vector_outlives_its_stream",
        "scratch_runs_out",
        "scan_in_a_graph",
    ],
)
def test_thrust_on_streams(built, case):
    assert output_of(built / "streams", case) == "passed\n"


@pytest.mark.parametrize(
    "case", ["freed_temporary", "made_before_and_freed_during", "short_of_memory", "abandoned"]
)
def test_a_capture_that_nobody_announces(built, case):
    assert output_of(built / "graphs", case) == "passed\n"


def test_a_derived_allocator_sees_one_allocation_and_one_deallocation(built):
    assert output_of(built / "watched_vector") == building.WATCHED_VECTOR_OUTPUT


def test_a_program_with_no_python(built):
    assert output_of(built / "no_python") == building.NO_PYTHON_OUTPUT


def test_two_modules_beside_pytorch_reuse_each_others_memory(built):
    output = output_of(sys.executable, EXAMPLES / "two_modules.py", built)
    printed = dict(line.split(": ") for line in output.splitlines())
    assert printed["torch"] == printed["scan"] == printed["fill"] == str(64 << 20)
    assert printed["owners"] == "fill, scan, torch"
    assert 256 <= int(printed["peak reserved MiB"]) <= 272
