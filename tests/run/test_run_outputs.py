"""`vrampool run --record` and `--report`, when the program or the disk does not play along."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.traces import command, error_line, figures

WAITING = """
import sys, time, vrampool
block = vrampool.pool().allocate("12MiB")
print("ready", flush=True)
time.sleep(60)
"""
# The child outlives its parent, and is then killed too.
FAMILY = """
import os, signal, time, vrampool
reading, writing = os.pipe()
if os.fork():
    os.read(reading, 1)
    os.kill(os.getpid(), signal.SIGTERM)
block = vrampool.pool().allocate("12MiB")
os.write(writing, b".")
while not os.path.exists("report.html"):
    time.sleep(0.05)
os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """It is the temporary folder too, so whatever is left behind shows."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def run(code, *options, **more):
    Path("train.py").write_text(code)
    return command("run", *options, "train.py", **more)


def title():
    return re.search("<h1>(.*)</h1>", Path("report.html").read_text())[1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["./train.py", "--token", "secret"], "train.py"),
        (["-m", "train"], "train"),
        (["env", sys.executable, "train.py"], "env train.py"),
    ],
)
def test_a_report_is_titled_with_the_program(words, expected):
    Path("train.py").write_text("import vrampool; vrampool.pool().allocate(8)")
    assert command("run", "--report", "report.html", *words).stderr.count("wrote") == 1
    assert title() == expected
    assert sorted(set(os.listdir()) - {"__pycache__"}) == ["report.html", "train.py"]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_program_that_is_killed_gets_its_report_and_leaves_nothing_else(sent):
    Path("train.py").write_text(WAITING)
    words = [sys.executable, "-m", "vrampool", "run", "--report", "report.html", "train.py"]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as program:
        assert program.stdout.readline() == b"ready\n"
        os.killpg(program.pid, sent)
        assert b"vrampool: wrote" in program.stderr.read()
    assert (program.returncode, title()) == (-sent, "train.py")
    assert "12.00 MiB" in Path("report.html").read_text()
    assert sorted(os.listdir()) == ["report.html", "train.py"]


def test_a_child_that_is_killed_after_its_parent_gets_its_report_too():
    assert run(FAMILY, "--report", "report.html").returncode == -signal.SIGTERM
    child, *others = sorted(os.listdir())
    assert others == ["report.html", "train.py"]
    assert "12.00 MiB" in Path(child).read_text()


def test_the_program_has_no_child_or_handler_that_it_did_not_ask_for():
    code = "import os, signal; print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL); os.wait()"
    result = run(code, "--report", "report.html")
    assert (result.stdout, "ChildProcessError" in result.stderr) == ("True\n", True)


def test_a_run_that_runs_out_has_the_line_that_asked_in_its_report():
    code = "import vrampool\nheld = vrampool.pool().allocate('48MiB')\nvrampool.pool().allocate('32MiB')"
    assert run(code, "--limit", "64MiB", "--lines", "--report", "report.html").returncode == 1
    text = " ".join(re.sub("<[^>]*>", " ", Path("report.html").read_text()).split())
    assert re.search(r"python asked for 32.00 MiB at \S*train.py:3 .* Who held what .*train.py:2 ", text)


@pytest.mark.parametrize("option", ["--record", "--report"])
def test_a_full_disk_is_refused_before_the_program_starts(option):
    assert "can't write /dev/full: No space left" in error_line(run("print('ran')", option, "/dev/full"))
    Path("earlier").write_text("kept")
    assert "can't write earlier: File too large" in error_line(
        run("print('ran')", option, "earlier", ulimit="-f 0")
    )
    assert (Path("earlier").read_text(), sorted(os.listdir())) == ("kept", ["earlier", "train.py"])


def test_the_trace_is_kept_if_its_report_cannot_be_written():
    result = run(
        "import os, vrampool; vrampool.pool().allocate(8); os.mkdir('report.html')", "--report", "report.html"
    )
    assert (result.returncode, "report.html: can't be written" in result.stderr) == (0, True)
    assert figures(re.search("the trace is kept: (.*)", result.stderr)[1])["peak_live"] == 8
