"""Tensors sent between processes."""

import time

import pytest
from support import MIB, stall

import vrampool


def receive(pipe):
    """Never calls install(), and has CUDA running before the first tensor comes."""
    import torch

    torch.ones(1, device="cuda")
    tensors = pipe.recv()
    pipe.send([(type(tensor).__name__, tensor.requires_grad, tensor.sum().item()) for tensor in tensors])
    tensors[0].mul_(2)
    torch.cuda.synchronize()
    pipe.send(tensors[0].untyped_storage().data_ptr() == tensors[1].untyped_storage().data_ptr())
    pipe.recv()
    pipe.send([tensor.sum().item() for tensor in tensors])
    del tensors
    pipe.recv()


@pytest.mark.parametrize(
    "mapping",
    [pytest.param(m, marks=pytest.mark.new_process(VRAMPOOL_MAPPING=m)) for m in ("pages", "slabs")],
)
def test_a_childs_tensors_stay_valid_after_the_parent_drops_them_and_trims(torch, mapping):
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=receive, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    spacers = [torch.empty(25 * MIB, device="cuda") for _ in range(6)][::2]
    stitched = torch.zeros(72 * MIB, dtype=torch.int32, device="cuda")
    assert mapping == "slabs" or vrampool.pool().reserved < 620 * MIB
    neighbour, small = torch.ones(100, device="cuda"), torch.nn.Parameter(torch.ones(10, device="cuda"))
    stall(torch, torch.cuda.current_stream())
    stitched.fill_(1)
    ours.send([stitched[-1000::2], stitched, small, torch.ones(3), torch.empty(0, device="cuda")])
    assert ours.recv() == [
        ("Tensor", False, 500),
        ("Tensor", False, 72 * MIB),
        ("Parameter", True, 10),
        ("Tensor", False, 3),
        ("Tensor", False, 0),
    ]
    assert ours.recv() is True
    assert stitched.sum().item() == 72 * MIB + 500

    del spacers, stitched, small, neighbour
    assert vrampool.free_unused().pending > 288 * MIB
    torch.full((200 * MIB,), 7, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    ours.send("look again")
    assert ours.recv() == [1000, 72 * MIB + 500, 10, 3, 0]
    deadline = time.monotonic() + 20
    while vrampool.free_unused().reserved and time.monotonic() < deadline:
        time.sleep(0.05)
    assert vrampool.pool().reserved == 0
    ours.send("exit")
    child.join()
    assert child.exitcode == 0
