"""Recording, leak checks, the debug mode and tables, on the simulated device."""

import contextlib
import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from support import MIB, Stream, holds_only, run_python, simulator
from support.suites.debugging import *  # noqa: F403
from support.suites.debugging import rows_of
from support.traces import TRACES, figures

import vrampool
from vrampool import _core
from vrampool._trace.model import no_progress
from vrampool._trace.read import read_trace
from vrampool._trace.replay import replay_history


@pytest.mark.parametrize("name", ["trace.csv", "trace.csv.gz"])
def test_a_recording_replays_to_the_same_peaks(pool, tmp_path, name):
    (history,) = read_trace(TRACES / "cupy_streams.csv.gz").pools
    with vrampool.record(tmp_path / name):
        first = replay_history(history, 1, no_progress)
    again = figures(tmp_path / name)
    assert (again["peak_live"], again["peak_reserved"]) == (history.peak_live, first.peak_reserved)
    assert os.listdir(tmp_path) == [name]
    if name.endswith(".gz"):
        assert gzip.decompress((tmp_path / name).read_bytes()).startswith(b"Thread,")


@pytest.mark.parametrize("blocks", [10, 50_000])
def test_a_killed_process_leaves_a_whole_trace(tmp_path, blocks):
    code = f"""
        import os, time, vrampool
        with vrampool.record({str(tmp_path / "trace.csv")!r}):
            live = [vrampool.pool().allocate(512) for _ in range({blocks})]
            time.sleep(1 if len(live) > 1000 else 0)
            os.kill(os.getpid(), 9)
    """
    assert run_python(code, check=False).returncode == -9
    assert figures(tmp_path / "trace.csv")["allocations"] == blocks


def test_odd_names_stay_in_their_fields(pool, tmp_path):
    with vrampool.record(tmp_path / "trace.csv"):
        _core.free(pool._native.allocate(1, 0, True, _core.owner('a,"b"\nc')))
    assert 'a,"b" c' in [row["Library"] for row in rows_of(tmp_path / "trace.csv")]


def test_a_trace_that_cannot_be_written_is_named_and_the_pool_works_on(pool, tmp_path):
    for path, cause in [
        (tmp_path / "none" / "trace.csv", "No such file"),
        ("/dev/full", "No space"),
        (3, "a path"),
    ]:
        with pytest.raises(vrampool.Error, match=cause), vrampool.record(path):
            pass
    with (
        vrampool.record(tmp_path / "twice.csv"),
        pytest.raises(vrampool.Error, match="being recorded to already"),
        vrampool.record(tmp_path / "twice.csv"),
    ):
        pass
    assert pool.allocate(1).nbytes == 1


FAMILY = """
import multiprocessing, vrampool

def take(mebibytes):
    vrampool.pool().allocate(mebibytes << 20)

if __name__ == "__main__":
    for method, work, mebibytes in [("fork", take, 8), ("spawn", take, 16), ("fork", abs, 0)]:
        child = multiprocessing.get_context(method).Process(target=work, args=(mebibytes,))
        child.start()
        child.join()
    take(32)
"""


def run(folder, *options, script=FAMILY):
    (folder / "family.py").write_text(script)
    command = [sys.executable, "-m", "vrampool", "run", *options, "family.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_run_writes_a_trace_for_each_process_that_uses_the_pool(tmp_path):
    assert run(tmp_path, "--record", "trace.csv", "--lines").returncode == 0
    peaks = {path.name: figures(path)["peak_live"] // MIB for path in tmp_path.glob("trace*.csv")}
    assert (peaks.pop("trace.csv"), sorted(peaks.values())) == (32, [8, 16])
    assert rows_of(tmp_path / "trace.csv")[1]["Line"].endswith("family.py:5 (take)")


def test_run_writes_reports_and_leaves_no_trace_behind(tmp_path):
    result = run(tmp_path, "--report", "use.html")
    assert result.returncode == 0, result.stderr
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".html"] * 3 + [".py"]
    assert "32.00 MiB" in (tmp_path / "use.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--lines"], "needs --record"),
        (["--record", "none/trace.csv"], "can't write"),
        (["--record", "family.py"], "same file as the script"),
        (["--record", "out", "--report", "out"], "same file as --record"),
    ],
)
def test_run_refuses_a_bad_output_before_the_program_starts(tmp_path, options, cause):
    result = run(tmp_path, *options)
    assert (result.returncode, (tmp_path / "family.py").read_text()) == (1, FAMILY)
    assert cause in result.stderr


def test_a_persistent_variable_is_no_leak_and_an_exception_passes_through(pool):
    variable = vrampool.persistent("staying", lambda: numpy.ones(4))
    with vrampool.check_leaks(), variable.on_device("r"):
        pass
    variable.clear()
    with pytest.raises(KeyError), vrampool.check_leaks():
        raise KeyError(pool.allocate(1))


LEAKY_TESTS = """
import pytest, vrampool
kept = []

@pytest.fixture
def block():
    return vrampool.pool().allocate(8)

def test_clean(block, vrampool_no_leaks):
    block.later = vrampool.pool().allocate(8)

def test_leaky(vrampool_no_leaks):
    kept.append(vrampool.pool().allocate(2048))

def test_wrong(vrampool_no_leaks):
    local = vrampool.pool().allocate(8)
    assert local.nbytes == 9
"""


