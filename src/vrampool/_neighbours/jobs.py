"""Requests to all the processes of a job at once."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from vrampool import _core
from vrampool._base.errors import Error

Call = _core.neighbours.Call
Request = _core.neighbours.Request

_RENEWAL = 1.0  # seconds. A process lets go after three


def ask_all(job: Sequence[Call], request: Request) -> list[Call]:
    return answered([member.follow_with(request) for member in job])


def answered(calls: list[Call]) -> list[Call]:
    while [call for call in calls if call.listen(1)]:  # in short steps, so that Ctrl-C works
        pass
    return calls


def why_not(call: Call) -> str:
    """Completes a sentence that begins with the process."""
    if call.state == "silent":
        return "does not answer: it may be stopped"
    return "has exited" if call.state == "gone" else f"refused: {call.words}"


def failure_of(call: Call) -> str | None:
    return None if call.state == "done" else f"process {call.pid} {why_not(call)}"


@contextlib.contextmanager
def standstill(job: Sequence[Call], timeout: float) -> Iterator[None]:
    """Inside, none of them has GPU work running, and none can start any for some seconds."""
    try:
        _hold(job, timeout)
        yield
    except BaseException:
        ask_all(job, Request.end_hold)
        raise


def _hold(job: Sequence[Call], timeout: float) -> None:
    """A rank's work may be a collective that the others have yet to launch.

    So while any is busy, those that are idle go on, a call at a time, until they have caught up.
    """
    began = time.monotonic()
    calls = {member.pid: member.follow_with(Request.hold) for member in job}
    asked_at = dict.fromkeys(calls, began)
    obstacles: dict[int, str] = {}
    while True:
        ended = {pid: call for pid, call in calls.items() if not call.listen(0)}
        for pid, call in ended.items():
            obstacles.pop(pid, None)
            if call.state == "busy":
                obstacles[pid] = call.words
            elif call.state != "gone" and (failure := failure_of(call)):
                raise Error(f"{failure}. Nothing has moved")
        if len(ended) == len(calls) and not obstacles:
            return
        now = time.monotonic()
        if obstacles and now - began > timeout:
            pid, obstacle = next(iter(obstacles.items()))
            raise Error(f"process {pid} can't sleep: {obstacle} after {timeout:g} s. Nothing has moved")
        for pid, call in ended.items():
            if pid in obstacles:
                request = Request.nudge if _is_time_to_nudge(now - began) else Request.hold
            elif call.state == "done" and (obstacles or now - asked_at[pid] > _RENEWAL):
                request = Request.step if obstacles else Request.hold
            else:
                continue
            calls[pid], asked_at[pid] = call.follow_with(request), now
        time.sleep(0.0001)


def _is_time_to_nudge(seconds: float) -> bool:
    """Work may wait for its own process too, as a capture or a posted receive does.

    But a long queue ends only if nothing is added, so the two take turns, each twice as long as before.
    """
    return seconds > 0.5 and math.log2(seconds) % 1 < 0.5
