"""The rows of paging: how they are written, read and refused."""

import csv
import os
import re

import pytest
from support.building import TESTS, output_of
from support.traces import MIB, PAGING, figures, save

from vrampool._trace.model import TraceError
from vrampool._trace.read import read_trace


def test_each_pool_has_its_own_totals_and_no_row_is_skipped(tmp_path):
    trace = read_trace(save(tmp_path, PAGING))
    assert [history.paging.total() for history in trace.pools] == [(8 * MIB, 48 * MIB, 1.75), (0, MIB, 0)]
    assert (trace.skipped, trace.warnings) == ({}, [])


def test_a_replay_ignores_them(tmp_path):
    assert figures(save(tmp_path, PAGING)) == figures(save(tmp_path, re.sub(".*,pag.*\n", "", PAGING)))


def test_with_no_times_the_report_has_only_the_totals(report):
    page = report("Action,Pointer,Size\nallocate,0x1,8\npaging microseconds,,1500000\n").read_text()
    assert "1.500 s" in page
    assert "Paging over time" not in page


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("paged in,,\n", "row 2: Size '' is not clearly a number of bytes"),
        ("paged out,,-8\n", "row 2: Size '-8' is not between 0 and .* bytes"),
        ("paging microseconds,,0.25\n", "row 2: Size '0.25' is not clearly a number of microseconds"),
        ("paged,,8\n", "row 2: Action 'paged' is not .* paged in, paged out or paging microseconds"),
        (f"paged in,,{2**60}\n" * 20, "row 6: the rows of paging add up to more than"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, rows, message):
    with pytest.raises(TraceError, match=message):
        read_trace(save(tmp_path, "Action,Pointer,Size\n" + rows))


def test_time_that_comes_with_every_kernel_is_summed_into_few_rows_and_none_is_lost(tmp_path):
    core, program, path = TESTS.parent / "core", tmp_path / "program", tmp_path / "trace.csv"
    sources = [core / f"{name}.cpp" for name in ("observe/recorder", "observe/region_names", "base/sizes")]
    options = ["-std=c++20", "-pthread", f"-I{core}", f"-I{TESTS.parent}/src/vrampool/include"]
    output_of(os.environ.get("CXX", "c++"), *options, TESTS / "cpp/bus_reads.cpp", *sources, "-o", program)
    output_of(program, path)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    for device, microseconds in [("0", 25_000), ("1", 50_000)]:
        sizes = [int(row["Size"]) for row in rows if row["Device"] == device]
        assert sum(sizes) == pytest.approx(microseconds, abs=1)
        assert len(sizes) < 1000
