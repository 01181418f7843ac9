"""The cards as the driver's management library sees them, with every process of every user."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml

from vrampool._base.errors import Error


class Card(NamedTuple):
    number: int  # as nvidia-smi has it
    uuid: str
    name: str
    used: int | None
    total: int | None
    users: list[tuple[int, int | None]]  # each process's id, and its bytes where the driver tells


def cards() -> list[Card]:
    """Raises Error if NVML can't be used. Starts no CUDA context."""
    try:
        pynvml.nvmlInit()
        try:
            return list(_cards())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise Error(str(error)) from None


def _cards() -> Iterator[Card]:
    for number in range(pynvml.nvmlDeviceGetCount()):
        # A container may be denied a card.
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            for label, part in _instances(handle) or [("", handle)]:
                yield _card(number, part, label)


def _instances(handle: object) -> list[tuple[str, object]]:
    """Of a card that MIG has divided."""
    found = []
    with contextlib.suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(pynvml.NVMLError):
                found.append(
                    (f", instance {index}", pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
                )
    return found


def _card(number: int, handle: object, label: str) -> Card:
    used = total = None
    with contextlib.suppress(pynvml.NVMLError):  # an integrated card has no figures
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        used, total = memory.used, memory.total
    computing, drawing = (
        _users(ask, handle)
        for ask in (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    )
    users = computing + [user for user in drawing if user[0] not in dict(computing)]
    name = pynvml.nvmlDeviceGetName(handle) + label
    return Card(number, pynvml.nvmlDeviceGetUUID(handle), name, used, total, users)


def _users(ask: Any, handle: object) -> list[tuple[int, int | None]]:
    try:
        return [(user.pid, user.usedGpuMemory) for user in ask(handle)]
    except pynvml.NVMLError:
        return []
