"""Pickles name modules, and pass between versions. Those here were made by version 0.1.0."""

import pickle

from support import run_python

import vrampool
from vrampool._sharing.wire import Ticket

STATS = (
    b"\x80\x02cvrampool\nStats\nq\x00)\x81q\x01}q\x02(X\x08\x00\x00\x00reserve"
    b"dq\x03K\x08X\x06\x00\x00\x00in_useq\x04K\x05X\x06\x00\x00\x00unusedq\x05K\x03X\x07\x00\x00\x00"
    b"pendingq\x06K\x01X\r\x00\x00\x00peak_reservedq\x07K\tX\x0b\x00\x00\x00pe"
    b"ak_in_useq\x08K\x06X\n\x00\x00\x00by_libraryq\tcvrampool."
    b"_stats\nFrozenBytes\nq\n}q\x0bX\x05\x00\x00\x00torchq\x0cK\x05s\x85"
    b"q\rRq\x0eX\x07\x00\x00\x00outsideq\x0fh\n}q\x10X\x03\x00\x00\x00jaxq\x11K\x02s\x85q\x12"
    b"Rq\x13X\x0c\x00\x00\x00driver_callsq\x14K\x07ub."
)
TICKET = (
    b"\x80\x02cvrampool._sharing.wire\nTicket\nq\x00(X\x06\x00\x00"
    b"\x00lenderq\x01X\x05\x00\x00\x00tokenq\x02M\x00\x02K@tq\x03\x81q\x04."
)
REBUILD_TENSOR = b"cvrampool._adapters.torch_sharing\nrebuild_tensor\np0\n."


def test_released_stats_load_and_are_pickled_the_same():
    stats = pickle.loads(STATS)
    assert stats == vrampool.Stats(8, 5, 3, 1, 9, 6, {"torch": 5}, {"jax": 2}, 7)
    assert b"cvrampool._stats\nFrozenBytes\n" in pickle.dumps(stats, 2)


def test_a_released_ticket_loads_and_is_pickled_the_same():
    ticket = pickle.loads(TICKET)
    assert (type(ticket), ticket) == (Ticket, ("lender", "token", 512, 64))
    assert pickle.dumps(ticket, 2) == TICKET


def test_a_released_senders_tensor_finds_its_function():
    run_python(f"""
        import pickle, sys
        from unittest.mock import MagicMock
        sys.modules["torch"] = sys.modules["torch.multiprocessing"] = MagicMock(__file__="torch/__init__.py")
        function = pickle.loads({REBUILD_TENSOR!r})
        from vrampool._adapters.torch.sharing import rebuild_tensor
        assert function is rebuild_tensor
        assert pickle.dumps(function, 0) == {REBUILD_TENSOR!r}
    """)
