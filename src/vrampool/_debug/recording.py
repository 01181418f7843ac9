"""Writing a trace of every pool. `vrampool run` imports this before the program, so it needs no NumPy."""

import contextlib
import gzip
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

from vrampool import _core
from vrampool._base.errors import BadType, BadValue, Error
from vrampool._base.files import replacing


def split_for_process(path: Path) -> tuple[str, str]:
    """Where a process's id goes."""
    kept = "".join(path.suffixes[-2:]) if path.suffix == ".gz" else path.suffix
    return str(path).removesuffix(kept), kept


def path_for_process(path: Path, process: int | None = None) -> Path:
    """trace.csv.gz becomes trace.1234.csv.gz."""
    stem, kept = split_for_process(path)
    return Path(f"{stem}.{process or os.getpid()}{kept}")


def compress_if_named_so(path: Path) -> None:
    """Only at the end, so that a crash leaves plain rows, which are read whatever the file's name."""
    if path.suffix != ".gz" or not path.is_file():
        return
    try:
        with path.open("rb") as rows:
            if rows.peek(2).startswith(b"\x1f\x8b"):  # by its own process
                return
            with replacing(path) as file, gzip.GzipFile(path.name, "wb", 3, file) as packed:
                shutil.copyfileobj(rows, packed)
    except OSError as error:
        raise Error(f"the trace {path} is whole, but could not be compressed: {error}") from None


class Recording:
    """A child process writes a file of its own, and only if it uses a pool."""

    def __init__(self, path: Path, lines: bool, *, is_child: bool = False) -> None:
        import multiprocessing.util  # it is slow to import, and few programs record

        self._first_path, self._lines = path, lines
        try:
            self._start(is_child)
        except FileExistsError:  # another process is recording there, as each rank of one job would
            self._start(is_child=True)
        _open.add(weakref.ref(self, _open.discard))
        # A forked worker of multiprocessing leaves through os._exit, past the end of any with block.
        multiprocessing.util.register_after_fork(self, Recording._finish_with_worker)

    def _finish_with_worker(self) -> None:
        import multiprocessing.util

        multiprocessing.util.Finalize(None, self.finish, exitpriority=-100)

    def _start(self, is_child: bool) -> None:
        self.path = path_for_process(self._first_path) if is_child else self._first_path
        self._native = _core.Recording(os.fsencode(self.path), self._lines, is_child)

    def finish(self) -> Path | None:
        """The file, if there is one."""
        _open.discard(weakref.ref(self))
        if not self._native.finish():
            return None
        compress_if_named_so(self.path)
        return self.path


# Not a WeakSet, which can't be walked or copied while other threads change it.
_open: set[weakref.ref[Recording]] = set()


def _open_recordings() -> list[Recording]:
    return [recording for reference in _open.copy() if (recording := reference())]


def _restart_in_child() -> None:
    for recording in _open_recordings():
        recording._start(is_child=True)


os.register_at_fork(after_in_child=_restart_in_child)


@contextlib.contextmanager
def record(path: str | os.PathLike[str], lines: bool = False) -> Iterator[None]:
    """Writes a trace of every pool during the block. With `lines`, it notes the line that made each block."""
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"a trace's path must be text or a path, not {type(path).__name__}")
    if "\0" in os.fsdecode(path):
        raise BadValue("a trace's path can't have a null character")
    file = Path(os.fsdecode(path)).absolute()
    if any(other.path.resolve() == file.resolve() for other in _open_recordings()):
        raise BadValue(f"{file} is being recorded to already")
    recording = Recording(file, bool(lines))
    try:
        yield
    finally:
        recording.finish()
