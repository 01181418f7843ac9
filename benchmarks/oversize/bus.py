"""The speed of plain copies between pinned memory and the card."""

import time

import torch

from ..report import MIB
from .models import DEVICE

SIZE, COPIES = 256 * MIB, 5


def measure() -> dict[str, float]:
    """Bytes a second, one way at a time."""
    host = torch.empty(SIZE, dtype=torch.uint8, pin_memory=True)
    card = torch.empty(SIZE, dtype=torch.uint8, device=DEVICE)
    return {
        "to_card": SIZE / min(_time_copy(card, host) for _ in range(COPIES)),
        "to_host": SIZE / min(_time_copy(host, card) for _ in range(COPIES)),
    }


def _time_copy(target: torch.Tensor, source: torch.Tensor) -> float:
    began = time.perf_counter()
    target.copy_(source, non_blocking=True)
    torch.cuda.synchronize()
    return time.perf_counter() - began
