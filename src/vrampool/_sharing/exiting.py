"""Work for the end of a process."""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable


def at_any_exit(action: Callable[[], object]) -> None:
    """Also in a worker that leaves through os._exit, but not in a forked child. It may run twice."""
    process = os.getpid()

    def act() -> None:
        if os.getpid() == process:
            action()

    def act_in_worker(_: object = None) -> None:
        multiprocessing.util.Finalize(None, act, exitpriority=-100)

    atexit.register(act)
    act_in_worker()
    # A worker clears its finalisers after it has unpickled its arguments.
    multiprocessing.util.register_after_fork(act, act_in_worker)
