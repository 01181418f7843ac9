"""`vrampool trim`, `sleep`, `wake`, `pause` and `resume`: requests to a running job."""

import os

from vrampool import _core
from vrampool._base.arguments import to_seconds
from vrampool._base.errors import Error
from vrampool._base.processes import user_of
from vrampool._base.tables import printable
from vrampool._neighbours.family import members_of
from vrampool._neighbours.jobs import Call, Request, answered, ask_all, failure_of, standstill


def trim(pid: int) -> None:
    job = _find(pid)
    _report(job, ask_all(job, Request.trim))


def sleep(pid: int, deep: bool = False, timeout: float = 30) -> None:
    job = _find(pid)
    with standstill(job, to_seconds(timeout, "--timeout", may_be_endless=True)):
        _report(job, ask_all(job, Request.sleep_deeply if deep else Request.sleep))


def wake(pid: int) -> None:
    job = _find(pid)
    _report(job, ask_all(job, Request.wake))


def pause(pid: int, timeout: float = 30) -> None:
    job = _find(pid)
    with standstill(job, to_seconds(timeout, "--timeout", may_be_endless=True)):
        # Whole or not at all: a rank that ran on would time out.
        try:
            answers = ask_all(job, Request.pause)
            if failures := [failure_of(call) for call in answers if call.state not in ("done", "gone")]:
                raise Error(f"{failures[0]}. The job is not paused")
        except BaseException:
            ask_all([member for member in job if not member.is_paused], Request.resume)
            raise
        _report(job, answers)


def resume(pid: int) -> None:
    job = _find(pid)
    answers = ask_all(job, Request.resume)
    for before, call in zip(job, answers, strict=True):
        if call.state == "done":
            print(f"process {call.pid} {'has resumed' if before.is_paused else 'was not paused'}")
    _require_all(answers)


def _report(job: list[Call], answers: list[Call]) -> None:
    for before, answer, after in zip(job, answers, ask_all(job, Request.tell), strict=True):
        if answer.state != "done" or after.state != "done":
            continue
        held, holds = (_size_of(call, "reserved") for call in (before, after))
        text = f"process {after.pid} held {held}, and now holds {holds}"
        if any(card.asleep for card in after.cards):
            text += f", with {_size_of(after, 'asleep')} asleep"
        notes = [
            "Its context is off the card too" * after.is_deep,
            answer.words,
            "It is paused" * after.is_paused,
        ]
        print(printable(". ".join(filter(None, [text, *notes]))))
    _require_all(answers)


def _size_of(call: Call, figure: str) -> str:
    return _core.format_size(sum(getattr(card, figure) for card in call.cards))


def _require_all(answers: list[Call]) -> None:
    """A worker that has exited meanwhile is no failure of the job's."""
    living = [call for call in answers if call.state != "gone"] or answers
    if failures := list(filter(None, map(failure_of, living))):
        raise Error("; ".join(failures))


def _find(pid: int) -> list[Call]:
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
        raise Error(f"there is no process {pid}") from None
    except PermissionError:
        raise Error(f"process {pid} is another user's") from None
    if (folder := _core.neighbours.folder()) is None:
        raise Error("VRAMPOOL_NEIGHBOURS=0 rules out talking to other processes")
    if calls := [call for member in members_of(pid) if (call := _core.neighbours.call(member))]:
        return answered(calls)
    raise Error(
        f"process {pid} has no socket in {folder}, nor has any descendant. A process has one from its first "
        "allocation on, if it called vrampool.install() or runs under `vrampool run`"
    )
