"""What `vrampool run` tells the processes of a program, and what each does as it starts and ends.

It runs before the program does, so it must not import NumPy or open the driver.
"""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from vrampool._adapters.install import install
from vrampool._base.errors import Error
from vrampool._base.processes import is_running
from vrampool._debug.recording import Recording, compress_if_named_so, path_for_process
from vrampool._run import usage

_VARIABLE = "VRAMPOOL_RUN"
_RECORDING_VARIABLE = "VRAMPOOL_RUN_IS_RECORDING"
_RAY_CHOICES, _RAY_USAGE_FILE = "VRAMPOOL_RAY", "VRAMPOOL_RAY_USAGE"
_STARTUP_FOLDER = Path(__file__).parent / "startup"


class Settings(NamedTuple):
    first_process: int
    usage_file: str
    trace: str | None = None
    lines: bool = False
    report: str | None = None
    keeps_trace: bool = True
    began: float = 0
    everything: bool = False
    share: bool = False
    sleep_when_idle: float | None = None
    title: str = ""


_settings: Settings | None = None
_recording: Recording | None = None
_finished_process: int | None = None
_exit_at_once = os._exit


def environment_for(settings: Settings) -> dict[str, str]:
    for name in [name for name in os.environ if name.startswith(f"{_VARIABLE}_")]:  # of a run around this one
        del os.environ[name]
    paths = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        _VARIABLE: json.dumps(settings._asdict()),
        "VRAMPOOL_RUN_FIRST": str(settings.first_process),
    }


def runtime_env_for_ray(choices: dict[str, Any]) -> dict[str, Any]:
    variables = {_RAY_CHOICES: json.dumps(choices)}
    if _settings:  # a cluster that was running already knows nothing of this run
        variables[_RAY_USAGE_FILE] = _settings.usage_file
    # By name, since Ray's job server takes no functions.
    return {"worker_process_setup_hook": f"{__name__}.start_ray_worker", "env_vars": variables}


def start_ray_worker() -> None:
    """Ray has chosen neither the worker's GPUs nor its threads by now."""
    _install(**json.loads(os.environ.get(_RAY_CHOICES, "{}")))
    if usage_file := os.environ.get(_RAY_USAGE_FILE):
        usage.keep_own_up_to_date(usage_file)


def _install(sleep_when_idle: float | None = None, everything: bool = False, **choices: Any) -> None:
    """What needs the watch is only warned of without it: a machine with no GPU must still run the program."""
    watch = install(**choices)["driver"]
    if sleep_when_idle is not None:
        try:
            install(sleep_when_idle=sleep_when_idle)
        except Error as error:
            warnings.warn(f"vrampool: this process won't sleep when idle: {error}", stacklevel=1)
    if everything and watch.state == "pooled":
        install(everything=True)
    elif everything:
        warnings.warn(f"vrampool: --everything has no effect: {watch.reason}", stacklevel=1)


def start(settings: str) -> None:
    """Applies the settings to this process. A forked child inherits the result, and does not call this."""
    global _settings, _recording
    _settings = Settings(**json.loads(settings))
    if _settings.trace:
        # A program that replaces itself starts again under the same id, and must spare its first trace.
        is_first = os.getpid() == _settings.first_process and _RECORDING_VARIABLE not in os.environ
        os.environ[_RECORDING_VARIABLE] = "1"
        try:
            _recording = Recording(Path(_settings.trace), _settings.lines, is_child=not is_first)
        except Error as error:  # only the first opens its file now, and nothing of the program has run yet
            usage.say([f"vrampool: error: {error}"])
            Path(_settings.usage_file).unlink(missing_ok=True)
            _exit_at_once(1)

    # The program's warning filters are not for these, and its children would only repeat them.
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        idle = _settings.sleep_when_idle
        _install(idle, _settings.everything, share=_settings.share or idle is not None or None)
    if os.getpid() == _settings.first_process:
        usage.say([str(note.message) for note in notes])

    # Ray sets this for its workers.
    if "RAY_RAYLET_PID" in os.environ and os.getpid() != _settings.first_process:
        usage.keep_own_up_to_date(_settings.usage_file)
    # Forked workers leave through os._exit, which skips atexit.
    os._exit = _finish_and_exit  # type: ignore[assignment]


def finish() -> None:
    global _finished_process
    if not _settings or _finished_process == os.getpid():
        return
    _finished_process = os.getpid()
    if _recording:
        _finish_recording(_settings, _recording)
    usage.append_own(_settings.usage_file)
    if os.getpid() == _settings.first_process:
        _close(_settings)


def close_for_program() -> None:
    """The preloaded library starts a Python for this, when a first process with none of its own ends."""
    sys.path[:] = filter(None, sys.path)  # the program's folder is not for our imports
    close_for(Settings(**json.loads(os.environ[_VARIABLE])))


def close_for(settings: Settings) -> None:
    """Does what the first process would have done as it ended."""
    trace = Path(settings.trace or "")
    if trace.is_file() and trace.stat().st_mtime >= settings.began:
        _finish_for_another(settings, trace, Path(settings.report) if settings.report else None)
    _close(settings)


def _close(settings: Settings) -> None:
    finish_for_ended_children(settings)
    with contextlib.suppress(OSError):
        usage.say(usage.summarise(settings.usage_file))
        usage.remove_files(settings.usage_file)


def finish_for_ended_children(settings: Settings) -> None:
    """A child with no Python has written no report, nor has one that was killed, as a Pool's workers are."""
    own_trace = _recording.path if _recording else None
    for process, trace in traces_of_children(settings).items():
        if trace != own_trace and (process == settings.first_process or not is_running(process)):
            page = path_for_process(Path(settings.report), process) if settings.report else None
            _finish_for_another(settings, trace, page if page and not page.exists() else None)


def _finish_for_another(settings: Settings, trace: Path, page: Path | None) -> None:
    try:
        compress_if_named_so(trace)
    except Error as error:
        usage.say([f"vrampool: {error}"])
    if page:
        _report(settings, trace, page)


def _finish_recording(settings: Settings, recording: Recording) -> None:
    """Whatever fails here, the program's exit status stays its own."""
    try:
        trace = recording.finish()
    except Error as error:
        usage.say([f"vrampool: {error}"])
        return
    if settings.report and trace:
        page = Path(settings.report)
        _report(settings, trace, page if os.getpid() == settings.first_process else path_for_process(page))


def traces_of_children(settings: Settings) -> dict[int, Path]:
    if not settings.trace:
        return {}
    first, found = Path(settings.trace), {}
    with contextlib.suppress(OSError):
        for path in first.parent.iterdir():
            for process in (int(part) for part in path.name.split(".") if part.isascii() and part.isdigit()):
                with contextlib.suppress(FileNotFoundError):  # its own process has just finished with it
                    if path == path_for_process(first, process) and path.stat().st_mtime >= settings.began:
                        found[process] = path
    return found


def _report(settings: Settings, trace: Path, page: Path) -> None:
    from vrampool._trace.report import write_report

    title = settings.title if str(page) == settings.report else f"{settings.title} ({page.stem})"
    try:
        write_report(trace, page, title=title)
        usage.say([f"vrampool: wrote {page}"])
    except (Error, OSError) as error:
        usage.say([f"vrampool: {error}", f"vrampool: the trace is kept: {trace}"])
        return
    if not settings.keeps_trace:
        trace.unlink(missing_ok=True)


def _finish_and_exit(status: int) -> None:
    try:
        finish()
    finally:
        _exit_at_once(status)
