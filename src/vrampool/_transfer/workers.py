"""A few threads that last for one `with` block.

ThreadPoolExecutor refuses work once the main thread has ended, and Ctrl-C can leave the locks of its futures
held. These threads use only locks and queues that are written in C.
"""

import _thread
import sys
from collections.abc import Callable
from queue import SimpleQueue

from vrampool import _core


class Task:
    def __init__(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._function, self._arguments = function, arguments
        self._outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(self) -> None:
        try:
            self._function(*self._arguments)
        except Exception as error:
            self._outcome.put(error)
        else:
            self._outcome.put(None)

    def wait(self) -> None:
        """Only once. Raises what the task raised."""
        if error := self._outcome.get():
            raise error


class Workers:
    """No task runs after the block. `held` is the memory that they touch, which is kept until then."""

    def __init__(self, most_threads: int, held: object) -> None:
        self._most_threads = 0 if sys.is_finalizing() else most_threads  # a new thread would never run
        self._held = held
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._busy: list[_thread.LockType] = []  # one per thread, held during each task
        self._is_stopped = False

    def submit(self, function: Callable[..., object], *arguments: object) -> Task:
        if len(self._busy) < self._most_threads:
            self._start_thread()
        task = Task(function, arguments)
        if self._busy:
            self._tasks.put(task)
        else:
            task.run()
        return task

    def _start_thread(self) -> None:
        self._busy.append(_thread.allocate_lock())  # first, so that no thread runs unlisted
        try:
            _thread.start_new_thread(self._serve, (self._busy[-1],))
        except RuntimeError:  # none is to be had, as in an exit handler
            self._busy.pop()

    def _serve(self, busy: _thread.LockType) -> None:
        while task := self._tasks.get():
            with busy:
                if not self._is_stopped:
                    task.run()
        self._tasks.put(None)  # for the next thread

    def __enter__(self) -> "Workers":
        return self

    def _stop(self, *exception: object) -> None:
        self._is_stopped = True
        self._tasks.put(None)
        for busy in self._busy:
            with busy:
                pass
        self._held = None

    __exit__ = _core.with_fallback(_stop, _stop)
