"""Writing files so that a failure leaves the earlier ones as they were."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written takes the file's place only once it is whole. Links and permissions stay."""
    target = Path(os.path.realpath(path))
    # A pipe or a device holds nothing to lose, and a folder that takes no new file leaves no choice.
    if path.exists() and not (path.is_file() and os.access(target.parent, os.W_OK)):
        with path.open("wb") as file:
            yield file
        return
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".vrampool-{os.urandom(8).hex()}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_room(path: Path) -> None:
    """Raises OSError if the disk is full. The file itself stays as it is."""
    folder = Path(os.path.realpath(path)).parent
    if path.is_char_device():
        with open(path, "wb", buffering=0) as device:
            device.write(b"")
    elif (path.is_file() or not path.exists()) and os.access(folder, os.W_OK):
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(4096))  # a file system may keep less than a block without taking any
