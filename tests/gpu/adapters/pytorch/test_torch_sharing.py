"""Tensors sent between processes. No receiver calls install() unless its test says so."""

import itertools
import json
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
from support import GIB, MIB, stall
from support.children import Child, drop, eventually, held

import vrampool


def start_cuda():
    import torch

    torch.ones(1, device="cuda").sum().item()


@pytest.fixture
def child(torch):
    if torch is None:  # in the process that only starts the test's own
        yield None
        return
    with Child() as started:
        started(start_cuda)
        yield started


def keep(name, *tensors):
    held[name] = tensors
    return sums(name)


def sums(name):
    return [tensor.sum().item() for tensor in held[name]]


def describe_and_double(name):
    import torch

    tensors = held[name]
    tensors[0].mul_(2)
    torch.cuda.synchronize()
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return [(type(t).__name__, t.requires_grad, storages.index(t.untyped_storage()._cdata)) for t in tensors]


def rebuild(name, arguments):
    from torch.multiprocessing import reductions

    return keep(name, reductions.rebuild_cuda_tensor(*arguments[:6], 0, *arguments[7:]))


def await_empty():
    eventually(lambda: vrampool.free_unused().reserved == 0)


@pytest.mark.parametrize(
    "mapping",
    [pytest.param(m, marks=pytest.mark.new_process(VRAMPOOL_MAPPING=m)) for m in ("pages", "slabs")],
)
def test_a_childs_tensors_stay_valid_after_the_parent_drops_them_and_trims(torch, child, mapping):
    spacers = [torch.empty(25 * MIB, device="cuda") for _ in range(6)][::2]
    stitched = torch.zeros(72 * MIB, dtype=torch.int32, device="cuda")
    neighbour, small = torch.ones(100, device="cuda"), torch.nn.Parameter(torch.ones(10, device="cuda"))
    conjugated = torch.full((2,), 1j, device="cuda").conj()
    stall(torch, torch.cuda.current_stream())
    stitched.fill_(1)
    sent = stitched[-1000::2], stitched, small, torch.ones(3), torch.empty(0, device="cuda"), conjugated
    assert child(keep, "all", *sent) == [500, 72 * MIB, 10, 3, 0, -2j]
    kinds = [("Tensor", False, 0), ("Tensor", False, 0), ("Parameter", True, 2), ("Tensor", False, 3)]
    assert child(describe_and_double, "all")[:4] == kinds
    assert stitched.sum().item() == 72 * MIB + 500

    del sent, spacers, stitched, small, neighbour, conjugated
    assert vrampool.free_unused().pending > 288 * MIB
    torch.full((200 * MIB,), 7, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    assert child(sums, "all") == [1000, 72 * MIB + 500, 10, 3, 0, -2j]
    child(drop)
    await_empty()
    assert child(keep, "later", torch.full((80 * MIB,), 2, dtype=torch.int32, device="cuda")) == [160 * MIB]


def keep_last_elements(*tensors):
    return keep("all", *(tensor[-1:] for tensor in tensors))


@pytest.mark.alone
def test_the_card_gets_back_the_pages_that_a_receiver_has_kept_mapped(torch, child):
    assert child(keep_last_elements, torch.ones(1, device="cuda")) == [1]
    child(drop)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    for value, sizes in enumerate([[5 * GIB], [86 * MIB, 32 * MIB, 8192] * 20, [3 * MIB] * 300]):
        tensors = [torch.full((size // 4,), float(value), device="cuda") for size in sizes]
        for _ in range(2):
            assert child(keep_last_elements, *tensors) == [value] * len(sizes)
            child(drop)
        del tensors
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] > free - 64 * MIB


def test_the_arguments_are_rebuilt_twice_in_several_receivers_and_at_home(torch, child):
    reductions = torch.multiprocessing.reductions
    tensor = torch.ones(3 * MIB, device="cuda")[MIB:]
    function, arguments = reductions.reduce_tensor(tensor)
    assert function is reductions.rebuild_cuda_tensor
    arguments = (*arguments[:6], "a device's UUID", *arguments[7:])
    with Child() as other:
        for receiver in (child, child, other):
            assert receiver(rebuild, "it", arguments) == [2 * MIB]
            receiver(drop)
        assert child(rebuild, "it", arguments) == child(rebuild, "again", arguments) == [2 * MIB]
    assert rebuild("at home", arguments) == [2 * MIB]
    assert held["at home"][0].data_ptr() == tensor.data_ptr()

    stall(torch, torch.cuda.current_stream())
    tensor.fill_(2)
    assert child(keep, "while it is open", tensor) == [4 * MIB]
    del tensor
    drop()
    child(drop)
    await_empty()
    with pytest.raises(RuntimeError, match="freed it since"):
        child(rebuild, "it", arguments)


def open_from_json(text):
    import torch

    vrampool.install("torch")
    fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in json.loads(text)]
    return keep("it", torch.empty(0, device="cuda").set_(torch.UntypedStorage._new_shared_cuda(*fields)))


def test_a_storage_travels_as_json_to_a_receiver_that_has_installed(torch):
    tensor = torch.ones(1000, device="cuda")
    with Child() as child:
        assert child(
            open_from_json, json.dumps(tensor.untyped_storage()._share_cuda_(), default=bytes.hex)
        ) == [1000]


def test_a_tensor_in_a_private_pool_is_not_reused_under_its_receiver(torch, child):
    pool = torch.cuda.MemPool()
    for count, is_resized in itertools.product((100, 5 * MIB), (False, True)):  # in a segment, and all of one
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(count, device="cuda")
        address = tensor.data_ptr()
        assert child(keep, "it", tensor) == [count]
        if is_resized:
            tensor.untyped_storage().resize_(0)
        del tensor
        with torch.cuda.use_mem_pool(pool):
            assert torch.zeros(count, device="cuda").data_ptr() != address
        torch.cuda.synchronize()
        assert child(sums, "it") == [count]
        child(drop)
        eventually(lambda: torch.cuda.ipc_collect() or torch.cuda.memory_allocated() == 0)

    graph, source = torch.cuda.CUDAGraph(), torch.zeros(1000, device="cuda")
    with torch.cuda.graph(graph):
        output = source + 1
    graph.replay()
    assert child(keep, "output", output) == [1000]
    source.fill_(1)
    graph.replay()
    del graph, output
    torch.cuda.empty_cache()
    torch.zeros(MIB, device="cuda")
    torch.cuda.synchronize()
    assert child(sums, "output") == [2000]


@pytest.mark.new_process
def test_tensors_from_before_and_after_a_late_install_travel_together():
    import torch

    with Child() as child:
        earlier = torch.ones(1000, device="cuda")
        vrampool.install("torch")
        assert child(keep, "both", earlier, earlier * 2) == [1000, 2000]
        child(drop)


def keep_a_stream_busy():
    import torch

    held["busy"] = torch.cuda.Stream()
    stall(torch, held["busy"], 3)


def is_still_busy():
    return not held["busy"].query()


def test_neither_side_waits_on_the_host_for_a_busy_stream(torch, child):
    assert child(keep, "kept", torch.ones(8, device="cuda")) == [8]
    child(keep_a_stream_busy)
    for value in range(4):
        assert child(keep, "it", torch.full((8,), value, device="cuda").float()) == [8 * value]
    assert child(is_still_busy)

    tensors = [torch.zeros(8, device="cuda") for _ in range(1100)]  # more than there are shared events
    torch._foreach_add_(tensors, 1)
    stall(torch, torch.cuda.current_stream(), 3)
    torch._foreach_add_(tensors, 1)
    child(keep_unread, tensors[0])
    assert not torch.cuda.current_stream().query()
    assert child(keep, "many", *reversed(tensors)) == [16] * len(tensors)
    assert child(sums, "unread") == [16]


def read_late_and_drop(seconds):
    import torch

    side, (tensor,) = torch.cuda.Stream(), held.pop("unread")
    copy = tensor + 0  # loading a kernel would wait for the device
    torch.cuda.synchronize()
    stall(torch, side, seconds)
    with torch.cuda.stream(side):
        torch.add(tensor, 0, out=copy)
    held["copy"] = (copy,)


def greatest_copied():
    import torch

    torch.cuda.synchronize()
    return held["copy"][0].max().item()


def test_a_drop_outlasts_the_reads_on_any_stream_whatever_else_is_kept(torch, child):
    assert child(keep, "kept", torch.ones(8, device="cuda")) == [8]
    for size, seconds in [(4096, 0.5), (4 * MIB, 2), (64 * MIB, 0.5), (64 * MIB, 12)]:
        child(keep_unread, tensor := torch.ones(size // 4, device="cuda"))
        child(read_late_and_drop, seconds)
        tensor.fill_(2)
        torch.cuda.synchronize()
        assert child(greatest_copied) == 1, (size, seconds)


def keep_unread(tensor):
    held["unread"] = (tensor,)


def send_one():
    import torch

    vrampool.install("torch")
    held["sent"] = torch.ones(8, device="cuda")
    return bytes(ForkingPickler.dumps(held["sent"]))


def test_what_is_open_outlives_its_sender_and_the_rest_names_it(torch):
    with Child() as sender:
        first, second = sender(send_one), sender(send_one)
        tensor = pickle.loads(first)
        with pytest.raises(RuntimeError, match="received from another process"):
            ForkingPickler.dumps(tensor)
    with pytest.raises(RuntimeError, match="its sender has exited"):
        pickle.loads(second)
    assert tensor.sum().item() == 8
