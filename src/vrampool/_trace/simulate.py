"""Replays on the simulated device, whatever this process uses.

A pool remembers its past, so each replay has a process of its own, just as `vrampool replay --limit` has.
"""

import os
from bisect import bisect_left

from vrampool import _core
from vrampool._pool.pools import pool
from vrampool._trace.address_limit import limit_in_the_way, out_of_addresses
from vrampool._trace.child import ChildDied, run_in_child
from vrampool._trace.model import History, Progress, TraceError
from vrampool._trace.replay import DoesNotFit, Replay, replay_history

# A limit between two multiples of this serves no more than the lower one.
LIMIT_STEP = _core.PAGE_SIZE

_SMALLEST_DEVICE, _LARGEST_DEVICE = 80 << 30, 4 << 40


def simulate(history: History, passes: int, limit: int | None, progress: Progress) -> Replay:
    """The simulated device is made large enough for the history."""
    memory = min(max(4 * history.peak_live, _SMALLEST_DEVICE), _LARGEST_DEVICE)
    variables = {
        "VRAMPOOL_BACKEND": "simulated",
        "VRAMPOOL_SIMULATED_MEMORY": str(memory),
        "VRAMPOOL_MAPPING": os.environ.get("VRAMPOOL_MAPPING", ""),
    }
    try:
        return run_in_child(_replay_under, history, passes, limit, progress=progress, variables=variables)
    except ChildDied as death:
        advice = f": {out_of_addresses(ulimit)}" if (ulimit := limit_in_the_way()) else ""
        raise TraceError(history.path, None, f"the simulated replay ended with {death}{advice}") from None


def _replay_under(history: History, passes: int, limit: int | None, progress: Progress) -> Replay:
    pool(history.pool.kind).limit = limit
    return replay_history(history, passes, progress)


def find_smallest_limit(history: History, passes: int, peak_reserved: int, progress: Progress) -> int:
    """A limit under which the history finishes, while under one LIMIT_STEP less it does not.

    `peak_reserved` is what it took with no limit, so that much is enough.
    """

    def finishes(steps: int) -> bool:
        stage = f"Trying a limit of {_core.format_size(steps * LIMIT_STEP)}"
        try:
            simulate(history, passes, steps * LIMIT_STEP, lambda _, done: progress(stage, done))
        except DoesNotFit:
            return False
        return True

    least, enough = (-(-size // LIMIT_STEP) for size in (history.peak_live, peak_reserved))
    # The answer is usually a few pages above the live peak, so the strides start small.
    stride = 1
    while (trial := least + stride - 1) < enough:
        if finishes(trial):
            enough = trial
        else:
            least, stride = trial + 1, stride * 2
    return (least + bisect_left(range(least, enough), True, key=finishes)) * LIMIT_STEP
