"""Paging in `vrampool top`, and beside version 0.3, which knows of none."""

import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB
from support.neighbours import command, top
from support.paging import page

HEADER = struct.Struct("IIQ")  # the verb, the number of words, and the version
TELL, CARD, TOLD = 2, 6, 10


def new_socket():
    fresh = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    fresh.settimeout(30)
    return fresh


def ask_as_version_0_3(door):
    with new_socket() as client:
        client.connect(str(door))
        client.send(HEADER.pack(TELL, 0, 0x7672616D << 32 | 1))
        return list(iter(lambda: client.recv(8192), b""))


def test_only_a_process_that_has_paged_has_the_line(start):
    pager, other = start(), start()
    pager(page)
    rows = top()
    paged = [(rows[each.pid]["paged_in"], rows[each.pid]["paged_out"]) for each in (pager, other)]
    assert paged == [(8 * MIB, 24 * MIB), (0, 0)]
    (line,) = re.findall("paged in.*", command("top", COLUMNS="80").stdout)
    assert (
        line == f"paged in 8.0 MiB, paged out 24.0 MiB, paging time {rows[pager.pid]['paging_seconds']:.3f} s"
    )


def test_top_has_the_time_that_stats_has(start):
    program = start()
    seconds = program(page).paging_seconds
    assert seconds > 0
    assert top()[program.pid]["paging_seconds"] == pytest.approx(seconds, abs=1e-8)


def test_version_0_3_is_told_only_what_it_knows(start, folder):
    start()(page)
    answers = ask_as_version_0_3(next(folder.glob("*.socket")))
    assert [HEADER.unpack_from(answer)[:2] for answer in answers] == [(CARD, 7), (TOLD, 5)]


def test_a_process_on_version_0_3_is_shown_with_no_paging(start, folder):
    program, door = start(), next(folder.glob("*.socket"))
    answers = ask_as_version_0_3(door)
    door.unlink()
    with new_socket() as old_process, ThreadPoolExecutor() as threads:
        old_process.bind(str(door))
        old_process.listen()
        rows = threads.submit(top)
        with old_process.accept()[0] as caller:
            assert HEADER.unpack_from(caller.recv(8192))[:2] == (TELL, 0)  # it hangs up on any other
            for answer in answers:
                caller.send(answer)
        row = rows.result()[program.pid]
    assert [row[key] for key in ("state", "paged_in", "paging_seconds")] == ["pooled", None, None]
