"""drop_beside_a_receive.py FOLDER: a rank drops a shared tensor while its own NCCL receive is posted."""

import faulthandler
import os
import queue
import sys

import vrampool

faulthandler.dump_traceback_later(100, exit=True)
vrampool.install()

import torch  # noqa: E402
from torch import distributed  # noqa: E402


def join(rank):
    # With two host ids, NCCL accepts two ranks on one card.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    distributed.init_process_group("nccl", init_method=f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    message = torch.ones(1024, device="cuda")
    (distributed.isend(message, 0) if rank else distributed.irecv(message, 1)).wait()
    distributed.broadcast(message, 0)
    torch.cuda.synchronize()
    return message


def receiver(tensors, answers):
    message, side = join(0), torch.cuda.Stream()
    kept, dropped = tensors.get(), tensors.get()
    receive = distributed.irecv(message, 1)
    del dropped
    answers.put("dropped")
    receive.wait()
    torch.cuda.synchronize()

    # This time NCCL reads the tensor itself, and can't end before the other rank joins in.
    dropped = tensors.get()
    with torch.cuda.stream(side):
        distributed.broadcast(dropped, 0)
    answers.put("posted")
    del dropped
    answers.put(side.query())
    del kept
    distributed.destroy_process_group()


def heard(answers, seconds):
    try:
        return answers.get(timeout=seconds)
    except queue.Empty:
        return None


if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    tensors, answers = context.Queue(), context.Queue()
    (child := context.Process(target=receiver, args=(tensors, answers))).start()
    message = join(1)
    shared = [torch.ones(1 << 24, device="cuda") for _ in range(3)]
    tensors.put(shared[0])
    tensors.put(shared[1])
    was_told = heard(answers, 20)
    distributed.isend(message, 0).wait()
    tensors.put(shared[2])
    assert answers.get() == "posted"
    too_soon = heard(answers, 2)
    distributed.broadcast(torch.empty_like(shared[2]), 0)
    torch.cuda.synchronize()
    had_finished = answers.get() if too_soon is None else too_soon
    distributed.destroy_process_group()
    child.join()
    assert was_told, "the drop waited for the posted receive: a deadlock"
    assert had_finished is True, "the drop did not wait for the collective that reads the tensor"
