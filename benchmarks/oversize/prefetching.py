"""Offloading by a careful hand, which comes close to the best that any pager could do."""

import math
from collections import deque

import torch

from .models import DEVICE, weight_bytes

BUFFERS = 2


class Buffer:
    """Room on the card for the weights of any one layer."""

    def __init__(self, layer: torch.nn.Module) -> None:
        weights = list(layer.parameters())
        sizes = [weight.numel() for weight in weights]
        self.flat = torch.empty(sum(sizes), dtype=weights[0].dtype, device=DEVICE)
        parts = self.flat.split(sizes)
        self._views = [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
        self.filled = torch.cuda.Event()

    def lend_to(self, layer: torch.nn.Module) -> None:
        for weight, view in zip(layer.parameters(), self._views, strict=True):
            weight.data = view


class Prefetcher:
    """Keeps enough layers in pinned memory to save `shortfall` bytes. They must run in order, and be alike.

    They are spread evenly, so that the layers between them hide their copies. The last fetch for the next
    pass's first.
    """

    def __init__(self, layers: torch.nn.ModuleList, shortfall: int) -> None:
        count = min(math.ceil(shortfall / weight_bytes(layers[0])) + BUFFERS, len(layers))
        buffers = [Buffer(layers[0]) for _ in range(BUFFERS)]
        self._stream = torch.cuda.Stream()
        self._to_fetch: deque[torch.Tensor] = deque()
        self._fetched: deque[Buffer] = deque()
        for number in range(count):
            layer = layers[number * len(layers) // count]
            flat = torch.cat([weight.detach().flatten() for weight in layer.parameters()])
            self._to_fetch.append(torch.empty(flat.shape, dtype=flat.dtype, pin_memory=True).copy_(flat))
            buffers[0].lend_to(layer)  # which frees its own weights
            layer.register_forward_pre_hook(self._before)
            layer.register_forward_hook(self._after)
        for buffer in buffers:
            self._fetch_next(buffer)

    def _before(self, layer: torch.nn.Module, inputs: object) -> None:
        buffer = self._fetched[0]
        torch.cuda.current_stream().wait_event(buffer.filled)
        buffer.lend_to(layer)

    def _after(self, layer: torch.nn.Module, inputs: object, output: object) -> None:
        self._fetch_next(self._fetched.popleft())

    def _fetch_next(self, buffer: Buffer) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())  # its last layer may still be running
        with torch.cuda.stream(self._stream):
            buffer.flat.copy_(self._to_fetch[0], non_blocking=True)
        buffer.filled.record(self._stream)
        self._to_fetch.rotate(-1)
        self._fetched.append(buffer)
