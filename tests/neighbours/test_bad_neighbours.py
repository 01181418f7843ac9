"""Whatever the other processes do, the program is undisturbed."""

import json
import os
import random
import socket
import sys
from pathlib import Path

import pytest
from support import MIB, run_python
from support.building import output_of
from support.neighbours import all_are_intact, command, keep, top

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play another user")


def connect(folder):
    client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    client.settimeout(30)
    client.connect(str(next(folder.glob("*.socket"))))
    return client


def is_dropped(client):
    with client:
        try:
            return client.recv(100) == b""
        except ConnectionResetError:
            return True


def test_rubbish_too_much_or_nothing_is_dropped(start, folder):
    program, rng = start(sleep_when_idle=0), random.Random(0)
    program(keep, 8 * MIB)
    mute = [connect(folder) for _ in range(50)]
    for size in (1, 7, 16, 24, 32, 100, 5000, 100_000):
        for message in (rng.randbytes(size), bytes(size)):
            client = connect(folder)
            client.send(message)
            assert is_dropped(client), size
    assert top()[program.pid]["in_use"] == 8 * MIB
    assert all(map(is_dropped, mute))
    assert program(all_are_intact)


def test_a_program_that_closes_every_descriptor_keeps_its_own_files(folder, tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789abcdef")
    run_python(f"""
        import os, vrampool
        from support.neighbours import command
        vrampool.install()
        vrampool.pool()
        os.closerange(3, 100)
        files = [os.open({str(tmp_path / "file")!r}, os.O_RDONLY) for _ in range(20)]
        command("top")
        if not os.fork():
            os._exit(len([os.fstat(file) for file in files]))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 20
        assert [os.read(file, 4) for file in files] == [b"0123"] * 20
    """)


@as_root
def test_another_user_is_never_answered(start, folder):
    start()
    door = next(folder.glob("*.socket"))
    folder.chmod(0o755), door.chmod(0o777)  # so that only the program's own check is left
    code = f"""
        import os, socket
        os.setuid({NOBODY})
        client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        client.connect({str(door)!r})
        client.settimeout(3)  # less than a caller of the same user gets
        assert client.recv(100) == b""
    """
    run_python(code)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: folder.chmod(0o777), "other users can write to it"),
        pytest.param(lambda folder: os.chown(folder, NOBODY, -1), "another user owns it", marks=as_root),
    ],
)
def test_an_unsafe_folder_is_refused_and_the_program_runs_alone(folder, spoil, cause):
    spoil(folder)
    result = run_python("import vrampool; vrampool.install(share=True); vrampool.pool().allocate(1)")
    assert "runs alone" in result.stderr
    assert cause in result.stderr
    assert cause in command("top").stdout.replace("\n", "")
    assert not list(folder.iterdir())


def test_a_crowd_that_is_killed_at_random_neither_hangs_nor_loses_a_byte():
    findings = json.loads(output_of(sys.executable, Path(__file__).with_name("crowd.py"), 5))
    assert findings["failures"] == []
    assert findings["wakes"] > 0
