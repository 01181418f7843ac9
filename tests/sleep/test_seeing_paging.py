"""Paging in `stats()`, in the table of `vrampool run` and in a recording."""

import re

import pytest
from support import MIB
from support.launching import VRAMPOOL_RUN, launch, python
from support.paging import page

import vrampool
from vrampool._trace.read import read_trace


def table_of_run(code):
    errors = launch(*VRAMPOOL_RUN, *python(f"from support.paging import page\n{code}")).stderr
    return errors.split("who used what\n")[1]


@pytest.mark.new_process
def test_stats_print_paging_once_there_has_been_any():
    assert "pag" not in repr(vrampool.stats())
    stats = page()
    shown = rf"paged in +8.00 MiB.*paged out +24.00 MiB.*paging time +{stats.paging_seconds:.3f} s"
    assert re.search(shown, repr(stats), re.S)


def test_the_table_of_a_run_has_paging_only_where_there_was_any():
    assert "Pag" not in table_of_run("vrampool.pool().allocate(1)")
    titles, paged, *others = table_of_run("page(), vrampool.pool(device=1).allocate(1)").splitlines()
    start = titles.index("Paged in")
    assert re.fullmatch("Paged in +Paged out +Paging time", titles[start:])
    assert re.fullmatch(r"8.00 MiB +24.00 MiB +\d+\.\d{3} s", paged[start:])
    assert {row[start:] for row in others} == {""}


def test_a_recording_has_the_paging_since_it_began(pool, tmp_path):
    page()
    with vrampool.record(tmp_path / "trace.csv"):
        page()
    assert read_trace(tmp_path / "trace.csv").choose().paging.total()[:2] == (8 * MIB, 24 * MIB)


def test_stats_a_run_and_its_recording_agree_on_the_time(tmp_path):
    code = "from support.paging import page\nprint([page() for _ in range(10)][-1].paging_seconds)"
    result = launch(*VRAMPOOL_RUN, "--record", tmp_path / "trace.csv", *python(code))
    seconds = float(result.stdout)
    assert seconds > 0
    assert float(re.search(r"(\S+) s$", result.stderr, re.M)[1]) == pytest.approx(seconds, abs=1e-3)
    recorded = read_trace(tmp_path / "trace.csv").choose().paging.total()
    assert recorded.seconds == pytest.approx(seconds, abs=2e-6)
