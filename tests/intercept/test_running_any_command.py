"""`vrampool run` on programs with no Python, over the stand-in driver."""

import gzip
import os
import re
import subprocess
import sys

import pytest
from support import stand_in
from support.building import EXAMPLES, NO_PYTHON_OUTPUT, TESTS, flags, output_of

from vrampool._adapters import LIBRARIES
from vrampool._run import preloading

OUT_OF_MEMORY = 2
ROW = r"\d+ unchanged +device 0 +64.00 MiB +64.00 MiB +unchanged 64.00 MiB"


@pytest.fixture(scope="session")
def unchanged(tmp_path_factory, driver_folder):
    def fill(folder):
        source = TESTS / "cpp/watch/unchanged.cpp"
        stand_in.build(folder / "unchanged", [source], f"-L{driver_folder}", "-l:libcuda.so.1")

    return stand_in.built_once(tmp_path_factory, "with a space", fill) / "unchanged"


@pytest.fixture
def run(on_stand_in, tmp_path):
    def run(*words, **variables):
        return subprocess.run(
            [sys.executable, "-m", "vrampool", "run", *map(str, words)],
            env=os.environ | on_stand_in | {"TMPDIR": str(tmp_path)} | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )

    yield run
    assert not list(tmp_path.glob("vrampool-run-*"))


def test_a_binary_is_pooled_and_the_table_shows_what_was_outside(run, unchanged):
    result = run(unchanged, 64)
    assert result.returncode == 0, result.stderr
    assert re.search(ROW, result.stderr), result.stderr
    assert re.search(r"Peak outside.*pinned +0 B +0 B +unchanged 1.00 MiB", result.stderr, re.S), (
        result.stderr
    )


@pytest.mark.parametrize("library", [name for name in LIBRARIES if name != "driver"])
def test_a_python_child_starts_before_a_librarys_first_line_and_hooks_it_after_its_last(
    run, tmp_path, library
):
    module = LIBRARIES[library]
    show = f"import sys; print(sys.modules['vrampool._adapters.statuses'].decided[{library!r}].state)"
    for package in ["numba_cuda", module.partition(".")[0], module.replace(".", "/")]:
        (tmp_path / package).mkdir(exist_ok=True)
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / package / "__init__.py").write_text(show)
    (tmp_path / "child.py").write_text(f"import {module}; {show}")
    result = run("sh", "-c", f"{sys.executable} child.py; exit $?")
    # These are empty, which only the libraries that need no adapter get away with.
    outcome = "pooled" if library in ("cuda.core", "rmm") else "left out"
    assert result.stdout.splitlines() == ["on import", outcome], result.stderr


def test_a_python_child_that_opens_the_driver_by_itself_is_pooled(run, tmp_path):
    (tmp_path / "child.py").write_text("""if True:
        from ctypes import CDLL, byref, c_size_t, c_void_p
        cuda, context, block = CDLL("libcuda.so.1"), c_void_p(), c_void_p()
        assert not cuda.cuInit(0) | cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        assert not cuda.cuCtxSetCurrent(context) | cuda.cuMemAllocAsync(byref(block), c_size_t(8 << 20), None)
    """)
    result = run("sh", "-c", f"{sys.executable} child.py; exit $?")
    assert re.search(r"child.py +device 0 +8.00 MiB +8.00 MiB", result.stderr), result.stderr


def test_a_binary_is_limited_and_keeps_its_exit_status(run, unchanged):
    assert run("--limit", "32MiB", unchanged, 64).returncode == OUT_OF_MEMORY


def test_a_binary_that_pages_says_so_in_the_table_and_the_report(run, unchanged, tmp_path):
    result = run("--limit", "64MiB", "--overflow", "64MiB", "--report", "page.html", unchanged, *[8] * 12)
    assert re.search(r"Paged out.* 32.00 MiB +\d+\.\d{3} s\n", result.stderr, re.S), result.stderr
    assert "Paged out</dt><dd><strong>32.00 MiB" in (tmp_path / "page.html").read_text()


