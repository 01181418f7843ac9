"""`replay` and `report` under `ulimit -v`."""

import pickle

import pytest
from support import run_python
from support.traces import command, error_line, save

# Each of NumPy's threads takes addresses, so the room that is left would depend on the machine.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def limit():
    """In KiB: enough to start the command, and 100 MiB more."""
    code = "import vrampool._cli.replay; print(vrampool._trace.address_limit.mapped_bytes() >> 10)"
    return int(run_python(code, **ONE_THREAD).stdout) + (100 << 10)


def limited(limit, *arguments):
    return command(*arguments, ulimit=f"-v {limit}", **ONE_THREAD)


@pytest.mark.parametrize("options", [[], ["--smallest-limit"]])
def test_a_request_that_the_limit_stops_names_it(tmp_path, limit, options):
    trace = save(tmp_path, f"Action,Pointer,Size\nallocate,0x10,{8 << 30}\n")
    line = error_line(limited(limit, "replay", trace, *options))
    assert f"row 2: the request for 8,589,934,592 bytes does not fit: `ulimit -v {limit}` allows" in line


def test_a_report_says_that_the_limit_cost_it_the_reserved_line(tmp_path, limit):
    trace, page = save(tmp_path, f"Action,Pointer,Size\nallocate,0x10,{8 << 30}\n"), tmp_path / "report.html"
    assert limited(limit, "report", trace, "-o", page).returncode == 0
    assert f"`ulimit -v {limit}`" in page.read_text()


def test_a_sound_snapshot_that_does_not_load_is_not_called_damaged(tmp_path, limit):
    snapshot = save(tmp_path, pickle.dumps({"segments": [], "notes": [{} for _ in range(4_000_000)]}))
    line = error_line(limited(limit, "replay", snapshot))
    assert f"ran out of memory as it was loaded: `ulimit -v {limit}`" in line


@pytest.mark.parametrize("words", [["replay"], ["report", "-o", "/dev/null"]], ids=["replay", "report"])
def test_a_trace_that_is_too_long_for_the_limit_names_it(tmp_path, limit, words):
    trace = save(tmp_path, "Action,Pointer,Size\n" + "allocate,1,8\nfree,1,8\n" * 1_000_000)
    result = limited(limit, *words, trace)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"needs more host memory: `ulimit -v {limit}`" in result.stderr
