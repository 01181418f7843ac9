"""posted_receive.py RANK FOLDER: rank 0 uploads and prefetches while its own NCCL receive is posted."""

import faulthandler
import os
import sys
import time
from pathlib import Path

import vrampool

faulthandler.dump_traceback_later(90, exit=True)
vrampool.install()

import torch  # noqa: E402
from support.loading import prefetch, upload  # noqa: E402
from torch import distributed  # noqa: E402

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
# With two host ids, NCCL accepts two ranks on one card.
os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=2)
message, copier = torch.ones(1024, device="cuda"), torch.cuda.Stream()
target = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")


def work(count):
    upload(torch, count, target)
    prefetch(torch, count, copier)


work(2)
(distributed.isend(message, 0) if rank else distributed.irecv(message, 1)).wait()
torch.cuda.synchronize()
if rank == 0:
    receive = distributed.irecv(message, 1)
    work(12)
    (folder / "ready").touch()
    receive.wait()
else:
    deadline = time.monotonic() + 20
    while not (was_told := (folder / "ready").exists()) and time.monotonic() < deadline:
        time.sleep(0.01)
    distributed.isend(message, 0).wait()
torch.cuda.synchronize()
distributed.destroy_process_group()
assert rank == 0 or was_told, "rank 0 waited for its own receive: a deadlock"