def test_a_shell_script_has_a_row_for_each_process(run, unchanged, tmp_path):
    (script := tmp_path / "job").write_text('#!/bin/sh\n"$1" 64 && "$1" 64 && exit 3\n')
    script.chmod(0o755)
    result = run(script, unchanged)
    assert (result.returncode, len(re.findall(ROW, result.stderr))) == (3, 2), result.stderr


def test_a_binary_is_recorded_and_reported(run, unchanged, tmp_path):
    result = run("--record", "trace.csv.gz", "--report", "page.html", unchanged, 64)
    assert "unchanged" in (tmp_path / "page.html").read_text(), result.stderr
    assert b",unchanged" in gzip.decompress((tmp_path / "trace.csv.gz").read_bytes())


def test_without_the_watch_a_binary_runs_as_it_is(run, unchanged):
    result = run("--limit", "32MiB", unchanged, 64, VRAMPOOL_INTERCEPT="0")
    assert (result.returncode, "VRAMPOOL_INTERCEPT=0 is set" in result.stderr) == (0, True), result.stderr


@pytest.mark.parametrize("reason", ["statically linked", "set-id"])
def test_a_program_that_cannot_be_reached_runs_and_says_why(run, tmp_path, reason):
    (source := tmp_path / "source.cpp").write_text("int main() { return 5; }")
    program = stand_in.build(tmp_path / "program", [source], *(["-static"] if "static" in reason else []))
    if reason == "set-id":
        if os.getuid() != 0:
            pytest.skip("only root can give a file to another group")
        os.chown(program, -1, 12345)
        program.chmod(0o2755)
    result = run(program)
    assert (result.returncode, reason in result.stderr) == (5, True), result.stderr


def test_a_child_that_never_uses_cuda_loads_neither_the_pool_nor_cpp(run):
    maps = run("cat", "/proc/self/maps").stdout
    assert "libvrampool_preload" in maps
    assert not re.search(r"libvrampool\.so|libstdc\+\+|libcuda", maps)


def test_a_plug_in_that_brings_the_driver_in_is_pooled(run, driver_folder, tmp_path):
    plug_in = [TESTS / "cpp/watch/unchanged.cpp"], "-shared", "-fPIC", f"-L{driver_folder}", "-l:libcuda.so.1"
    stand_in.build(tmp_path / "unchanged", *plug_in)
    (source := tmp_path / "source.cpp").write_text(
        "#include <dlfcn.h>\nint main(int count, char** words) {"
        ' return ((int (*)(int, char**))dlsym(dlopen("./unchanged", RTLD_NOW), "main"))(count, words); }'
    )
    result = run(stand_in.build(tmp_path / "host", [source], "-ldl"), 64)
    assert re.search(ROW.replace("unchanged", "host", 1), result.stderr), result.stderr


def test_a_loaders_variable_named_as_a_call_of_the_driver_stays_its_own(run, tmp_path):
    (source := tmp_path / "loader.cpp").write_text(
        "int (*cuInit)(unsigned); void load() { cuInit = nullptr; }"
    )
    library = stand_in.build(tmp_path / "libloader.so", [source], "-shared", "-fPIC")
    (source := tmp_path / "source.cpp").write_text("void load(); int main() { load(); }")
    assert run(stand_in.build(tmp_path / "program", [source], library)).returncode == 0


def test_dlopen_still_searches_its_callers_own_path(tmp_path):
    (tmp_path / "own").mkdir()
    (source := tmp_path / "source.cpp").write_text(
        '#include <dlfcn.h>\nint main() { return !dlopen("libown.so", RTLD_NOW); }'
    )
    stand_in.build(tmp_path / "own/libown.so", [], "-shared")
    program = stand_in.build(tmp_path / "program", [source], "-ldl", "-Wl,-rpath,$ORIGIN/own")
    assert output_of(program, LD_PRELOAD=str(preloading._LIBRARY)) == ""


def test_a_program_that_links_the_pool_and_not_the_driver_runs(run, tmp_path):
    program = stand_in.build(tmp_path / "linked", [EXAMPLES / "no_python.cpp"], *flags())
    result = run(program)
    assert (result.returncode, result.stdout) == (0, NO_PYTHON_OUTPUT), result.stderr
