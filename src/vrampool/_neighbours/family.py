"""Which processes make up a job, and what a user would call each."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

import psutil

from vrampool import _core


class Identity(NamedTuple):
    name: str
    rank: int | None = None
    meeting_point: tuple[str, str | None] | None = None  # of its ranks
    is_worker: bool = False  # of its parent


def identify(pid: int, program: str | None = None) -> Identity:
    name = _core.neighbours.program_name(pid) if program is None else program
    try:
        process = psutil.Process(pid)
        variables, words = process.environ(), process.cmdline()
    except psutil.Error:
        return Identity(name)
    if name.startswith("ipykernel"):
        kernel = re.search(r"kernel-(\w{1,10})", " ".join(words))
        name = PurePath(variables.get("JPY_SESSION_NAME", "")).name or (kernel[0] if kernel else name)
    if re.fullmatch("[0-9]{1,9}", rank := variables.get("RANK", "")) and "MASTER_PORT" in variables:
        return Identity(name, int(rank), (variables["MASTER_PORT"], variables.get("MASTER_ADDR")), True)
    return Identity(name, is_worker="--multiprocessing-fork" in words)


def members_of(pid: int) -> list[int]:
    """The process and its descendants. A rank can't stop alone, so it brings the others and theirs."""
    own, heads = identify(pid), [pid]
    for other in psutil.pids() if own.meeting_point else ():
        if (seen := identify(other, "")).meeting_point == own.meeting_point and seen.rank != own.rank:
            heads.append(other)
    members = list(heads)
    for head in heads:
        with contextlib.suppress(psutil.Error):
            members += [child.pid for child in psutil.Process(head).children(recursive=True)]
    return list(dict.fromkeys(members))


def job_of(pid: int, on_cards: Mapping[int, Identity]) -> int:
    """The highest of its ancestors that is on a card, or the one that started that as a worker."""
    try:
        line = [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
    except psutil.Error:
        return pid
    highest = max(index for index, each in enumerate(line) if each in on_cards)
    return line[min(highest + on_cards[line[highest]].is_worker, len(line) - 1)]
