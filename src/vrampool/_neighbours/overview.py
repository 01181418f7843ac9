"""Every card and every process on it: what the pools say, joined with what NVML says."""

from collections import Counter
from dataclasses import dataclass, field

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._neighbours import family, nvml
from vrampool._neighbours.jobs import why_not


@dataclass
class Process:
    """On one card. Its fields are the keys of `vrampool top --json`."""

    pid: int | None  # None in a container that can't be seen into
    name: str
    device: int
    uuid: str
    state: str
    reserved: int | None = None
    in_use: int | None = None
    unused: int | None = None
    asleep: int | None = None
    by_library: dict[str, int] | None = None
    outside: int | None = None
    paged_in: int | None = None
    paged_out: int | None = None
    paging_seconds: float | None = None
    job: int | None = None  # the process to name to `vrampool pause`, if it has several
    rank: int | None = None


@dataclass
class Card:
    device: int
    name: str
    used: int | None
    total: int | None
    processes: list[Process] = field(default_factory=list)


@dataclass
class Overview:
    cards: list[Card]
    notes: list[str]  # of what is missing


def look() -> Overview:
    notes = []
    calls, known = [], []
    try:
        calls = _core.neighbours.survey()
    except Error as error:
        notes.append(str(error))
    try:
        known = [] if _core.is_simulated() else nvml.cards()
    except Error as error:
        notes.append(f"processes without the pool are not shown, since NVML failed: {error}")

    cards = {_key(card.uuid): Card(card.number, card.name, card.used, card.total) for card in known}
    for call in calls:
        if call.state != "done":
            notes.append(f"process {call.pid or call.own_pid} {why_not(call)}")
            continue
        for holding in call.cards:
            name = "simulated" if holding.uuid.startswith("SIM-") else holding.uuid
            card = cards.setdefault(_key(holding.uuid), Card(holding.device, name, None, None))
            card.total = card.total or holding.total
            card.processes.append(_pooled(call, holding, card.device))
    mute = {call.pid for call in calls if call.state != "done"}
    deep = {call.pid for call in calls if call.is_deep}
    for seen in known:
        if not _add_users(cards[_key(seen.uuid)], seen, mute, deep):
            notes.append(f"the driver's process ids for card {seen.number} are not this container's")
    _find_jobs([process for card in cards.values() for process in card.processes])
    for card in cards.values():
        _sort(card.processes)
        if card.used is None:
            card.used = sum(map(_on_card, card.processes))
    return Overview(sorted(cards.values(), key=lambda card: card.device), notes)


def _on_card(process: Process) -> int:
    return (process.reserved or 0) + (process.outside or 0)


def _key(uuid: str) -> str:
    """The driver writes a MIG instance's as it does a card's."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")


def _find_jobs(processes: list[Process]) -> None:
    # One with no name has an id of another container's.
    names = {process.pid: process.name for process in processes if process.pid and process.name}
    on_cards = {pid: family.identify(pid, name) for pid, name in names.items()}
    jobs = {pid: family.job_of(pid, on_cards) for pid in on_cards}
    sizes = Counter(jobs.values())
    for process in processes:
        if process.pid in jobs:
            process.name, process.rank, *_ = on_cards[process.pid]
            process.job = jobs[process.pid] if sizes[jobs[process.pid]] > 1 else None


def _sort(processes: list[Process]) -> None:
    """The largest first, with a job's processes together."""
    sizes: Counter[int | None] = Counter()
    for process in processes:
        sizes[process.job or process.pid] += _on_card(process)
    processes.sort(
        key=lambda each: (
            -sizes[each.job or each.pid],
            each.job or each.pid or 0,
            each.rank or 0,
            -_on_card(each),
            each.pid or 0,
        )
    )


def _state_of(call: _core.neighbours.Call) -> str:
    states = {
        "paused": call.is_paused,
        "waiting": call.is_waiting,
        "deep sleep": call.is_deep,
        "asleep": call.is_asleep,
        "may sleep": call.sleep_when_idle is not None,
        "shares": call.shares,
    }
    return next(filter(states.get, states), "pooled")


def _pooled(call: _core.neighbours.Call, holding: _core.neighbours.Holding, device: int) -> Process:
    return Process(
        call.pid or None,
        call.name,
        device,
        holding.uuid,
        _state_of(call),
        holding.reserved,
        holding.in_use,
        max(0, holding.reserved - holding.in_use),
        holding.asleep,
        holding.by_library,
        0 if call.is_deep else sum(holding.outside.values()),
        holding.paged_in,
        holding.paged_out,
        holding.paging_ns / 1e9,
    )


def _add_users(card: Card, seen: nvml.Card, mute: set[int], deep: set[int]) -> bool:
    """False if the driver has its own ids for our processes, as in many containers."""
    listings = Counter(pid for pid, _ in seen.users)
    unique = {user[0]: user for user in seen.users if listings[user[0]] == 1}
    users = list(seen.users)
    strangers = []
    for process in card.processes:
        if process.pid in unique:
            _claim(process, users, unique[process.pid])
        elif process.reserved or (process.asleep and process.pid not in deep):
            strangers.append(process)
    ids_are_ours = not users or not strangers
    # So that none is listed twice, each takes the smallest that can hold it.
    for process in sorted(strangers, key=lambda process: -(process.reserved or 0)):
        if fitting := [user for user in users if user[1] is None or user[1] >= (process.reserved or 0)]:
            _claim(process, users, min(fitting, key=lambda user: user[1] or 0))
    for pid, nbytes in users:
        name = _core.neighbours.program_name(pid) if ids_are_ours else ""
        state = "no answer" if pid in mute else "no pool"
        card.processes.append(Process(pid, name, card.device, seen.uuid, state, outside=nbytes))
    return ids_are_ours


def _claim(process: Process, users: list[tuple[int, int | None]], user: tuple[int, int | None]) -> None:
    if user in users:
        users.remove(user)
    process.outside = max(process.outside or 0, (user[1] or 0) - (process.reserved or 0))
