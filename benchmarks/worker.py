"""A long-lived process that runs functions on request. An allocator is chosen once per process."""

import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import peers
from .report import Failure, Timeout, say, tail

POLL_SECONDS = 0.002
START_SECONDS = 300  # imports from a cold disk, and vrampool compiles its PyTorch hook


class Worker:
    def __init__(self, **environment: str) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed by stop)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-m", __name__, str(theirs.fileno())],
                cwd=Path(__file__).parents[1],
                # Equal hashes give every worker the same dictionary collisions, which show in nanoseconds.
                env=os.environ | {"PYTHONHASHSEED": "0"} | environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )

    @property
    def stopped(self) -> bool:
        return self._connection.closed

    def send(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(ConnectionError):  # receive says how the process ended
            self._connection.send((function, arguments))

    def receive(self, timeout: float = 120, meanwhile: Callable[[], object] | None = None) -> Any:
        """The result of the function sent last. Calls `meanwhile` every 2 ms until it arrives."""
        deadline = time.monotonic() + timeout
        while not self._connection.poll(POLL_SECONDS if meanwhile else 1):
            if meanwhile:
                meanwhile()
            if time.monotonic() > deadline:
                raise self._give_up(f"no answer in {timeout} s", Timeout)
        try:
            succeeded, result = self._connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            raise self._give_up(f"exit status {self._process.returncode}") from None
        if not succeeded:
            raise Failure("\n" + tail(result))
        return result

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        self.send(function, *arguments)
        return self.receive()

    def kill(self) -> None:
        """Does not wait: a process with much pinned memory takes seconds to go."""
        self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _give_up(self, why: str, kind: type[Failure] = Failure) -> Failure:
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")
        self.stop()
        # A crash's most recent frames come first, and the list of extension modules after them is long.
        before, crash, after = output.partition("Fatal Python error")
        return kind(f"{why}\n" + tail(before + crash + "\n".join(after.splitlines()[:7])))


def installed_among(wanted: Iterable[str]) -> list[str]:
    installed = []
    for peer in wanted:
        if peers.is_installed(peer):
            installed.append(peer)
        else:
            say(f"{peer} is not installed: skipped")
    return installed


def serve(connection: Connection) -> None:
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(*arguments)))
        except Exception:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
