"""What /proc says of another process."""

from pathlib import Path


def user_of(process: int) -> int | None:
    """Its effective user, or None if it does not run. Raises OSError where /proc won't say."""
    try:
        lines = Path(f"/proc/{process}/status").read_bytes().split(b"\n")
    except (FileNotFoundError, ProcessLookupError):
        return None
    status = {name: value.split() for name, _, value in (line.partition(b":") for line in lines)}
    # It shows as a zombie once its first thread has ended, though others may run on.
    has_ended = status[b"State"][0] == b"Z" and status[b"Threads"] == [b"1"]
    return None if has_ended else int(status[b"Uid"][1])


def is_running(process: int) -> bool:
    try:
        return user_of(process) is not None
    except OSError:
        return False