def test_the_fixture_fails_only_the_test_that_leaks(tmp_path):
    (tmp_path / "test_leaky.py").write_text(LEAKY_TESTS)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert "1 failed, 2 passed, 1 error" in output
    assert "2.00 KiB was left behind" in output
    assert "test_leaky.py:13 (test_leaky)" in output


UNRELATED_TESTS = """
import sys

def test_first():
    assert "_vrampool_pytest" in sys.modules

def test_after_a_whole_test():
    assert not {"vrampool", "vrampool._core", "numpy"} & set(sys.modules)

def test_with_the_fixture(vrampool_no_leaks):
    assert "vrampool._core" in sys.modules
"""


def test_the_plugin_imports_nothing_heavy_until_its_fixture_is_used(tmp_path):
    (tmp_path / "test_unrelated.py").write_text(UNRELATED_TESTS)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "vrampool"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},  # other plugins may import NumPy
        capture_output=True,
        text=True,
    )
    assert "3 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.new_process(VRAMPOOL_DEBUG="1")
def test_debug_mode_spoils_no_graph_and_no_queued_read(pool, capfd):
    own, reader, result = Stream(), Stream(held=True), pool.allocate(MIB)
    own.fill(block := pool.allocate(MIB, own), 1)
    reader.copy(result, block)
    block.free()
    assert holds_only(result, 1)

    own.fill(older := pool.allocate(MIB, own), 2)
    simulator.begin_capture(own.ptr)
    with pool.allocate(MIB, own) as temporary:
        own.copy(temporary, older)
        own.copy(result, temporary)
    older.free()
    simulator.launch_graph(graph := simulator.end_capture(own.ptr), own.ptr)
    assert (holds_only(result, 2), capfd.readouterr().err) == (True, "")
    simulator.destroy_graph(graph)


def test_a_pool_and_its_stats_print_as_tables(pool):
    pool.limit = "1GiB"
    block = pool._native.allocate(6 * MIB, 0, True, _core.owner("<b>mine\x1b"))
    lines = [" ".join(line.split()) for line in str(pool).splitlines()]
    page = pool.stats()._repr_html_()
    _core.free(block)
    assert lines[:5] == [
        "vrampool.Pool of device memory on device 0",
        "limit 1.00 GiB",
        "reserved 8.00 MiB peak 8.00 MiB",
        "in use 6.00 MiB peak 6.00 MiB",
        "<b>mine 6.00 MiB",
    ]
    assert ("&lt;b&gt;mine" in page, "<b>" in page) == (True, False)


@pytest.mark.parametrize(("suffix", "read"), [("csv", open), ("csv.gz", gzip.open)])
def test_a_forked_worker_that_ends_in_a_burst_loses_no_row(tmp_path, suffix, read):
    code = f"""
        import multiprocessing, vrampool
        def work():
            for size in [512] * 5000 + [1 << 20]:
                vrampool.pool().allocate(size)
        with vrampool.record({str(tmp_path / f"trace.{suffix}")!r}):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
        print(child.pid)
    """
    trace = tmp_path / f"trace.{run_python(code).stdout.strip()}.{suffix}"
    assert figures(trace)["allocations"] == 5001
    with read(trace, "rt") as rows:
        assert "," in next(rows)


def test_a_recording_starts_while_others_come_and_go(pool, tmp_path, monkeypatch):
    def start_another(path, resolve=Path.resolve):
        if path.name == "first.csv" and not started:
            started.append(True)
            others.enter_context(vrampool.record(tmp_path / "meanwhile.csv"))
        return resolve(path)

    started = []
    with vrampool.record(tmp_path / "first.csv"), contextlib.ExitStack() as others:
        monkeypatch.setattr(Path, "resolve", start_another)
        with vrampool.record(tmp_path / "second.csv"):
            pool.allocate(512)
    assert [figures(path)["allocations"] for path in tmp_path.iterdir()] == [1, 1, 1]


def test_two_processes_that_record_to_one_path_get_a_file_each(pool, tmp_path):
    code = f"""
        import os, vrampool
        with vrampool.record({str(tmp_path / "trace.csv")!r}):
            print(os.getpid(), vrampool.pool().allocate(1024).nbytes)
    """
    with vrampool.record(tmp_path / "trace.csv"), pool.allocate(512):
        other = run_python(code).stdout.split()[0]
    assert [figures(tmp_path / name)["peak_live"] for name in ("trace.csv", f"trace.{other}.csv")] == [
        512,
        1024,
    ]


def test_run_reports_on_workers_that_were_killed(tmp_path):
    script = """if True:
        import os, vrampool
        if os.fork() == 0:
            vrampool.pool().allocate(8)
            os.kill(os.getpid(), 9)
        os.wait()
    """
    assert run(tmp_path, "--report", "use.html", script=script).returncode == 0
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".html", ".html", ".py"]


def test_finding_lines_loses_no_signals_exception():
    code = """
        import signal, time, vrampool
        handled = []
        def stop(*details):
            handled.append(True)
            raise TimeoutError
        signal.signal(signal.SIGALRM, stop)
        pool, caught = vrampool.pool(), 0
        with vrampool.record("/dev/null", lines=True):
            for turn in range(50):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)
                    while len(handled) == turn:
                        for _ in range(5000):
                            pool.allocate(8)
                        time.sleep(0)  # Python may notice a signal that another thread took only here
                except TimeoutError:
                    caught += 1
        print(caught)
    """
    assert run_python(code).stdout == "50\n"
