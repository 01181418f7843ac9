"""12.6 GiB of weights go to sleep and wake, by each peer in turn.

The whole process, a named region and pinned copies take turns for their later rounds, of which the figures
are medians. The slow peers run once. "to_cpu" and "pinned" are what users write by hand, and change every
address.
"""

from argparse import Namespace
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median

from ..card import Card
from ..report import MIB, Report, Table, say
from ..resting import weights
from ..worker import START_SECONDS, Worker

QUICK, SLOW = ("vrampool", "region", "pinned"), ("memory_saver", "checkpoint", "to_cpu")
FIRST_TARGET, LATER_TARGET, LATER_ROUNDS = 4, 1.2, 4
# A region's speed over torch_memory_saver's, whose sleeps all take about as long as its first.
REGION_TARGETS = {"first sleep": 2, "later sleeps": 4, "wakes": 4}

Times = dict[str, list[tuple[float, float]]]


def run(options: Namespace, report: Report) -> None:
    slow = [
        peer
        for peer in SLOW
        if not options.peers and (peer != "memory_saver" or find_spec("torch_memory_saver"))
    ]
    times: Times = {peer: [] for peer in (*QUICK, *slow)}
    with ExitStack() as stack:
        workers = {peer: Worker() for peer in times}
        for peer, worker in workers.items():
            stack.callback(worker.stop)
            worker.send(weights.start, peer)
        for worker in workers.values():
            worker.receive(START_SECONDS)
        for peer in QUICK * (1 + LATER_ROUNDS):
            times[peer].append(workers[peer].call(weights.sleep_and_wake))
        with (card := Card()).context():
            workers["vrampool"].call(weights.move, 0)
            free = card.free()
            workers["vrampool"].stop()
            card.settle()
            say(f"Asleep, the process holds {(card.free() - free) // MIB} MiB of the card")
        workers["region"].stop()
        workers["pinned"].stop()
        for peer in slow:
            with report.attempt(peer):
                times[peer].append(workers[peer].call(weights.sleep_and_wake))
            workers[peer].stop()
    report.record(seconds=times)
    judge({peer: rounds for peer, rounds in times.items() if rounds}, report)


def judge(times: Times, report: Report) -> None:
    table, figures = (
        Table({"seconds": 14, "first sleep": 0, "later sleeps": 0, "wakes": 0, "slowest wake": 0}),
        {},
    )
    for peer, rounds in times.items():
        sleeps, wakes = zip(*rounds, strict=True)
        figures[peer] = sleeps[0], median(sleeps[1:] or [0]), median(wakes), max(wakes)
        table.row(peer, *(f"{seconds:.3f}" if seconds else "-" for seconds in figures[peer]))
    region = figures.pop("region")
    if saver := figures.get("memory_saver"):
        speed_ups = saver[0] / region[0], saver[0] / region[1], saver[2] / region[2]
        for (what, least), figure in zip(REGION_TARGETS.items(), speed_ups, strict=True):
            verdict = report.verdict(figure >= least)
            say(f"a region's {what}: {figure:.1f} times as fast as memory_saver {verdict}")
    first, later, _, slowest = figures.pop("vrampool")
    speed_up = min(theirs[0] for theirs in figures.values()) / first
    say(f"first sleep: {speed_up:.1f} times as fast as any other {report.verdict(speed_up >= FIRST_TARGET)}")
    for what, ratio in [
        ("later sleeps", later / figures["pinned"][1]),
        ("slowest wake", slowest / figures["pinned"][2]),
    ]:
        say(f"{what}: {ratio:.2f} of the time of pinned copies {report.verdict(ratio <= LATER_TARGET)}")
