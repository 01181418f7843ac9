"""Writes the reports of a program that a signal kills.

A handler inside the program would change what its signals do, and could not answer SIGKILL or a crash.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time

from vrampool._base.processes import is_running
from vrampool._run import launch

_SECONDS_BETWEEN_LOOKS = 0.05
# It leaves its parent at once, or the program would find a child that it did not start.
_PROGRAM = f"import os; os.fork() and os._exit(0); import {__name__} as watcher; watcher.watch()"


def start(settings: launch.Settings) -> None:
    """Raises OSError."""
    if os.getpid() == 1:  # a container's processes all end with its first
        return
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VRAMPOOL_RUN")}
    subprocess.run(
        [sys.executable, "-c", _PROGRAM, json.dumps(settings._asdict())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd="/",
        env=variables
        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # a terminal and `timeout` signal the whole group
        check=False,
    )


def watch() -> None:
    settings = launch.Settings(**json.loads(sys.argv[1]))
    with contextlib.suppress(FileNotFoundError):  # so that no later run takes it for forsaken
        fcntl.flock(os.open(settings.usage_file, os.O_RDONLY), fcntl.LOCK_SH)
    while os.path.exists(settings.usage_file) and is_running(settings.first_process):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    # A program that ends in good order has done this by itself, and removed the file.
    if not os.path.exists(settings.usage_file):
        return
    # The same signal may have reached the children, and one that holds a GPU takes seconds to end.
    children = list(filter(is_running, launch.traces_of_children(settings)))
    launch.close_for(settings)
    if children:
        while any(map(is_running, children)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        launch.finish_for_ended_children(settings)
