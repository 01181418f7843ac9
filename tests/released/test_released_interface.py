"""What version 0.1.0 gave its users. Anything may be added to it, and nothing here may go or change.

v0.1.0/ holds that version's header, programs written for it, and a trace that it recorded. v0.3.0/ holds a
trace that 0.3.0 recorded, with regions and sleep. Never update them.
"""

import ctypes
import dataclasses
import html
import inspect
import json
import operator
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from inspect import Parameter
from pathlib import Path

import pytest

import vrampool

STORED = Path(__file__).resolve().parent / "v0.1.0"
TRACE_WITH_REGIONS = STORED.with_name("v0.3.0") / "trace.csv"
NVCC = shutil.which("nvcc") or shutil.which(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc"))
MIB = 1 << 20

# Each lambda has the released arguments. Pool, Buffer and Persistent are not made by calling their classes.
CALLS = {
    "advise": lambda array, advice, *, device=None: ...,
    "check_leaks": lambda: ...,
    "clear_persistent": lambda: ...,
    "copy": lambda destination, source, *, stream=None: ...,
    "device_memory": lambda device=None: ...,
    "device_view": lambda array, library=None: ...,
    "empty": lambda shape, dtype, *, kind="device", device=None, stream=None: ...,
    "free_unused": lambda: ...,
    "install": lambda *libraries, limit=None: ...,
    "persistent": lambda name, initialiser, device=None: ...,
    "pin": lambda array: ...,
    "pool": lambda kind="device", device=None: ...,
    "prefetch": lambda array, to, *, stream=None: ...,
    "record": lambda path, lines=False: ...,
    "record_stream": lambda array, stream: ...,
    "stats": lambda kind="device", device=None: ...,
    "Buffer.free": lambda self, stream=None: ...,
    "Buffer.read": lambda self, nbytes=None, offset=0: ...,
    "Buffer.write": lambda self, data, offset=0: ...,
    "Persistent.clear": lambda self: ...,
    "Persistent.on_device": lambda self, mode="rw", library=None, stream=None: ...,
    "Persistent.on_host": lambda self, mode="rw": ...,
    "Pool.allocate": lambda self, nbytes, stream=None: ...,
    "Pool.free_unused": lambda self: ...,
    "Pool.reserve": lambda self, size: ...,
    "Pool.reset_peaks": lambda self: ...,
    "Pool.stats": lambda self: ...,
    "Status": lambda state, reason: ...,
    "dask.Plugin": lambda limit=None: ...,
    "dask.Plugin.setup": lambda self, worker: ...,
    "dask.free_unused": lambda client: ...,
    "dask.stats": lambda client: ...,
}
PROPERTIES = {
    "Buffer": ["device_ptr", "nbytes", "ptr"],
    "Persistent": ["downloads", "uploads"],
    "Pool": ["in_use", "limit", "release_after", "reserved", "unused"],
}
STATS_FIELDS = [
    *("reserved", "in_use", "unused", "pending", "peak_reserved", "peak_in_use"),
    *("by_library", "outside", "driver_calls"),
]
# An equals sign marks a flag that takes a value.
COMMANDS = {
    "run": ["--limit=", "--record=", "--lines", "--report="],
    "replay": ["--limit=", "--smallest-limit", "--passes=", "--device=", "--kind=", "--json"],
    "report": ["-o=", "--output="],
    "doctor": [],
    "config": ["--cflags", "--libs", "--cmake-dir"],
}


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VRAMPOOL_")}
    environment |= {"VRAMPOOL_BACKEND": "simulated"} | variables
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def cli(*arguments):
    return run(sys.executable, "-m", "vrampool", *arguments)


def flags(option):
    return shlex.split(cli("config", option).stdout)


def assert_takes_every_call_of(released, today):
    """New arguments need defaults, and those that can go by position must come last."""
    old, new = inspect.signature(released).parameters, inspect.signature(today).parameters
    for name, argument in old.items():
        assert name in new
        assert (new[name].kind, new[name].default) == (argument.kind, argument.default), name
        if argument.kind < Parameter.KEYWORD_ONLY:
            assert list(new).index(name) == list(old).index(name), name
    for name in new.keys() - old.keys():
        gathers = new[name].kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        assert gathers or new[name].default is not Parameter.empty, name


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_arguments(name):
    if name.startswith("dask."):
        pytest.importorskip("distributed")
    assert_takes_every_call_of(CALLS[name], operator.attrgetter(name)(vrampool))


def test_every_name_is_exported():
    names = {name.partition(".")[0] for name in CALLS} - {"dask"} | {"Error", "OutOfMemoryError", "Stats"}
    assert names <= set(vrampool.__all__)


def test_dask_is_a_module_with_a_named_plugin():
    distributed = pytest.importorskip("distributed")
    from vrampool.dask import Plugin, __all__

    assert {"Plugin", "free_unused", "stats"} <= set(__all__)
    assert issubclass(Plugin, distributed.WorkerPlugin)
    assert Plugin.name == "vrampool"


@pytest.mark.parametrize("owner", PROPERTIES)
def test_a_class_keeps_its_properties(owner):
    for name in PROPERTIES[owner]:
        assert inspect.isdatadescriptor(getattr(getattr(vrampool, owner), name)), name


def test_the_objects_keep_their_protocols():
    code = """if True:
        import vrampool

        pool = vrampool.pool()
        pool.limit, pool.release_after = "1GiB", 60
        assert (pool.limit, pool.release_after) == (1 << 30, 60)
        assert pool._repr_html_() and pool.stats()._repr_html_()
        with vrampool.pool("pinned").allocate(8) as buffer:
            assert isinstance(buffer, vrampool.Buffer) and memoryview(buffer).nbytes == 8
        array = vrampool.empty((2, 3), "float32")
        assert (array.shape, array.dtype, array.nbytes) == ((2, 3), "float32", 24)
        assert array.__cuda_array_interface__ and array.__dlpack_device__() and array.__dlpack__(stream=None)
    """
    run(sys.executable, "-c", code)


def test_stats_and_status_keep_their_fields():
    assert [field.name for field in dataclasses.fields(vrampool.Stats)][: len(STATS_FIELDS)] == STATS_FIELDS
    assert vrampool.Status._fields == ("state", "reason")  # a third would break code that unpacks it


def test_the_errors_keep_their_bases():
    assert issubclass(vrampool.Error, Exception)
    assert {vrampool.Error, MemoryError} <= set(vrampool.OutOfMemoryError.__mro__)


def test_the_fixture_fails_only_a_test_that_leaks(tmp_path):
    code = """if True:
        import pytest, vrampool

        kept = []

        @pytest.mark.parametrize("keep", [False, True])
        def test_it(vrampool_no_leaks, keep):
            kept.extend([vrampool.pool().allocate(8)] * keep)
    """
    (tmp_path / "test_user.py").write_text(code)
    environment = os.environ | {"VRAMPOOL_BACKEND": "simulated"}
    command = [sys.executable, "-m", "pytest", "-q"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 passed, 1 error" in output
    assert "ERROR test_user.py::test_it[True]" in output


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    text = cli(command, "--help").stdout
    rows = re.findall(r"(?:^  |, )(-[\w-]+(?:, -[\w-]+)*)( [A-Z][\w.]*)?", text, re.MULTILINE)
    listed = {name + "=" * bool(value) for names, value in rows for name in names.split(", ")}
    assert {*COMMANDS[command], "--help"} <= listed


def test_the_installed_command_runs_a_script_or_a_module(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(*sys.argv[1:])")
    command = Path(sysconfig.get_path("scripts"), "vrampool")
    assert run(command, "run", tmp_path / "job.py", "--lines").stdout == "--lines\n"
    assert run(command, "run", "-m", "timeit", "-n1", "-r1").stdout.startswith("1 loop")


@pytest.mark.parametrize(
    ("variable", "value", "effect"),
    [
        ("VRAMPOOL_LIMIT", "1GiB", "pool().limit == 1 << 30"),
        ("VRAMPOOL_MAPPING", "slabs", "pool().reserve(8) or stats().reserved == 2 << 20"),
        ("VRAMPOOL_DEBUG", "1", "any(pool().allocate(8).read())"),
        ("VRAMPOOL_SIMULATED_MEMORY", "1GiB", "device_memory()[1] == 1 << 30"),
        ("VRAMPOOL_SIMULATED_DEVICES", "3", "device_memory(2)[1] == 80 << 30"),
    ],
)
def test_a_variable_keeps_its_effect(variable, value, effect):
    """VRAMPOOL_BACKEND=simulated is in every test here."""
    run(sys.executable, "-c", f"from vrampool import *; assert {effect}", **{variable: value})


def test_the_variables_still_take_their_defaults_by_name():
    code = "import vrampool; assert not any(vrampool.pool().allocate(8).read())"
    run(sys.executable, "-c", code, VRAMPOOL_MAPPING="pages", VRAMPOOL_DEBUG="0")


def test_the_library_keeps_its_name_and_its_symbols():
    folder = next(flag.removeprefix("-L") for flag in flags("--libs") if flag.startswith("-L"))
    library = ctypes.CDLL(f"{folder}/libvrampool.so.1")
    symbols = set(re.findall(r"\b(vrampool_\w+)\((?:void|int|const)", (STORED / "vrampool.h").read_text()))
    assert len(symbols) == 10
    assert [symbol for symbol in symbols if not hasattr(library, symbol)] == []


@pytest.mark.parametrize("header", ["released", "today's"])
def test_a_c_program_runs_on_todays_library(header, tmp_path):
    include = [f"-I{STORED}"] if header == "released" else flags("--cflags")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    run(*compiler, "-std=c11", *include, STORED / "program.c", "-o", tmp_path / "program", *flags("--libs"))
    assert run(tmp_path / "program").stdout == "passed\n"


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_the_cpp_header_keeps_its_names(tmp_path):
    run(NVCC, "-std=c++17", *flags("--cflags"), "--ptx", STORED / "names.cu", "-o", tmp_path / "names.ptx")


@pytest.mark.parametrize(
    ("pool", "allocations", "peak_live"),
    [
        ("--kind device --device 0", 5, 27 * MIB),
        ("--kind device --device 1", 1, 5 * MIB),
        ("--kind pinned", 3, 3000),
        ("--kind managed", 1, 3 * MIB),
    ],
)
def test_the_stored_trace_replays_whole(pool, allocations, peak_live):
    result = cli("replay", STORED / "trace.csv", "--json", *pool.split())
    figures = json.loads(result.stdout)
    assert {"backend", "allocations", "peak_live", "peak_reserved", "driver_calls"} <= figures.keys()
    assert (figures["allocations"], figures["peak_live"]) == (allocations, peak_live)
    # One line names the pools that were not chosen. Any other would be about rows that were left out.
    assert len(result.stderr.splitlines()) == 1, result.stderr


def test_the_stored_trace_gives_a_report_with_its_lines(tmp_path):
    result = cli("report", STORED / "trace.csv", "-o", tmp_path / "report.html")
    assert not re.search("skipped|warning", result.stderr)
    assert "train.py:5" in (tmp_path / "report.html").read_text()


def test_the_trace_with_regions_gives_the_peak_that_its_program_saw():
    figures = json.loads(cli("replay", TRACE_WITH_REGIONS, "--json").stdout)
    assert (figures["allocations"], figures["peak_live"]) == (5, 42 * MIB)
    assert figures["recorded_peak_reserved"] == 60 * MIB


def test_the_trace_with_regions_gives_a_report_of_what_slept(tmp_path):
    cli("report", TRACE_WITH_REGIONS, "-o", tmp_path / "report.html")
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", (tmp_path / "report.html").read_text())).split())
    assert 'cache, "kv" 1 16.00 MiB 16.00 MiB' in text
    assert "Peak asleep 40.00 MiB 26.00 MiB at the end" in text
    assert re.findall(r"Never freed (\d\S* \w+)", text) == ["26.00 MiB", "0 B"]
