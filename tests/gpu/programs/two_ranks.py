"""two_ranks.py ALLOCATOR RANK FOLDER: one of two ranks that train over NCCL on one card, in four ways.

ALLOCATOR is native, vrampool, everything, or paging: that has a low limit, and sleeps between steps. Each way
adds a line of JSON to FOLDER/RANK.jsonl.
"""

import faulthandler
import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ALLOCATOR, RANK, FOLDER = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
PATIENCE = 60  # seconds for the start, and for each way
WIDTH, ROWS, STEPS, MICROBATCHES = 768, 4096, 5, 4

faulthandler.dump_traceback_later(PATIENCE, exit=True)
os.environ.update(
    NCCL_HOSTID=f"rank{RANK}",  # with two host ids, NCCL accepts two ranks on one card
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    CUBLAS_WORKSPACE_CONFIG=":4096:8",
    CUDA_DEVICE_MAX_CONNECTIONS="32",  # so that no stream shares a hardware queue with a posted receive
)
if ALLOCATOR != "native":
    import vrampool

    if ALLOCATOR == "everything":
        vrampool.install("driver", everything=True)
    vrampool.install("torch", **{"limit": "192MiB", "overflow": "4GiB"} if ALLOCATOR == "paging" else {})

import torch  # noqa: E402
from torch import distributed, nn  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, values):
        return values + super().forward(values)


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(4))).cuda()


def batches(rows=ROWS):
    """As a data loader gives them: pinned, and uploaded on a stream of their own."""
    random, copier = torch.Generator().manual_seed(RANK), torch.cuda.Stream()
    while True:
        on_host = torch.randn(rows, WIDTH, generator=random).pin_memory()
        with torch.cuda.stream(copier):
            batch = on_host.to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(copier)
        batch.record_stream(torch.cuda.current_stream())
        yield batch


def loss_of(output):
    return output.square().mean()


def train(model):
    optimiser, source = torch.optim.Adam(model.parameters(), lr=1e-4), batches()
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = loss_of(model(next(source)))
        loss.backward()
        optimiser.step()
        yield loss.detach()


def ddp():
    yield from train(nn.parallel.DistributedDataParallel(make_model(), device_ids=[0]))


def fsdp2():
    model = make_model()
    for block in model:
        fully_shard(block)
    yield from train(fully_shard(model))


def post_receive(group):
    buffer = torch.empty(ROWS // MICROBATCHES, WIDTH, device="cuda")
    work = distributed.irecv(buffer, 1 - RANK, group)

    def arrival():
        work.wait()
        return buffer

    return arrival


def first_stage(model, source, forwards, backwards, posts_early):
    """No gradient comes until every output has been sent, so a wait for the posted receive is a deadlock."""
    arrival = post_receive(backwards) if posts_early else None
    outputs, sends = [], []
    for _ in range(MICROBATCHES):
        outputs.append(model(next(source)))
        sends.append(distributed.isend(outputs[-1].detach(), 1, forwards))
    loss = loss_of(outputs[0].detach())
    for send in sends:
        send.wait()
    while outputs:
        gradient = (arrival or post_receive(backwards))()
        arrival = post_receive(backwards) if posts_early and len(outputs) > 1 else None
        outputs.pop(0).backward(gradient)
    return loss


def last_stage(model, forwards, backwards, posts_early):
    arrival, inputs, losses = None, [], []
    for number in range(1, MICROBATCHES + 1):
        inputs.append((arrival or post_receive(forwards))().requires_grad_())
        arrival = post_receive(forwards) if posts_early and number < MICROBATCHES else None
        losses.append(loss_of(model(inputs[-1])))
    sends = []
    for received, loss in zip(inputs, losses, strict=True):
        loss.backward()
        sends.append(distributed.isend(received.grad, 0, backwards))
    for send in sends:
        send.wait()
    return torch.stack(losses).detach().mean()


def pipeline():
    model, source = make_model(seed=RANK), batches(ROWS // MICROBATCHES)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4)
    groups = distributed.new_group(), distributed.new_group()
    for step in range(STEPS):
        # Loading a kernel waits for a posted receive on any allocator, so the first step posts late.
        stage = (
            first_stage(model, source, *groups, step > 0)
            if RANK == 0
            else last_stage(model, *groups, step > 0)
        )
        optimiser.step()
        optimiser.zero_grad()
        yield stage
        if step == 0:  # so that the allocator has to grow behind a posted receive
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def captured_all_reduce():
    model, source = make_model(), batches()
    optimiser, batch = torch.optim.SGD(model.parameters(), lr=0.01), next(source).clone()

    def step():
        loss = loss_of(model(batch))
        loss.backward()
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad)
        optimiser.step()
        return loss.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    optimiser.zero_grad()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        loss = step()
    for _ in range(STEPS):
        batch.copy_(next(source))
        graph.replay()
        yield loss.clone()


def on_the_card():
    """This process's bytes as the driver counts them. None where it hides them, as in most containers."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    try:
        rows = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.splitlines()
    except FileNotFoundError:
        return None
    own = [row.partition(", ")[2] for row in rows if row.startswith(f"{os.getpid()},")]
    return int(own[0]) << 20 if len(own) == 1 and own[0].isdigit() else None


def with_sleeps(losses):
    with vrampool.region("training"):
        for step, loss in enumerate(losses):
            yield loss
            vrampool.sleep(*["training"][: step % 2])


def measure(way):
    torch.cuda.reset_peak_memory_stats()
    if ALLOCATOR != "native":
        vrampool.pool().reset_peaks()
    steps = with_sleeps(way()) if ALLOCATOR == "paging" else way()
    losses = torch.stack(list(steps)).tolist()  # only now, so that the host runs ahead of the card
    torch.cuda.synchronize()
    figures = {
        "way": way.__name__,
        "losses": losses,
        "live": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "card": on_the_card(),
    }
    if ALLOCATOR != "native":  # by its own books too
        stats = vrampool.stats()
        figures["pool"], figures["paged_in"] = stats.peak_reserved, stats.paged_in
        figures["others"] = {name: size for name, size in stats.by_library.items() if name != "torch"}
    return figures


def main():
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(0)
    distributed.init_process_group("nccl", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=2)
    for way in (ddp, fsdp2, pipeline, captured_all_reduce):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        print(time.strftime("%X"), way.__name__, flush=True)
        figures = measure(way)
        with open(FOLDER / f"{RANK}.jsonl", "a") as results:
            print(json.dumps(figures), file=results)
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    distributed.destroy_process_group()


main()
