"""What `vrampool run` tells the processes of a program, and what each does as it starts and ends.

It runs before the program does, so it must not import NumPy or open the driver.
"""

import atexit
import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from vrampool._adapters.install import install
from vrampool._base.errors import Error
from vrampool._debug.recording import Recording, path_for_process
from vrampool._run import usage

_VARIABLE = "VRAMPOOL_RUN"
_RECORDING_VARIABLE = "VRAMPOOL_RUN_IS_RECORDING"
_STARTUP_FOLDER = Path(__file__).parent / "startup"


class Settings(NamedTuple):
    first_process: int
    usage_file: str
    trace: str | None = None
    lines: bool = False
    report: str | None = None
    keeps_trace: bool = True
    began: float = 0


_settings: Settings | None = None
_recording: Recording | None = None
_finished_process: int | None = None
_exit_at_once = os._exit


def environment_for(settings: Settings) -> dict[str, str]:
    os.environ.pop(_RECORDING_VARIABLE, None)
    paths = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), _VARIABLE: json.dumps(settings._asdict())}


def start() -> None:
    """Applies the settings to this process. A forked child inherits the result, and does not call this."""
    global _settings, _recording
    if _settings or not os.environ.get(_VARIABLE):
        return
    _settings = Settings(**json.loads(os.environ[_VARIABLE]))
    # Registered first, so it runs last: after multiprocessing has waited for its children.
    atexit.register(_finish)
    if _settings.trace:
        # A program that replaces itself starts again under the same id, and must spare its first trace.
        is_first = os.getpid() == _settings.first_process and _RECORDING_VARIABLE not in os.environ
        os.environ[_RECORDING_VARIABLE] = "1"
        _recording = Recording(Path(_settings.trace), _settings.lines, is_child=not is_first)

    # The program's warning filters are not for these, and its children would only repeat them.
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        install()
    if os.getpid() == _settings.first_process:
        usage.say([str(note.message) for note in notes])

    # Forked workers leave through os._exit, which skips atexit.
    os._exit = _finish_and_exit  # type: ignore[assignment]


def _finish() -> None:
    global _finished_process
    if not _settings or _finished_process == os.getpid():
        return
    _finished_process = os.getpid()
    if _recording:
        _finish_recording(_settings, _recording)
    # The file is gone if this process has outlived the first.
    with contextlib.suppress(OSError):
        usage.append_own(_settings.usage_file)
    if os.getpid() == _settings.first_process:
        with contextlib.suppress(OSError):
            usage.say(usage.summarise(_settings.usage_file))
            os.unlink(_settings.usage_file)


def _finish_recording(settings: Settings, recording: Recording) -> None:
    """Whatever fails here, the program's exit status stays its own."""
    try:
        trace = recording.finish()
    except Error as error:
        usage.say([f"vrampool: {error}"])
        return
    if not settings.report or not settings.trace:
        return
    page, is_first = Path(settings.report), os.getpid() == settings.first_process
    if trace:
        _report(settings, trace, page if is_first else path_for_process(page))
    if is_first:
        for process, left in _traces_of_ended_children(Path(settings.trace), settings.began):
            if left != trace and not path_for_process(page, process).exists():
                _report(settings, left, path_for_process(page, process))


def _traces_of_ended_children(first: Path, began: float) -> list[tuple[int, Path]]:
    """A child that was killed, as multiprocessing.Pool kills its workers, has written no report."""
    found = []
    with contextlib.suppress(OSError):
        for path in first.parent.iterdir():
            for process in (int(part) for part in path.name.split(".") if part.isascii() and part.isdigit()):
                is_running = process != os.getpid() and os.path.exists(f"/proc/{process}")
                if (
                    path == path_for_process(first, process)
                    and not is_running
                    and path.stat().st_mtime >= began
                ):
                    found.append((process, path))
    return found


def _report(settings: Settings, trace: Path, page: Path) -> None:
    from vrampool._trace.model import TraceError
    from vrampool._trace.report import write_report

    try:
        write_report(trace, page)
        usage.say([f"vrampool: wrote {page}"])
    except (Error, OSError, TraceError) as error:
        usage.say([f"vrampool: {error}"])
    if not settings.keeps_trace:
        trace.unlink(missing_ok=True)


def _finish_and_exit(status: int) -> None:
    try:
        _finish()
    finally:
        _exit_at_once(status)
