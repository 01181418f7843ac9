"""`vrampool run`, as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import venv

import pytest

RUN = [sys.executable, "-m", "vrampool", "run"]
NOTHING = "no process reported any use of the pool"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(name, code):
    with open(name, "w") as file:
        file.write(textwrap.dedent(code))
    return name


def run(*arguments, status=0, stdin="", **variables):
    result = subprocess.run(
        [*RUN, *arguments], env=os.environ | variables, input=stdin, capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    return result


def summary(result):
    """Its rows, without the titles and the process."""
    _titles, *rows = result.stderr.split("vrampool: who used what\n")[1].splitlines()
    return sorted(re.split(" {2,}", row.strip())[1:] for row in rows)


@pytest.mark.parametrize("program", [["echo.py"], ["-m", "echo"]])
def test_the_program_sees_what_plain_python_shows_it(program):
    write("echo.py", "import json, sys; print(json.dumps([__name__, sys.argv, sys.path, input()]))")
    words = [*program, "--limit", "x", "--", "--help", "-m", "", "two words", "$HOME*"]
    plain = subprocess.run([sys.executable, *words], input="typed", capture_output=True, text=True)
    assert json.loads(run("--limit", "1GiB", *words, stdin="typed").stdout) == json.loads(plain.stdout)


@pytest.mark.parametrize(
    "options",
    [["--limit=1GiB"], ["--share", "--limit", "2GiB", "--limit", "1GiB"], ["--limit", "1GiB", "--"]],
)
def test_the_options_end_where_the_program_begins(options):
    result = run(*options, "sh", "-c", 'echo $VRAMPOOL_LIMIT "$@"', "sh", "--share", "-h")
    assert result.stdout == "1GiB --share -h\n"


@pytest.mark.parametrize(
    ("code", "status"), [("pass", 0), ("raise SystemExit(7)", 7), ("1 / 0", 1), ("import os; os._exit(9)", 9)]
)
def test_the_exit_status_is_kept_and_nothing_is_left_behind(code, status):
    assert run(write("end.py", code), status=status).stderr.count(NOTHING) == 1
    assert os.listdir("temporary") == []


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (signal.SIGINT, -signal.SIGINT),
        (signal.SIGTERM, -signal.SIGTERM),
        (signal.SIGKILL, -signal.SIGKILL),
        (signal.SIGUSR1, 5),
    ],
)
def test_signals_reach_the_program(sent, status):
    code = """
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
        print("ready", flush=True)
        time.sleep(60)
    """
    with subprocess.Popen([*RUN, write("wait.py", code)], stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"ready\n"
        program.send_signal(sent)
        assert program.wait() == status


def test_it_prints_each_librarys_peak():
    code = """
        import vrampool
        from vrampool import _core
        vrampool.pool().allocate("8MiB").free()
        _core.pool(_core.Kind.device, 0).allocate(4 << 20, None, False, _core.owner("odd\\x1b\\nname"))
        vrampool.pool("pinned").allocate("4MiB")
        vrampool.pool("managed")
    """
    result = run(write("use.py", code))
    device, pinned = summary(result)
    assert device == ["device 0", "8.00 MiB", "8.00 MiB", "python 8.00 MiB, odd", "name 4.00 MiB"]
    assert (pinned[0], pinned[2:]) == ("pinned", ["4.00 MiB", "python 4.00 MiB"])
    assert result.stdout == ""


def test_children_get_the_pool_and_the_limit_however_they_start():
    code = """
        import multiprocessing, subprocess, sys

        def work(mib):
            import vrampool
            assert sys.modules["vrampool._adapters.install"]._statuses
            assert vrampool.pool().limit == 64 << 20
            vrampool.pool().allocate(mib << 20)

        if __name__ == "__main__":
            for mib, method in [(4, "fork"), (8, "forkserver"), (12, "spawn")]:
                multiprocessing.get_context(method).Process(target=work, args=[mib]).start()
            subprocess.run([sys.executable, "-c", "import family; family.work(16)"], check=True)
    """
    with tempfile.TemporaryDirectory() as short:  # the fork server's socket has a path of at most 107 bytes
        rows = summary(run("--limit", "64MiB", write("family.py", code), TMPDIR=short))
    assert sorted(row[-1] for row in rows) == sorted(f"python {mib}.00 MiB" for mib in (4, 8, 12, 16))


def child_prints(code, *options):
    """What a Python prints that is not the run's first process."""
    result = run(*options, "sh", "-c", f"{sys.executable} {write('child.py', code)}; exit $?")
    assert "without the pool" not in result.stderr
    return result


def test_a_child_that_cannot_reach_the_driver_loads_nothing_of_vrampool():
    code = "import ctypes, numpy, sys, zlib; print([name for name in sys.modules if 'vrampool' in name])"
    assert child_prints(code).stdout == "[]\n"


