"""PyTorch on its own allocator, whose segments come from the pool. Its spawned child starts the same way."""

import vrampool

STATUSES = vrampool.install("driver", everything=True, limit="2GiB")

import pytest  # noqa: E402
import torch  # noqa: E402
from support import GIB, MIB  # noqa: E402
from support.pytorch import take  # noqa: E402


def it_is_under_the_limit():
    assert {name: status.state for name, status in STATUSES.items()} == {"driver": "pooled"}, STATUSES
    kept = take(torch, GIB)
    assert vrampool.pool().in_use >= torch.cuda.memory_reserved() >= kept.nbytes, vrampool.stats()
    with pytest.raises(torch.OutOfMemoryError):
        take(torch, 1500 * MIB)
    del kept
    # This fits only once PyTorch has been refused, and has emptied its cache.
    assert take(torch, 1500 * MIB).fill_(1)[-1].item() == 1
    torch.cuda.empty_cache()
    assert vrampool.pool().in_use < 64 * MIB, vrampool.stats()


def a_graph_grows_the_pool_and_keeps_its_memory():
    source, graph = torch.ones(16 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    (source * 2 + 1) * 3  # loads the kernels
    torch.cuda.empty_cache()
    before = vrampool.free_unused().reserved
    with torch.cuda.graph(graph):
        result = (source * 2 + 1) * 3
    assert vrampool.pool().in_use >= before + result.nbytes, (before, vrampool.stats())
    vrampool.free_unused()
    later = torch.full((64 * MIB,), 7.0, device="cuda")
    source.fill_(2)
    graph.replay()
    found = [tensor.unique().tolist() for tensor in (result[::4096], later[::4096])]
    assert found == [[15], [7]], found


def double(rank, *tensors):
    for tensor in tensors:
        tensor.mul_(2)
    torch.cuda.synchronize()


def another_process_writes_its_tensors():
    neighbour, small, large = (torch.ones(count, device="cuda") for count in (100, 100, 8 * MIB))
    torch.cuda.synchronize()
    torch.multiprocessing.spawn(double, (small, large))
    found = [(tensor.min().item(), tensor.max().item()) for tensor in (neighbour, small, large)]
    assert found == [(1, 1), (2, 2), (2, 2)], found


if __name__ == "__main__":
    it_is_under_the_limit()
    a_graph_grows_the_pool_and_keeps_its_memory()
    another_process_writes_its_tensors()
