"""`vrampool replay`, run as a user runs it."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
from support.traces import (
    MIB,
    RECORDED,
    RMM_LOG,
    SNAPSHOT,
    TRACES,
    command,
    error_line,
    figures,
    replay,
    save,
)

from vrampool import _core
from vrampool._cli import progress
from vrampool._trace.model import no_progress
from vrampool._trace.read import read_trace
from vrampool._trace.replay import replay_history

# An empty list of visible devices hides the GPU, where there is one.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def small_trace(tmp_path):
    path = tmp_path / "small.csv"
    path.write_text(
        "Action,Pointer,Size,Stream,Library\n"
        f"allocate,0x10,{16 * MIB},0,torch\n"
        f"allocate,0x20,{48 * MIB},0x77,cupy\n"
        f"free,0x10,{16 * MIB},0,torch\n"
    )
    return path


def test_json_has_the_documented_keys(small_trace):
    result = figures(small_trace)
    assert list(result) == ["backend", "allocations", "peak_live", "peak_reserved", "driver_calls"]
    assert (result["backend"], result["allocations"], result["peak_live"]) == ("simulated", 2, 64 * MIB)


def test_each_pass_frees_what_is_left(small_trace):
    result = figures(small_trace, "--passes", 3, "--limit", "72MiB")
    assert result["allocations"] == 2
    assert len(result["driver_calls"]) == 3


def test_a_fence_does_not_ask_the_streams_that_a_replay_is_done_with(pool, tmp_path, monkeypatch):
    """Asking them all made a replay quadratic in its streams. Here they die, so asking is a violation."""
    streams = [_core.create_stream(0) for _ in range(50)]
    unused = iter(streams)
    monkeypatch.setattr(_core, "create_stream", lambda device: next(unused))
    rows = "".join(f"allocate,0x10,{8 * MIB},{number + 1}\nfree,0x10,,\n" for number in range(len(streams)))
    history = read_trace(save(tmp_path, "Action,Pointer,Size,Stream\n" + rows)).choose()
    assert replay_history(history, 1, no_progress).peak_reserved < 10 * 8 * MIB
    for stream in streams:
        _core.simulator.destroy_stream(stream)
    pool.allocate(MIB, stream=0).free()
    pool.free_unused()
    assert _core.simulator.report().violations == []


def test_the_table_is_in_readable_units(small_trace):
    result = replay(small_trace)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Peak live 64.00 MiB" in " ".join(result.stdout.split())


def test_a_request_that_does_not_fit_is_named(small_trace):
    line = error_line(replay(small_trace, "--limit", "32MiB", "--json"))
    assert f"{small_trace}, row 3: the request for 50,331,648 bytes does not fit" in line
    assert "torch" in line
    assert "VRAMPOOL_SIMULATED_MEMORY" not in line


def test_an_absurd_request_is_named(tmp_path):
    path = tmp_path / "absurd.csv"
    path.write_text(f"Action,Pointer,Size\nallocate,0x10,{2**60}\n")
    assert f"row 2: the request for {2**60:,} bytes does not fit" in error_line(replay(path))


def test_skipped_rows_are_said_on_stderr(small_trace):
    with small_trace.open("a") as file:
        file.write("free,0x30,8,0,cupy\nfree,0x40,8,0,cupy\nallocate,0x5")
    result = replay(small_trace, "--json")
    assert json.loads(result.stdout)["allocations"] == 2
    assert "skipped 2 rows: frees of blocks allocated before the trace starts" in result.stderr
    assert "dropped the last row, 7" in result.stderr


def test_a_run_that_ran_out_of_memory_is_not_passed_off_as_fitting(small_trace, tmp_path):
    with small_trace.open("a") as file:
        file.write(f"allocate failure,0x0,{600 * MIB},0,cupy\n")
    warning = "row 5: a request for 600.00 MiB failed with 48.00 MiB live, so the program may need more"
    assert warning in replay(small_trace, "--smallest-limit").stderr
    assert warning in command("report", small_trace, "-o", tmp_path / "report.html").stderr
    assert warning in (tmp_path / "report.html").read_text()


def test_an_empty_trace_replays(tmp_path):
    path = tmp_path / "empty.csv"
    path.write_text("Action,Pointer,Size\n")
    result = replay(path)
    assert result.returncode == 0
    assert "has no allocations" in result.stderr


def test_an_error_stays_on_one_line_and_is_not_markup(tmp_path):
    path = tmp_path / "[bold]:smile:\n.csv"
    path.write_text("Action,Pointer,Size\n[/red],0x10,8\n")
    assert "[bold]:smile: .csv, row 2: Action '[/red]' is not" in error_line(replay(path, COLUMNS="40"))


def test_a_library_name_that_is_too_long_names_its_row(small_trace):
    small_trace.write_text(small_trace.read_text().replace("cupy", "c" * 101))
    assert "row 3: its Library can't be counted" in error_line(replay(small_trace))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--limit", "lots"),
        ("--limit", "-1"),
        ("--passes", "0"),
        ("--kind", "host"),
        ("--smallest-limit", "--limit=1g"),
    ],
)
def test_a_bad_option_is_named(small_trace, option, value):
    assert option in error_line(replay(small_trace, option, value))


def test_with_no_gpu_it_uses_the_simulated_device_and_says_so(small_trace):
    result = replay(small_trace, "--json", VRAMPOOL_BACKEND=None, **NO_GPU)
    assert json.loads(result.stdout)["backend"] == "simulated"
    assert "simulated device" in result.stderr


@pytest.mark.parametrize("backend", ["cuda", "misspelt"])
def test_a_chosen_backend_never_falls_back(small_trace, backend):
    assert "VRAMPOOL_BACKEND" in error_line(replay(small_trace, VRAMPOOL_BACKEND=backend, **NO_GPU))


@pytest.mark.parametrize(("path", "peak"), [(RMM_LOG, 96_296_159), (SNAPSHOT, 712_748_568)])
def test_other_tools_traces_replay_with_the_peak_that_those_tools_reported(path, peak):
    result = figures(path)
    assert result["peak_live"] == peak <= result["peak_reserved"]


def test_of_several_pools_one_is_replayed_and_the_rest_are_counted(tmp_path):
    result = replay(save(tmp_path, RECORDED), "--json")
    assert json.loads(result.stdout)["peak_live"] == 96 * MIB
    assert "replaying device 0; skipped 1 allocation in device 1, 1 allocation in pinned" in result.stderr


@pytest.mark.parametrize(("options", "peak"), [(["--device", 1], 8), (["--kind", "pinned"], 128)])
def test_another_pool_can_be_replayed(tmp_path, options, peak):
    path = save(tmp_path, RECORDED)
    assert figures(path, *options, VRAMPOOL_SIMULATED_DEVICES="1")["peak_live"] == peak * MIB
    assert "does not fit" in replay(path, *options, "--limit", (peak - 1) * MIB).stderr


def test_a_pool_that_the_trace_lacks_is_refused(small_trace):
    assert "has no allocations in device 3, only in device 0" in error_line(
        replay(small_trace, "--device", 3)
    )


@pytest.mark.parametrize(
    "path", [RMM_LOG, SNAPSHOT, TRACES / "cupy_signal.csv.gz"], ids=lambda path: path.name
)
def test_the_smallest_limit_is_enough_and_a_byte_less_is_not(path):
    result = figures(path, "--smallest-limit")
    smallest = result.pop("smallest_limit")
    assert result == figures(path)
    assert figures(path, "--limit", smallest)["peak_reserved"] <= smallest
    refused = replay(path, "--limit", smallest - 1)
    assert refused.returncode == 1
    assert "does not fit" in refused.stderr


def test_the_smallest_limit_is_below_what_an_unlimited_pool_takes_for_speed(tmp_path):
    # With room to spare, the pool grows a little rather than stitch the 32 MiB hole into the last block.
    rows = [
        f"allocate,0x10,{32 * MIB}",
        f"allocate,0x20,{8000 * MIB}",
        "free,0x10,",
        f"allocate,0x30,{40 * MIB}",
    ]
    result = figures(save(tmp_path, "\n".join(["Action,Pointer,Size", *rows, ""])), "--smallest-limit")
    assert result["smallest_limit"] == 8040 * MIB < result["peak_reserved"]


def test_the_smallest_limit_needs_no_gpu_and_may_pass_any_cards_memory(tmp_path):
    path = save(tmp_path, f"Action,Pointer,Size\nallocate,0x10,{100 << 30}\n")
    result = replay(path, "--smallest-limit", VRAMPOOL_BACKEND="cuda", VRAMPOOL_LIMIT="1GiB", **NO_GPU)
    assert "Smallest limit 100.00 GiB (1.000 x peak live): --limit 102400MiB" in " ".join(
        result.stdout.split()
    )


@pytest.mark.parametrize("options", [[], ["--limit", "100GiB"]])
def test_a_simulated_device_that_is_too_small_is_named(tmp_path, options):
    path = save(tmp_path, f"Action,Pointer,Size\nallocate,0x10,{100 << 30}\n")
    line = error_line(replay(path, *options, VRAMPOOL_SIMULATED_MEMORY=None))
    assert "row 2: the request for 107,374,182,400 bytes does not fit" in line
    assert line.endswith("the simulated device has only 80.00 GiB; raise VRAMPOOL_SIMULATED_MEMORY")
    assert figures(path, *options, VRAMPOOL_SIMULATED_MEMORY="100GiB")["peak_reserved"] == 100 << 30


def test_a_trace_that_fits_no_limit_names_its_request(tmp_path):
    path = save(tmp_path, f"Action,Pointer,Size\nallocate,0x10,{2**60}\n")
    assert "row 2: the request for" in error_line(replay(path, "--smallest-limit"))


def test_a_terminal_shows_each_stage(small_trace):
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "vrampool", "replay", small_trace, "--json"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that its writer has gone
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert json.load(process.stdout)["allocations"] == 2
    assert b"Reading" in shown
    assert b"Replaying" in shown


def test_a_log_gets_a_line_of_progress_only_once_the_work_is_long(monkeypatch, capsys):
    with progress.shown_progress() as show:
        show("Reading", 0.1)
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
        show("Replaying", 0.25)
    assert capsys.readouterr().err == "vrampool: Replaying: 25%\n"
