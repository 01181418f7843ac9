"""Lending device memory to another process, on the simulated device."""

import multiprocessing
import time

import numpy
import pytest
from support import MIB, Stream, run_python, simulator

import vrampool
from vrampool import _core
from vrampool._sharing import borrower, lender


def lend(pool, buffer, offset=0, stream=0):
    return lender.lend(pool._native, buffer.ptr + offset, buffer.nbytes - offset, stream)


def last_bytes(borrowed, ticket):
    result = numpy.empty(4, "uint8")
    _core.copy_and_wait(0, result.ctypes.data, borrowed.ptr + ticket.size - 4, 4, 0)
    return result.tobytes()


def receive(pipe):
    held = None
    while (order := pipe.recv()) != "exit":
        if order == "drop":
            held = None
        elif order != "read":
            try:
                ticket, held = order, borrower.borrow(order, 0)
            except vrampool.Error as error:
                pipe.send(str(error))
                continue
        pipe.send(held and last_bytes(held, ticket))


@pytest.fixture
def child():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=receive, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def ask(order):
        ours.send(order)
        return ours.recv()

    ask.process = process
    yield ask
    process.kill()
    process.join()


def wait_until_nothing_is_pending(pool):
    deadline = time.monotonic() + 60
    while pool.stats().pending and time.monotonic() < deadline:
        time.sleep(0.01)
    return pool.free_unused()


@pytest.mark.parametrize("ending", ["drop", "kill"])
def test_a_stitched_block_outlives_its_free_until_the_child_is_done(pool, child, ending):
    spacers = [pool.allocate(100 * MIB) for _ in range(6)][::2]
    stitched = pool.allocate(290 * MIB + 4, stream=0)
    stitched.write(b"lent", 290 * MIB)
    assert child(lend(pool, stitched, offset=5 * MIB + 3)) == b"lent"
    del spacers, stitched
    assert (pool.free_unused().in_use, pool.stats().pending) == (0, 290 * MIB + 512)
    pool.allocate(290 * MIB + 4, stream=0).write(b"mine", 290 * MIB)
    assert child("read") == b"lent"
    child("drop") if ending == "drop" else child.process.kill()
    assert wait_until_nothing_is_pending(pool).reserved == 0


def test_the_child_sees_the_work_that_was_queued_before_the_send(pool, child):
    slow = Stream(held=True)
    slow.fill(buffer := pool.allocate(8, slow), 6)
    assert child(lend(pool, buffer, stream=slow.ptr)) == b"\6" * 4
    buffer.write(b"more", 4)
    assert child("read") == b"more"
    buffer.free()
    child("drop")
    assert wait_until_nothing_is_pending(pool).reserved == 0


def test_a_ticket_works_in_its_own_process_until_it_is_given_back(pool):
    with pool.allocate(8) as buffer:
        ticket, address = lend(pool, buffer), buffer.ptr
    first = borrower.borrow(ticket, 0)
    assert first.ptr == borrower.borrow(ticket, 0).ptr == address
    del first
    assert pool.stats().pending == 0
    with pytest.raises(vrampool.Error, match="given back since"):
        borrower.borrow(ticket, 0)


def test_a_sender_that_has_exited_is_named():
    code = """
        import vrampool
        from vrampool._sharing import lender
        buffer = vrampool.pool().allocate(8)
        print(tuple(lender.lend(vrampool.pool()._native, buffer.ptr, 8, 0)))
    """
    ticket = lender.wire.Ticket(*eval(run_python(code).stdout))
    with pytest.raises(vrampool.Error, match="its sender has exited"):
        borrower.borrow(ticket, 0)


def test_another_user_is_refused(pool, monkeypatch):
    ticket = lend(pool, buffer := pool.allocate(8))
    with monkeypatch.context() as patched, lender.wire.new_socket() as connection:
        patched.setattr("os.geteuid", lambda: -1)  # so the peer's own id is another user's
        connection.connect(ticket.lender)
        assert connection.recv(1) == b""
    assert borrower.borrow(ticket, 0).ptr == buffer.ptr


def test_a_failed_export_ends_no_other_loan(pool, child, monkeypatch):
    kept = pool.allocate(8 * MIB, stream=0)
    kept.write(b"lent", 8 * MIB - 4)
    assert child(lend(pool, kept)) == b"lent"
    kept.free()
    monkeypatch.setattr(lender, "_export_pages", lambda *arguments: open("/no such file"))  # noqa: SIM115
    assert "No such file" in child(lend(pool, pool.allocate(8)))
    pool.allocate(8 * MIB, stream=0).write(b"mine", 8 * MIB - 4)
    assert child("read") == b"lent"
    child("drop")
    assert wait_until_nothing_is_pending(pool).reserved == 0


def test_a_receiver_finishes_its_work_before_it_exits(pool):
    buffer = pool.allocate(8)
    code = f"""
        from support import Stream, simulator
        from vrampool._sharing import borrower, wire
        held = borrower.borrow(wire.Ticket(*{tuple(lend(pool, buffer))}), 0)
        simulator.fill(held.ptr, 8, 7, Stream(held=True).ptr)
    """
    run_python(code)
    assert buffer.read() == b"\7" * 8
    buffer.free()
    assert wait_until_nothing_is_pending(pool).reserved == 0


def test_memory_that_is_dropped_in_a_capture_stays_for_the_graph(pool):
    stream = Stream()
    borrowed = borrower.borrow(lend(pool, pool.allocate(8)), 0, lambda: stream.ptr)
    simulator.begin_capture(stream.ptr)
    del borrowed
    graph = simulator.end_capture(stream.ptr)
    assert pool.free_unused().pending == 512
    simulator.destroy_graph(graph)
    assert pool.free_unused().pending == 0