@pytest.mark.parametrize("module", ["ctypes; ctypes.CDLL(None)", "psutil", "vrampool._core"])
def test_a_child_starts_before_it_loads_native_code(module):
    code = f"""
        import importlib.util, os, sys
        importlib.util.find_spec("torch")
        assert "vrampool" not in sys.modules
        os.environ.clear()
        import {module}
        print("driver" in sys.modules["vrampool._adapters.statuses"].decided)
    """
    assert child_prints(code).stdout == "True\n"


def test_a_childs_threads_may_all_be_the_first_to_need_the_pool():
    code = """
        import importlib, sys, threading

        def load(name):
            together.wait()
            importlib.import_module(name)
            seen.append("driver" in sys.modules["vrampool._adapters.statuses"].decided)

        seen, names = [], ["markupsafe", "psutil", "vrampool"]
        together = threading.Barrier(len(names))
        threads = [threading.Thread(target=load, args=[name]) for name in names]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(seen)
    """
    assert child_prints(code).stdout == f"{[True] * 3}\n"


def test_a_child_starts_though_another_finder_imports_vrampool():
    """As pytest does, for a package that comes with a plug-in."""
    code = """
        import importlib.machinery, sys, types

        def find_spec(name, path, target):
            return importlib.machinery.PathFinder.find_spec(name, path) if "vrampool" in name else None

        sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
        import vrampool
        vrampool.pool().allocate("4MiB")
    """
    assert [row[-1] for row in summary(child_prints(code))] == ["python 4.00 MiB"]


def test_the_programs_folder_is_not_searched_for_what_the_pool_imports():
    os.mkdir("project")
    write("project/gzip.py", "raise SystemExit('this script was not to run')")
    write("project/child.py", "import psutil, vrampool._core as core; core.pool(core.Kind.device, 0)")
    result = run("sh", "-c", f"cd project; {sys.executable} child.py; exit $?")
    assert result.stderr == f"vrampool: {NOTHING}\n"


def test_a_child_may_fork_while_another_of_its_threads_starts_the_pool():
    code = """
        import os, signal, sys, threading

        def pause_in_the_start(frame, event, argument):
            if frame.f_code.co_name == "install":
                is_starting.set()
                is_forking.wait()

        is_starting, is_forking = threading.Event(), threading.Event()
        os.register_at_fork(before=is_forking.set)
        threading.setprofile(pause_in_the_start)
        threading.Thread(target=__import__, args=["psutil"]).start()
        is_starting.wait()
        if os.fork() == 0:
            signal.alarm(20)
            import markupsafe
            os._exit(0)
        print(os.wait()[1])
    """
    assert child_prints(code).stdout == "0\n"


def test_native_code_that_the_start_loads_does_not_start_the_pool_again():
    code = """
        import sys

        def note(event, arguments):
            if event == "os.putenv" and arguments[0] == b"VRAMPOOL_RUN_IS_RECORDING":
                print("starting")
                import markupsafe

        sys.addaudithook(note)
        import psutil
    """
    assert child_prints(code, "--record", "trace.csv").stdout == "starting\n"


def test_a_start_that_ctrl_c_cuts_short_is_made_again():
    code = """
        import contextlib, sys

        def interrupt_once(event, arguments):
            if event == "import" and arguments[0] == "vrampool._debug.recording" and interrupts:
                raise interrupts.pop()

        interrupts = [KeyboardInterrupt]
        sys.addaudithook(interrupt_once)
        with contextlib.suppress(KeyboardInterrupt):
            import psutil
        assert not interrupts
        import psutil, vrampool
        vrampool.pool().allocate("4MiB")
    """
    assert [row[-1] for row in summary(child_prints(code))] == ["python 4.00 MiB"]


def test_a_child_starts_though_its_own_sitecustomize_has_imported_vrampool(monkeypatch):
    os.mkdir("site")
    write("site/sitecustomize.py", "import vrampool")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site") + os.pathsep + os.environ.get("PYTHONPATH", ""))
    result = child_prints("import vrampool; vrampool.pool().allocate('4MiB')")
    assert [row[-1] for row in summary(result)] == ["python 4.00 MiB"]


def test_a_childs_row_covers_exit_handlers_from_before_it_needed_the_pool():
    code = """
        import atexit
        atexit.register(lambda: vrampool.pool().allocate("4MiB"))
        import vrampool
    """
    assert [row[-1] for row in summary(child_prints(code))] == ["python 4.00 MiB"]


def test_garbage_is_collected_in_a_shortage_though_the_program_names_nothing_of_vrampool():
    code = """
        import gc
        from vrampool import _core
        gc.disable()
        for _ in range(3):
            cycle = None
            cycle = [_core.Allocation(_core.pool(_core.Kind.device, 0), 8 << 20, None, _core.owner("cupy"))]
            cycle.append(cycle)
    """
    assert summary(run("--limit", "8MiB", write("cycles.py", code)))[0][-1] == "cupy 8.00 MiB"


