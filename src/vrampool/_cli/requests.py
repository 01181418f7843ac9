"""`vrampool trim`, `sleep` and `wake`: requests to a running process."""

import os
from typing import Annotated

import typer

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._base.processes import user_of
from vrampool._cli.output import fail, stdout
from vrampool._neighbours.overview import why_not

Pid = Annotated[int, typer.Argument(metavar="PID", help="A process of yours that uses the pool.")]


def trim(pid: Pid) -> None:
    """Make a running process give its unused memory back."""
    _ask(pid, _core.neighbours.Request.trim)


def sleep(pid: Pid) -> None:
    """Move a running process's memory off the card, until its next GPU work."""
    _ask(pid, _core.neighbours.Request.sleep)


def wake(pid: Pid) -> None:
    """Bring a sleeping process's memory back to the card."""
    _ask(pid, _core.neighbours.Request.wake)


def _ask(pid: int, request: _core.neighbours.Request) -> None:
    try:
        before = _answered(_find(pid))
        _answered(before.follow_with(request))
        after = _answered(before.follow_with(_core.neighbours.Request.tell))
    except Error as error:
        fail(str(error))
    held, holds = (_core.format_size(sum(card.reserved for card in call.cards)) for call in (before, after))
    asleep = sum(card.asleep for card in after.cards)
    off_the_card = f", with {_core.format_size(asleep)} asleep" if asleep else ""
    stdout.print(f"process {pid} held {held}, and now holds {holds}{off_the_card}", soft_wrap=True)


def _answered(call: _core.neighbours.Call) -> _core.neighbours.Call:
    while call.listen():  # in short steps, so that Ctrl-C works
        pass
    if call.state != "done":
        fail(f"process {call.pid} {why_not(call)}")
    return call


def _find(pid: int) -> _core.neighbours.Call:
    _core.check_environment()
    try:
        if not 0 < pid < 2**31:
            raise ProcessLookupError
        os.kill(pid, 0)
        if (user := user_of(pid)) is None:
            raise ProcessLookupError
        if user != os.geteuid():  # root may signal anyone
            raise PermissionError
    except ProcessLookupError:
        fail(f"there is no process {pid}")
    except PermissionError:
        fail(f"process {pid} is another user's")
    if (folder := _core.neighbours.folder()) is None:
        fail("VRAMPOOL_NEIGHBOURS=0 rules out talking to other processes")
    return _core.neighbours.call(pid) or fail(
        f"process {pid} has no socket in {folder}. It has one from its first allocation on, "
        "if it called vrampool.install() or runs under `vrampool run`"
    )
