"""Runs one function in a new process, for work that needs a fresh pool or may crash."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from vrampool._trace.model import Progress, TraceError

_Result = TypeVar("_Result")


class ChildDied(Exception):
    """The message says how."""


def run_in_child(
    function: Callable[..., _Result], *arguments: object, progress: Progress, variables: Mapping[str, str]
) -> _Result:
    """Returns function(*arguments, progress), or raises its TraceError or MemoryError.

    Of vrampool's own environment variables, the child has only those given.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VRAMPOOL_")}
    # With the working directory at the root, the child imports just what this process does.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as errors:
        pickle.dump((function, arguments), request, pickle.HIGHEST_PROTOCOL)
        request.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=request,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd="/",
            # NumPy would start a thread for each core, and each takes addresses that a limit counts.
            env={**inherited, **variables, "PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
        ) as child:
            try:
                result: _Result = _receive(child, progress)
                return result
            except (EOFError, pickle.UnpicklingError):
                status = child.wait()
            finally:
                child.kill()
        errors.seek(0)
        last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise ChildDied(signal.strsignal(-status) if status < 0 else last_words)


def _receive(child: "subprocess.Popen[bytes]", progress: Progress) -> Any:
    assert child.stdout is not None
    while True:
        subject, content = pickle.load(child.stdout)
        if subject == "result":
            return content
        if subject == "error":
            raise content
        progress(*content)


def _send(subject: str, content: object) -> None:
    pickle.dump((subject, content), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


def _serve() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        _send("result", function(*arguments, lambda stage, done: _send("progress", (stage, done))))
    except TraceError as error:
        _send("error", error)
    except MemoryError:
        _send("error", MemoryError())


if __name__ == "__main__":
    _serve()