def test_a_forked_child_does_not_report_its_parents_blocks():
    code = """
        import os, vrampool
        block = vrampool.pool().allocate("4MiB")
        if os.fork() == 0:
            raise SystemExit
        os.wait()
    """
    assert summary(run(write("fork.py", code))) == [["device 0", "4.00 MiB", "4.00 MiB", "python 4.00 MiB"]]


def test_torchrun_and_data_loader_workers_are_reached():
    pytest.importorskip("torch")
    code = """
        import torch, vrampool

        def load(batch):
            return vrampool.pool().allocate("8MiB").nbytes

        assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=load)) == [8 << 20]
        vrampool.pool().allocate("4MiB")
    """
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run("-m", "torch.distributed.run", "--nproc-per-node=1", *meeting, write("train.py", code))
    assert [row[-1] for row in summary(result)] == ["python 4.00 MiB", "python 8.00 MiB"]
    assert "train.py (rank 0)" in result.stderr


def test_the_program_starts_before_numpy_and_the_driver():
    code = """
        import os, sys
        assert "numpy" not in sys.modules
        os.environ["VRAMPOOL_SIMULATED_DEVICES"] = "5"  # read when the driver is opened
        from vrampool import *
        import vrampool
        print(vrampool._core.device_count(), stats is vrampool.stats, hasattr(vrampool, "misspelt"))
    """
    assert run(write("early.py", code)).stdout == "5 True False\n"


@pytest.mark.parametrize("ending", ["", "raise ValueError('broken')"])
def test_the_users_sitecustomize_still_runs_once(folder, ending):
    os.mkdir("mine")
    write("mine/sitecustomize.py", f"import sys; sys.runs = getattr(sys, 'runs', 0) + 1\n{ending}")
    code = """
        import sys
        print(sys.runs, "vrampool._adapters.install" in sys.modules, sys.modules.get("sitecustomize"))
    """
    paths = os.pathsep.join(filter(None, [str(folder / "mine"), os.environ.get("PYTHONPATH")]))
    result = run(write("show.py", code), PYTHONPATH=paths)
    assert result.stdout.startswith("1 True")
    assert "ValueError: broken" in result.stderr if ending else "mine" in result.stdout


@pytest.mark.parametrize("has_broken_copy", [False, True])
def test_a_python_without_a_working_vrampool_still_runs(has_broken_copy):
    venv.create("bare", symlinks=True)
    os.makedirs("other/vrampool")  # with no __init__.py, it is only a folder
    if has_broken_copy:
        write("other/vrampool/__init__.py", "")
    code = """
        import os, subprocess
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(os.pathsep)[0] + os.pathsep + "other"
        code = "import ctypes; ctypes.CDLL(None); print('fine')"
        subprocess.run(["bare/bin/python", "-c", code], stderr=subprocess.STDOUT, check=True)
    """
    *notes, last = run(write("start.py", code)).stdout.splitlines()
    assert last == "fine"
    assert ["runs without the pool" in note for note in notes] == [True] * has_broken_copy


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ([], {}, "name a script"),
        (["-m"], {}, "name a script"),
        (["missing.py"], {}, "there is no script missing.py"),
        (["--limt", "1GiB", "fine.py"], {}, "unknown option --limt"),
        (["--limit", "lots", "fine.py"], {}, "--limit: "),
        (["--limit", "", "fine.py"], {}, "--limit: "),
        (["fine.py"], {"VRAMPOOL_LIMIT": "-1"}, "VRAMPOOL_LIMIT: "),
        (["fine.py"], {"VRAMPOOL_BACKEND": "gpu"}, "VRAMPOOL_BACKEND must be"),
    ],
)
def test_bad_input_is_refused_before_the_program_starts(arguments, variables, cause):
    write("fine.py", "print('ran')")
    result = run(*arguments, status=1, **variables)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_the_table_has_the_peaks_that_the_program_has_reset():
    code = """
        import vrampool
        vrampool.pool().allocate("64MiB").free()
        vrampool.free_unused()
        vrampool.pool().reset_peaks()
    """
    assert summary(run(write("reset.py", code))) == [
        ["device 0", "64.00 MiB", "64.00 MiB", "python 64.00 MiB"]
    ]


@pytest.mark.parametrize("command", [["env", "-i", "true"], [*RUN, "true"], ["sh", "-c", "kill -9 $$"]])
def test_a_run_that_cannot_close_leaves_no_file_past_the_next(folder, command):
    with subprocess.Popen(
        [*RUN, "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as live:
        live.stdout.readline()
        its_own = set((folder / "temporary").iterdir())
        subprocess.run([*RUN, *command], check=False)
        run("true")
        assert set((folder / "temporary").iterdir()) == its_own != set()
