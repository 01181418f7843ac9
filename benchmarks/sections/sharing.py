"""Sending tensors to another process through torch.multiprocessing's queues.

The receiver reads an element of each tensor, drops them and answers. Weights are the 288 tensors of a 7B
model, 12 GiB, in one message: "first" is the first send, and "again" the least of three more. The pool then
sleeps, wakes, and sends them once more. Small tensors have 1 KiB, and each is made, sent and answered before
the next; the figure is the least of three rounds.
"""

import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from .. import peers
from ..report import Report, Table
from ..worker import START_SECONDS, Worker

PEERS = ("native", "expandable", "vrampool")
WEIGHTS = ([4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2) * 32
SMALL_TENSORS = 2000
# Each measure's peer, and the most that vrampool may take of its time.
TARGETS = {"weights, first": ("expandable", 1), "weights, again": ("expandable", 1), "small": ("native", 1.5)}


def run(options: Namespace, report: Report) -> None:
    workers = {peer: Worker() for peer in PEERS}
    try:
        for peer, worker in workers.items():
            worker.send(start, peer)
        for worker in workers.values():
            worker.receive(START_SECONDS)
        results = {peer: worker.call(measure, peer) for peer, worker in workers.items()}
    finally:
        for worker in workers.values():
            worker.stop()
    report.record(milliseconds=results)
    table = Table({"ms": 16} | dict.fromkeys(PEERS, 10) | {"ratio": 34})
    for name, (peer, most) in TARGETS.items():
        ratio = results["vrampool"][name] / results[peer][name]
        verdict = f"{ratio:.2f} of {peer} <= {most} {report.verdict(ratio <= most)}"
        table.row(name, *(f"{results[each][name]:.0f}" for each in PEERS), verdict)
    woken = results["vrampool"]["weights, woken"]
    ratio = woken / results["vrampool"]["weights, again"]
    table.row(
        "weights, woken", "-", "-", f"{woken:.0f}", f"{ratio:.2f} of again <= 3 {report.verdict(ratio <= 3)}"
    )


_queues: list[Any] = []


def start(peer: str) -> None:
    install(peer)
    import torch

    context = torch.multiprocessing.get_context("spawn")
    _queues[:] = context.Queue(), context.Queue()
    context.Process(target=answer, args=(peer, *_queues), daemon=True).start()
    torch.ones(1, device="cuda")
    _queues[1].get(timeout=START_SECONDS)


def install(peer: str) -> None:
    peers.install(peer)
    if peer == "vrampool":
        import vrampool

        vrampool.install("torch")  # which raises, where PyTorch would be left out


def answer(peer: str, requests: Any, answers: Any) -> None:
    install(peer)
    import multiprocessing
    import queue

    import torch

    answers.put(torch.zeros(1, device="cuda").item())
    while multiprocessing.parent_process().is_alive():  # a worker ends by being killed
        try:
            tensors = requests.get(timeout=1)
        except queue.Empty:
            continue
        total = sum(tensor[-1].item() for tensor in tensors)
        del tensors
        answers.put(total)


def measure(peer: str) -> dict[str, float]:
    import torch

    requests, answers = _queues

    def send(tensors: list[Any]) -> None:
        requests.put(tensors)
        if answers.get(timeout=60) != len(tensors):
            raise RuntimeError("the receiver read wrong values")

    def send_small() -> None:
        for _ in range(SMALL_TENSORS):
            send([torch.ones(256, device="cuda")])

    def milliseconds(work: Callable[[], None]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1e3

    weights = [torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in WEIGHTS]
    first, *again = (milliseconds(lambda: send(weights)) for _ in range(4))
    results = {"weights, first": first, "weights, again": min(again)}
    if peer == "vrampool":
        import vrampool

        vrampool.sleep(), vrampool.wake()
        results["weights, woken"] = milliseconds(lambda: send(weights))
    weights.clear()
    torch.cuda.empty_cache()
    small = min(milliseconds(send_small) for _ in range(3))
    return results | {"small": small}
