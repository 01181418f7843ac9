"""What it costs PyTorch to grow and to give back, under each allocator. The card needs 45 GiB free.

Random sizes. 8,000 tensors of 1 to 128 MiB; random ones are freed to keep 2 GiB live. One run, from an empty
cache, and the most that was reserved over those 2 GiB.

Take and give back. One tensor of 40 GiB, then `empty_cache()`; the least of three rounds.

A step. Ten transformer layers are trained, with `empty_cache()` after each step; the least of eight.

The peers run one after the other, each in a process of its own. Ratios are vrampool over expandable.
"""

import random
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from .. import peers
from ..report import GIB, MIB, Report, Table
from ..worker import START_SECONDS, Worker

PEERS = ("native", "expandable", "vrampool")
RANDOM_TIME, RANDOM_HELD = "random sizes, ms", "random sizes, held"
GIVE_BACK, STEP, PLAIN_STEP = (
    "take and give back 40 GiB, ms",
    "a step with empty_cache, ms",
    "a step without, ms",
)
TARGETS = {RANDOM_TIME: 1.5, RANDOM_HELD: 1, GIVE_BACK: 0.5, STEP: 1, PLAIN_STEP: None}


def run(options: Namespace, report: Report) -> None:
    figures = {}
    workers = {peer: Worker() for peer in PEERS}
    try:
        for peer, worker in workers.items():
            worker.send(peers.start, peer)
        for worker in workers.values():
            worker.receive(START_SECONDS)
        for peer, worker in workers.items():
            figures[peer] = worker.call(measure)
            worker.stop()
            report.record(peer=peer, figures=figures[peer])
    finally:
        for worker in workers.values():
            worker.stop()
    table = Table({"": 30} | dict.fromkeys(PEERS, 8) | {"ratio": 19})
    for name, target in TARGETS.items():
        ratio = figures["vrampool"][name] / figures["expandable"][name]
        verdict = f" <= {target} {report.verdict(ratio <= target)}" if target else ""
        table.row(name, *(f"{figures[peer][name]:.4g}" for peer in PEERS), f"{ratio:.2f}{verdict}")


def measure() -> dict[str, float]:
    import torch

    figures = {}
    for job in (serve_random_sizes, take_and_give_back, train):
        torch.cuda.empty_cache()
        figures |= job(torch)
    return figures


def milliseconds(torch: Any, *steps: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for step in steps:
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began)


def serve_random_sizes(torch: Any) -> dict[str, float]:
    most_live = 2 * GIB

    def serve() -> None:
        draws, live = random.Random(1), 0
        tensors: list[Any] = []
        for _ in range(8000):
            size = draws.randint(MIB, 128 * MIB)
            live += size
            while live > most_live:
                live -= len(tensors.pop(draws.randrange(len(tensors))))
            tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

    torch.cuda.reset_peak_memory_stats()
    return {
        RANDOM_TIME: milliseconds(torch, serve),
        RANDOM_HELD: torch.cuda.max_memory_reserved() / most_live,
    }


def take_and_give_back(torch: Any) -> dict[str, float]:
    def take() -> None:
        torch.empty(40 * GIB, dtype=torch.uint8, device="cuda")

    return {GIVE_BACK: min(milliseconds(torch, take, torch.cuda.empty_cache) for _ in range(3))}


def train(torch: Any) -> dict[str, float]:
    where = {"device": "cuda", "dtype": torch.bfloat16}
    layers = [torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, **where) for _ in range(10)]
    model, batch = torch.nn.Sequential(*layers), torch.randn(16, 1024, 2048, **where)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(batch).float().square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return {
        PLAIN_STEP: min(milliseconds(torch, step) for _ in range(4)),
        STEP: min(milliseconds(torch, step, torch.cuda.empty_cache) for _ in range(8)),
    }
