"""Times children that never use CUDA, from their start to their end, inside a `vrampool run` and outside."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..commands import VRAMPOOL_RUN
from ..report import Failure, tail

ROUNDS = 15
HOLD_OPEN = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


@contextmanager
def environment_in_a_run() -> Iterator[dict[str, str]]:
    """What the children of a run inherit. The run lasts meanwhile, since they report to it."""
    command, pipe = [*VRAMPOOL_RUN, sys.executable, "-c", HOLD_OPEN], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as run:
        assert run.stdout
        if not (line := run.stdout.readline()):
            raise Failure(f"`vrampool run` failed\n{tail(run.communicate()[1])}")
        yield json.loads(line)
        run.communicate()


def measure(command: list[str], inside: dict[str, str]) -> dict[str, list[float]]:
    """Milliseconds in each round, by side."""
    sides = {"alone": dict(os.environ), "watched": inside, "unwatched": inside | {"VRAMPOOL_INTERCEPT": "0"}}
    times: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(1 + ROUNDS):
        for side in sorted(sides, reverse=number % 2 == 1):
            began = time.perf_counter()
            subprocess.run(command, env=sides[side], check=True)  # a timeout would make it poll
            times[side].append((time.perf_counter() - began) * 1e3)
    return {side: rounds[1:] for side, rounds in times.items()}
