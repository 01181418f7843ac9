"""Workers that import their libraries while another has the card, and exit while the next starts CUDA."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Thread

from ..commands import output_of
from ..report import Failure
from ..worker import START_SECONDS, Worker
from . import inside

MOST_AHEAD = 8  # each holds host memory, and takes a core while it imports


class Crew:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._leaving: list[Worker] = []

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            self.dismiss(worker)
        self.wait_for_quiet()

    def hire(self, modules: Sequence[str], **environment: str) -> Worker:
        worker = Worker(**environment)
        self._workers.append(worker)
        worker.send(inside.preload, *modules)
        return worker

    def supply(self, count: int, modules: Sequence[str]) -> Iterator[Worker]:
        """Workers that are all alike. Each is hired some turns before its own."""
        waiting = deque(self.hire(modules) for _ in range(min(count, MOST_AHEAD)))
        for hired in range(MOST_AHEAD, MOST_AHEAD + count):
            if hired < count:
                waiting.append(self.hire(modules))
            yield waiting.popleft()

    @contextmanager
    def employ(self, worker: Worker) -> Iterator[None]:
        try:
            worker.receive(START_SECONDS)
            yield
        finally:
            self.dismiss(worker)

    def dismiss(self, worker: Worker) -> None:
        worker.kill()
        self._leaving.append(worker)

    def wait_for_quiet(self) -> None:
        """A process that exits keeps the driver busy, so nothing may be timed beside it."""
        while self._leaving:
            self._leaving.pop().stop()


def compile_torch_hook(**environment: str) -> Thread:
    """Fills vrampool's cache, so that no run spends its turn on it."""

    def install() -> None:
        with suppress(Failure):  # the runs will say what is wrong
            program = "import vrampool; vrampool.install('torch')"
            output_of([sys.executable, "-c", program], START_SECONDS, **environment)

    thread = Thread(target=install)
    thread.start()
    return thread
