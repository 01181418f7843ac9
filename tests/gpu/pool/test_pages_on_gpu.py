"""Large pages on a real card."""

from support import GIB, MIB, stall
from support.suites.page import *  # noqa: F403
from support.suites.page import calls_for

import vrampool


def test_remaking_pages_disturbs_neither_running_work_nor_a_capture(torch):
    def filled(count, size):
        return [torch.full((size // 4,), at, dtype=torch.int32, device="cuda") for at in range(count)]

    def are_intact(tensors):
        return all((tensor == at).all().item() for at, tensor in enumerate(tensors))

    pool, busy, graph = vrampool.pool(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stall(torch, busy, 0.001)  # loading a kernel waits for the device
    assert are_intact(filled(2, MIB))
    filled(1, GIB)
    pool.limit = pool.reserved
    torch.cuda.synchronize()
    assert pool.stats().pending == 0

    stall(torch, busy, 1)
    with calls_for(pool) as beside_work:
        tensors = filled(50, 2 * MIB)
    assert not busy.query()
    torch.cuda.synchronize()

    # Not torch.cuda.graph(), which would give the free pages back first.
    with torch.cuda.stream(busy), calls_for(pool) as in_capture:
        graph.capture_begin()
        captured = filled(100, MIB)
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert min(beside_work.count, in_capture.count) > 20
    assert are_intact(tensors)
    assert are_intact(captured)
