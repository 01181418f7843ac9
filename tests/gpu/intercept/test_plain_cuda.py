"""Libraries and programs that use only the CUDA runtime."""

import json
import re

import pytest
from support.building import output_of
from support.launching import ROOT, VRAMPOOL_RUN, launch, run


@pytest.mark.parametrize("plain_library", ["static", "shared"], indirect=True)
def test_cuda_malloc_is_counted_outside_under_the_name_of_who_asked(plain_library):
    code = """
        watch()
        import plain

        block, ordered = plain.take(64 * MIB), plain.take(8 * MIB, in_order=True)
        stats = vrampool.stats()
        assert (stats.outside, stats.by_library) == ({plain.NAME: 64 * MIB}, {plain.NAME: 8 * MIB}), stats
        plain.drop(block), plain.drop(ordered, in_order=True)
        stats = vrampool.stats()
        assert (stats.outside, stats.in_use) == ({}, 0), stats
    """
    run(code, PLAIN_LIBRARY=plain_library)


@pytest.mark.parametrize("everything", [False, True], ids=["watch", "everything"])
def test_a_device_reset_returns_its_blocks_and_the_pool_works_on(plain_library, everything):
    code = f"""
        watch(everything={everything})
        import plain

        SIZE = 64 * MIB

        def use(block, value):
            plain.fill(block, SIZE, value)
            assert plain.last_of(block, SIZE) == value

        for life in range(3):
            print("life", life, flush=True)
            use(plain.take(SIZE), life + 1)
            stats = vrampool.stats()
            assert (stats.by_library if {everything} else stats.outside).get(plain.NAME) == SIZE, stats
            use(ordered := plain.take(SIZE, in_order=True), life + 10)
            use((buffer := vrampool.pool().allocate(SIZE)).ptr, life + 20)
            plain.drop(ordered, in_order=True), buffer.free()  # so the reset finds frees that are pending
            plain.reset()
            stats = vrampool.stats()
            assert (stats.in_use, stats.outside) == (0, {{}}), stats
        assert vrampool.free_unused().reserved == 0, vrampool.stats()
    """
    run(code, PLAIN_LIBRARY=plain_library)


def test_an_unchanged_thrust_program_is_pooled_and_limited_and_has_a_row(nvcc, tmp_path):
    program = tmp_path / "sorter"
    output_of(nvcc, "-arch=native", ROOT / "benchmarks" / "watched" / "unchanged_thrust.cu", "-o", program)

    result = launch(*VRAMPOOL_RUN, program, 3, 1000, 10**7)
    assert [json.loads(line)["keys"] for line in result.stdout.splitlines()] == [1000, 10**7]
    row = re.search(r"\d+ sorter +device 0 +([\d.]+) MiB +([\d.]+) MiB .*sorter [\d.]+ MiB", result.stderr)
    assert row, result.stderr
    keys_and_scratch = 2 * 4 * 10**7 / 2**20
    assert float(row[1]) >= float(row[2]) >= keys_and_scratch - 1, result.stderr

    limited = launch(*VRAMPOOL_RUN, "--limit", "32MiB", program, 3, 10**7, check=False)
    assert (limited.returncode, "out of memory" in limited.stderr) == (1, True), limited.stderr
