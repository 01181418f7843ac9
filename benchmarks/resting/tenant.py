"""A PyTorch program that knows nothing of vrampool. It answers each line of its input with a line of JSON."""

import json
import sys
import time

import torch

PIECE = 256 << 20
kept: list[torch.Tensor] = []


def take(size: int) -> bool:
    try:
        for _ in range(size // PIECE):
            kept.append(torch.full((PIECE // 4,), len(kept), dtype=torch.int32, device="cuda"))
    except torch.OutOfMemoryError:
        return False
    return True


def drop() -> None:
    kept.clear()


def empty_cache() -> None:
    torch.cuda.empty_cache()


def serve() -> int:
    """Counts the request in every word. Returns how many there have been, or -1 if the words disagree."""
    counts = torch.stack([torch.stack(piece.add_(1).aminmax()) - at for at, piece in enumerate(kept)])
    least, most = counts.aminmax()
    return int(least) if least == most else -1


def copy_both_ways() -> float:
    """Seconds a byte, out to pinned memory and back."""
    host, times = torch.empty_like(kept[0], device="cpu", pin_memory=True), []
    for _ in range(5):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(4):
            kept[0].copy_(host.copy_(kept[0], non_blocking=True), non_blocking=True)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / (4 * PIECE))
    return sorted(times)[2]


if __name__ == "__main__":
    take(PIECE), serve(), drop(), empty_cache()  # loads the kernels
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        start = time.perf_counter()
        result = globals()[name](*arguments)
        torch.cuda.synchronize()
        print(json.dumps([result, time.perf_counter() - start]), flush=True)
