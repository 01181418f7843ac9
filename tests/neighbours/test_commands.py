"""`vrampool top`, `trim`, `sleep` and `wake`."""

import os
import pty
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from support import MIB
from support.children import eventually, held
from support.neighbours import all_are_intact, command, hoard, keep, top

import vrampool
from vrampool import _core
from vrampool._neighbours import nvml, overview
from vrampool._pool.buffer import Buffer


def keep_as(library):
    held[library] = Buffer(_core.pool(_core.Kind.device, 0), MIB, None, _core.owner(library))


def test_json_has_a_row_for_each_process(start):
    busy, sleeper = start(), start(sleep_when_idle=5)
    busy(keep, 8 * MIB), busy(hoard, 16 * MIB), sleeper(keep, 12 * MIB), sleeper(vrampool.sleep)
    keys = ["device", "reserved", "in_use", "asleep", "by_library", "state"]
    assert {pid: [row[key] for key in keys] for pid, row in top().items()} == {
        busy.pid: [0, 24 * MIB, 8 * MIB, 0, {"python": 8 * MIB}, "pooled"],
        sleeper.pid: [0, 0, 0, 12 * MIB, {}, "asleep"],
    }


def test_off_a_terminal_it_prints_once_in_80_columns_and_names_stay_text(start):
    program = start()
    for name in ["[bold red]x[/]", "a\x9b2Jb", *(f"a_library_with_a_long_name_{at}.so" for at in range(4))]:
        program(keep_as, name)
    text = command("top", COLUMNS="80").stdout
    assert f"{program.pid}" in text
    assert "[bold red]x[/]" in text
    assert not {"\x1b", "\x9b"} & set(text)
    assert max(map(len, text.splitlines())) <= 80
    assert f"{program.pid} " in command("top", COLUMNS="40").stdout


def test_on_a_terminal_it_stays_until_q(start):
    program = start()
    terminal, its_end = pty.openpty()
    words, variables = [sys.executable, "-m", "vrampool", "top"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(words, stdin=its_end, stdout=its_end, env=variables) as viewer:
        os.close(its_end)
        seen = b""
        while seen.count(str(program.pid).encode()) < 2:
            seen += os.read(terminal, 65536)
        os.write(terminal, b"q")
    os.close(terminal)
    assert viewer.returncode == 0


def test_processes_without_the_pool_come_from_nvml(start, monkeypatch):
    program = start()
    program(keep, 8 * MIB)
    uuid = top()[program.pid]["uuid"]
    users = [(program.pid, 10 * MIB), (os.getpid(), 50 * MIB)]
    monkeypatch.setattr(nvml, "cards", lambda: [nvml.Card(3, uuid, "A card", 60 * MIB, 200 * MIB, users)])
    monkeypatch.setattr(_core, "is_simulated", lambda: False)
    (card,) = overview.look().cards
    assert [(each.pid, each.device, each.reserved, each.outside) for each in card.processes] == [
        (os.getpid(), 3, None, 50 * MIB),
        (program.pid, 3, 8 * MIB, 2 * MIB),
    ]


def test_trim_sleep_and_wake_act_on_a_process_that_does_not_share(start):
    program = start()
    program(keep, 8 * MIB), program(hoard, 16 * MIB)
    for word, reserved, asleep in [("trim", 8, 0), ("sleep", 0, 8), ("wake", 8, 0)]:
        assert command(word, program.pid).returncode == 0
        stats = program(vrampool.stats)
        assert (stats.reserved, stats.asleep) == (reserved * MIB, asleep * MIB)
    assert program(all_are_intact)


@pytest.mark.parametrize("word", ["trim", "sleep", "wake", "pause", "resume"])
def test_a_process_that_cannot_be_reached_gets_one_line(start, word):
    dead, stopped, idle = start(), start(), subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    dead.kill()
    stopped.stop()
    for pid, cause in [
        (dead.pid, "no process"),
        (idle.pid, "no socket"),
        (stopped.pid, "does not answer"),
    ]:
        result = command(word, pid)
        assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (1, 1, True), result
    idle.communicate()


def test_a_process_is_reached_after_its_first_thread_has_ended(folder):
    code = """if True:
        import ctypes, sys, threading, vrampool
        vrampool.install()
        vrampool.pool().allocate(1).free()
        threading.Thread(target=sys.stdin.read).start()
        ctypes.CDLL(None).pthread_exit(None)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as program:
        try:
            eventually(lambda: "State:\tZ" in Path(f"/proc/{program.pid}/status").read_text())
            result = command("trim", program.pid)
        finally:
            program.kill()
    assert "now holds 0" in result.stdout, result


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can play another user")
def test_another_users_process_gets_one_line(folder):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=65534) as foreign:
        assert f"process {foreign.pid} is another user's" in command("trim", foreign.pid).stderr


@pytest.mark.parametrize(
    ("variables", "name"),
    [({"JPY_SESSION_NAME": "/work/Träning 2.ipynb"}, "Träning 2.ipynb"), ({}, "kernel-0a1b2c3d")],
)
def test_a_notebook_is_named(folder, tmp_path, variables, name):
    code = "import vrampool; vrampool.install(); vrampool.pool().allocate(1); print(flush=True); input()"
    (tmp_path / "ipykernel_launcher.py").write_text(code)
    words = [sys.executable, "-m", "ipykernel_launcher", "-f", "/run/kernel-0a1b2c3d-4e5f.json"]
    options = {"cwd": tmp_path, "env": os.environ | variables, "stdin": -1, "stdout": -1}
    with subprocess.Popen(words, **options) as kernel:
        kernel.stdout.readline()
        assert top()[kernel.pid]["name"] == name
        kernel.communicate(b"\n")


def test_mig_instances_are_parts_of_their_card(start, monkeypatch):
    program = start()
    uuids = {"card": "GPU-whole", 0: "MIG-other", 2: "MIG-" + top()[program.pid]["uuid"]}

    def instance(_, index):
        if index not in uuids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return index

    answers = {
        "GetCount": lambda: 1,
        "GetHandleByIndex": lambda _: "card",
        "GetMaxMigDeviceCount": lambda _: 7,
        "GetMigDeviceHandleByIndex": instance,
        "GetUUID": uuids.get,
        "GetName": lambda _: "A card",
        "GetMemoryInfo": lambda _: SimpleNamespace(used=0, total=200 * MIB),
        "GetComputeRunningProcesses": lambda _: [],
        "GetGraphicsRunningProcesses": lambda _: [],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", answer)
    monkeypatch.setattr(nvml, "cards", lambda: list(nvml._cards()))
    monkeypatch.setattr(_core, "is_simulated", lambda: False)
    assert [(card.device, card.name, len(card.processes)) for card in overview.look().cards] == [
        (0, "A card, instance 0", 0),
        (0, "A card, instance 2", 1),
    ]
