"""Lending device memory to another process, on the simulated device."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy
import pytest
from support import MIB, Stream, run_python, simulator
from support.children import Child, drop, eventually, held

import vrampool
from vrampool import _core
from vrampool._base.streams import PER_THREAD
from vrampool._sharing import borrower, lender, tickets


def lend(buffer, offset=0, stream=0, owner=None):
    return lender.lend(buffer.ptr + offset, buffer.nbytes - offset, stream, owner and lender.Part(owner))


def filled(pool, size, ending):
    buffer = pool.allocate(size, stream=0)
    buffer.write(ending, size - len(ending))
    return buffer


def open_unread(ticket, name="first"):
    held[name] = borrower.borrow(ticket, 0), ticket.offer.size


def receive(ticket, name="first"):
    open_unread(ticket, name)
    return read(name)


def read(name="first"):
    (borrowed, size), result = held[name], numpy.empty(4, "uint8")
    _core.copy_and_wait(0, result.ctypes.data, borrowed.ptr + size - 4, 4, 0)
    return result.tobytes()


def mapped_bytes():
    return simulator.report().mapped_bytes


def await_empty(pool):
    eventually(lambda: pool.free_unused().reserved == 0)


@pytest.fixture
def child(pool):
    with Child() as started:
        yield started


@pytest.mark.parametrize("ending", ["drop", "kill"])
def test_a_stitched_block_outlives_its_free_until_the_child_is_done(pool, child, ending):
    spacers = [pool.allocate(100 * MIB) for _ in range(6)][::2]
    stitched = filled(pool, 290 * MIB + 4, b"lent")
    assert child(receive, lend(stitched, offset=5 * MIB + 3)) == b"lent"
    del spacers, stitched
    assert (pool.free_unused().in_use, pool.stats().pending) == (0, 290 * MIB + 512)
    filled(pool, 290 * MIB + 4, b"mine")
    assert child(read) == b"lent"
    child(drop) if ending == "drop" else child.kill()
    await_empty(pool)


def test_the_child_sees_the_work_that_was_queued_before_the_send(pool, child):
    slow = Stream(held=True)
    slow.fill(buffer := pool.allocate(8, slow), 6)
    child(mapped_bytes)
    child.ask(receive, lend(buffer, stream=slow.ptr))
    assert not child.has_answered(0.3)
    slow.resume()
    assert child.answer() == b"\6" * 4
    buffer.write(b"more", 4)
    assert child(read) == b"more"


def test_pages_stay_mapped_until_the_sender_gives_them_up(pool, child):
    buffer = filled(pool, 24 * MIB, b"once")
    assert child(receive, lend(buffer)) == b"once"
    child(drop)
    mapped = child(mapped_bytes)
    assert mapped >= buffer.nbytes
    child(simulator_refuses_everything, True)  # so it can only use what it has
    child(open_unread, lend(buffer, offset=9 * MIB))
    child(simulator_refuses_everything, False)
    assert child(read) == b"once"
    child(drop)
    assert child(mapped_bytes) == mapped
    buffer.free()
    assert pool.free_unused().reserved == child(mapped_bytes) == 0


def test_the_sender_keeps_one_page_open_and_only_until_it_gives_a_page_up(pool, child):
    def open_pages():
        return sum("memfd" in str(link.resolve()) for link in Path("/proc/self/fd").iterdir())

    buffers = [filled(pool, 24 * MIB, b"kept") for _ in range(3)]
    before = open_pages()
    for buffer in buffers:
        assert child(receive, lend(buffer)) == b"kept"
        child(drop)
    assert open_pages() == before + 1
    for buffer in buffers:
        buffer.free()
    pool.free_unused()
    assert open_pages() == before


def simulator_refuses_everything(refuses):
    simulator.fail_calls(0, 1000 if refuses else 0, True)


def test_a_stale_mapping_is_never_read_as_a_later_block(pool, child):
    draws, buffers, received = random.Random(0), {}, {}
    for step in range(400):
        name, action = draws.randrange(12), draws.random()
        if action < 0.35:
            size = draws.choice([draws.randint(4, MIB), draws.randint(MIB, 70 * MIB)])
            buffers[name] = filled(pool, size, b"%04d" % step), b"%04d" % step
        elif action < 0.65 and name in buffers:
            received[name] = buffers[name][1]
            assert child(receive, lend(buffers[name][0]), name) == received[name]
        elif action < 0.8 and name in received:
            assert child(read, name) == received.pop(name)
            child(drop, name)
        elif action < 0.9:
            buffers.pop(name, None)
        else:
            pool.free_unused()
    assert {name: child(read, name) for name in received} == received
    buffers.clear()
    child(drop)
    assert pool.free_unused().reserved == child(mapped_bytes) == 0


def test_a_ticket_opens_again_and_in_several_receivers_while_its_block_lives(pool, child):
    ticket = lend(buffer := filled(pool, 8, b"lent"))
    with Child() as other:
        assert child(receive, ticket) == b"lent"
        child(drop)
        assert other(receive, ticket) == b"lent"
        buffer.free()
        assert child(receive, ticket) == b"lent"
        other(drop)
        assert pool.free_unused().pending == 512
    child(drop)
    await_empty(pool)
    later = filled(pool, 8, b"mine")
    assert later.ptr == ticket.offer.address
    with pytest.raises(vrampool.Error, match="freed it since"):
        child(receive, ticket)


def test_a_ticket_works_in_its_own_process(pool):
    slow, other = Stream(held=True), Stream()
    with pool.allocate(8, slow) as buffer:
        slow.fill(buffer, 6)
        ticket, address = lend(buffer, stream=slow.ptr), buffer.ptr
        first = borrower.borrow(ticket, 0, lambda: other.ptr)
        other.copy(copy := pool.allocate(8, other), buffer)
    assert first.ptr == borrower.borrow(ticket, 0).ptr == address
    del first
    assert copy.read() == b"\6" * 8
    eventually(lambda: pool.stats().pending == 0)
    with pytest.raises(vrampool.Error, match="freed it since"):
        borrower.borrow(ticket, 0)


def test_a_waived_send_keeps_nothing(pool, child):
    child(borrower.waive, lend(pool.allocate(8)))
    await_empty(pool)


class Owner:
    pass


def test_a_part_of_a_block_is_kept_for_its_receivers_and_no_longer(pool, child):
    segment, owner = filled(pool, MIB, b"part"), Owner()
    ticket, is_alive = lend(segment, 4096, owner=owner), weakref.ref(owner)
    assert child(receive, ticket) == b"part"
    child(drop)
    vrampool.free_unused()
    assert child(receive, ticket) == b"part"  # though nothing has been keeping it
    vrampool.free_unused()
    del owner
    assert is_alive()
    child(drop)
    eventually(lambda: not is_alive())
    with pytest.raises(vrampool.Error, match="freed it since"):
        child(receive, ticket)


def hold_the_gil_until(path):
    ctypes.PyDLL(None).open(os.fsencode(path), os.O_RDONLY)


def receive_and_say(ticket, path):
    result = receive(ticket)
    Path(path).write_text("")
    return result


def test_neither_side_needs_the_gil_to_answer_the_other(pool, child, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    child.ask(receive_and_say, lend(filled(pool, 8 * MIB, b"lent")), pipe)
    hold_the_gil_until(pipe)
    assert child.answer() == b"lent"
    child(drop)

    os.mkfifo(pipe := tmp_path / "another")
    maps = Path(f"/proc/{child.process.pid}/maps")
    shared_before = maps.read_text().count("memfd")
    child.ask(hold_the_gil_until, pipe)
    assert not child.has_answered(0.1)
    pool.free_unused()
    assert maps.read_text().count("memfd") < shared_before
    pipe.write_text("")


def test_a_stopped_receiver_holds_up_a_trim_for_a_bounded_time(pool, child):
    assert child(receive, lend(filled(pool, 8 * MIB, b"lent"))) == b"lent"
    child(drop)
    child.stop()
    assert pool.free_unused().reserved == 0
    later = filled(pool, 8 * MIB, b"next")
    os.kill(child.process.pid, signal.SIGCONT)
    assert child(receive, lend(later)) == b"next"


def make_and_lend():
    held["lent"] = filled(vrampool.pool(), 8, b"lent")
    return lend(held["lent"])


def test_what_is_open_outlives_its_sender_and_the_rest_names_it(child):
    with Child() as sender:
        first, second = sender(make_and_lend), sender(make_and_lend)
        assert child(receive, first) == b"lent"
    for _ in range(2):
        with pytest.raises(vrampool.Error, match="shared GPU memory: its sender has exited"):
            child(receive, second, "second")
    assert child(read) == b"lent"
    child(drop)
    eventually(lambda: child(mapped_bytes) == 0)
    Path(first.sender.socket_file).unlink(missing_ok=True)


def lend_from_pages_with_no_descriptors():
    machine = simulator.machine()
    machine.fails_to_create.descriptor = True
    simulator.set_machine(machine)
    return make_and_lend()


def test_pages_that_cannot_be_shared_name_the_remedy(child):
    ticket = child(lend_from_pages_with_no_descriptors)
    with pytest.raises(vrampool.Error, match="VRAMPOOL_MAPPING=slabs"):
        borrower.borrow(ticket, 0)
    Path(ticket.sender.socket_file).unlink(missing_ok=True)


def test_a_sender_that_exits_leaves_no_file():
    code = """
        import vrampool
        from vrampool._sharing import lender, tickets
        buffer = vrampool.pool().allocate(8)
        print(tickets.encode(lender.lend(buffer.ptr, 8, 0)).hex())
    """
    ticket = tickets.decode(bytes.fromhex(run_python(code).stdout))
    assert not Path(ticket.sender.socket_file).exists()
    with pytest.raises(RuntimeError, match="its sender has exited"):
        borrower.borrow(ticket, 0)
    elsewhere = ticket._replace(sender=ticket.sender._replace(machine=ticket.sender.machine ^ 1))
    with pytest.raises(vrampool.Error, match="on another machine"):
        borrower.borrow(elsewhere, 0)


def lend_a_byte():
    held["lent"] = vrampool.pool().allocate(8)
    return lend(held["lent"])


@pytest.mark.parametrize("successor", ["sender", "run"])
def test_the_file_of_a_killed_sender_is_swept_and_a_live_ones_is_not(child, successor):
    with Child() as killed:
        forsaken, live = (Path(each(lend_a_byte).sender.socket_file) for each in (killed, child))
        assert forsaken.exists()
    if successor == "run":
        subprocess.run([sys.executable, "-m", "vrampool", "run", "true"], check=True)
    else:
        with Child() as sender:
            sender(lend_a_byte)
    assert (forsaken.exists(), live.exists()) == (False, True)


def test_every_damaged_byte_is_noticed(pool):
    data = tickets.encode(ticket := lend(pool.allocate(8)))
    assert tickets.decode(data) == ticket
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            with pytest.raises(vrampool.Error, match="damaged"):
                tickets.decode(damaged)
    with pytest.raises(vrampool.Error, match="damaged"):
        borrower.borrow(ticket._replace(offer=ticket.offer._replace(size=513)), 0)
    borrower.waive(ticket)


@pytest.mark.parametrize(
    ("preparation", "outcome"),
    [("true", "opened"), ("mount -t tmpfs tmpfs /dev/shm", "in another network namespace")],
)
def test_a_receiver_in_another_network_namespace_works_or_is_told_why_not(pool, preparation, outcome):
    apart = ["sh", "-c", f'unshare -Urnm sh -c \'{preparation} && exec "$@"\' sh "$@"', "sh"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")
    ticket = lend(pool.allocate(8))
    code = "from vrampool._sharing import borrower, tickets\n"
    code += f"borrower.borrow(tickets.decode({tickets.encode(ticket)!r}), 0); print('opened')"
    result = subprocess.run([*apart, sys.executable, "-c", code], capture_output=True, text=True)
    assert outcome in result.stdout + result.stderr.rpartition("CantOpen:")[2]
    borrower.waive(ticket)
    await_empty(pool)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_sender_is_refused(pool, child):
    ticket = lend(pool.allocate(8))
    child(mapped_bytes)
    child(os.seteuid, 65534)
    with pytest.raises(vrampool.Error, match="another user"):
        child(receive, ticket)
    borrower.waive(ticket)


def test_a_failure_on_either_side_ends_no_other_loan_and_can_be_tried_again(pool, child):
    assert child(receive, lend(filled(pool, 8 * MIB, b"lent"))) == b"lent"
    ticket = lend(second := filled(pool, 8 * MIB, b"next"))
    for refuse in (simulator_refuses_everything, lambda on: child(simulator_refuses_everything, on)):
        refuse(True)
        with pytest.raises(vrampool.Error):
            child(receive, ticket, "second")
        refuse(False)
    filled(pool, 8 * MIB, b"mine")
    assert (child(read), child(receive, ticket, "second")) == (b"lent", b"next")
    second.free()
    child(drop)
    await_empty(pool)


def write_slowly():
    held["stream"] = Stream(held=True)
    simulator.fill(held["first"][0].ptr, 8, 7, held["stream"].ptr)


def keep_a_stream_busy():
    held["own"], held["busy"] = vrampool.pool().allocate(8), Stream(held=True)
    held["busy"].fill(held["own"], 1)
    held["end"] = _core.Mark(0, held["busy"].ptr)


def is_still_busy():
    return not held["end"].has_finished()


def destroy_the_stream():
    held.pop("stream").destroy()


def begin_a_capture_on_it():
    simulator.begin_capture(held["stream"].ptr)


def copy_slowly():
    held["stream"], held["sevens"] = Stream(held=True), vrampool.pool().allocate(8)
    held["stream"].fill(held["sevens"], 7)
    _core.order_streams(0, held["stream"].ptr, (copier := Stream()).ptr)
    _core.copy(0, held["first"][0].ptr, held["sevens"].ptr, 8, copier.ptr)


def write_on_another_threads_own_stream():
    def write():
        simulator.hold(PER_THREAD, True)
        simulator.fill(held["first"][0].ptr, 8, 7, PER_THREAD)

    (thread := threading.Thread(target=write)).start()
    thread.join()


@pytest.mark.parametrize(
    "steps",
    [
        [write_slowly],
        [copy_slowly],
        [write_slowly, destroy_the_stream],
        [write_slowly, begin_a_capture_on_it],
        [write_on_another_threads_own_stream],
    ],
)
def test_a_drop_waits_for_the_work_since_the_opening_and_for_no_other(pool, child, steps):
    kept, buffer = filled(pool, 8, b"kept"), filled(pool, 8, b"lent")
    child(receive, lend(kept), "kept")
    child(keep_a_stream_busy)
    child(open_unread, lend(buffer))
    for step in steps:
        child(step)
    child(drop, "first")
    assert (buffer.read(8), child(is_still_busy)) == (b"\7" * 8, True)


def test_a_stream_that_never_finishes_keeps_no_block_from_its_sender(pool, child):
    kept = filled(pool, 8, b"kept")
    child(receive, lend(kept), "kept")
    child(keep_a_stream_busy)
    for size in (8, 4 * MIB, 64 * MIB):
        child(open_unread, lend(filled(pool, size, b"next")), "next")
        child(drop, "next")
    eventually(lambda: pool.stats().pending == 0)
    assert (pool.stats().immovable, child(is_still_busy)) == ({"another process": 512}, True)


def test_the_last_drop_waits_for_the_device_as_pytorchs_does(pool, child):
    child(keep_a_stream_busy)
    child(open_unread, lend(filled(pool, 8, b"lent")))
    child(drop, "first")
    assert not child(is_still_busy)


def test_with_no_watch_every_drop_waits_for_the_device(pool, monkeypatch):
    monkeypatch.setenv("VRAMPOOL_INTERCEPT", "0")
    kept, buffer = filled(pool, 8, b"kept"), filled(pool, 8, b"lent")
    with Child() as child:
        child(receive, lend(kept), "kept")
        child(receive, lend(buffer))
        child(write_slowly)
        child(drop, "first")
        assert buffer.read(8) == b"\7" * 8


def test_a_receiver_finishes_its_work_before_it_exits(pool):
    buffer = pool.allocate(8)
    code = f"""
        from support import Stream, simulator
        from vrampool._sharing import borrower, tickets
        held = borrower.borrow(tickets.decode({tickets.encode(lend(buffer))!r}), 0)
        simulator.fill(held.ptr, 8, 7, Stream(held=True).ptr)
    """
    run_python(code)
    assert buffer.read() == b"\7" * 8
    buffer.free()
    await_empty(pool)


def test_memory_that_is_dropped_in_a_capture_stays_for_the_graph(pool):
    stream = Stream()
    borrowed = borrower.borrow(lend(pool.allocate(8)), 0, lambda: stream.ptr)
    simulator.begin_capture(stream.ptr)
    del borrowed
    graph = simulator.end_capture(stream.ptr)
    assert pool.free_unused().pending == 512
    simulator.destroy_graph(graph)
    assert pool.free_unused().pending == 0
