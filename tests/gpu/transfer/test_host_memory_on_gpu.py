"""Pinned and managed memory under real kernels and real libraries."""

import itertools
import warnings

import numpy
import pytest
from support import MIB, stall
from support.suites.host import *  # noqa: F403

import vrampool

COUNT = 'extern "C" __global__ void count(int* out) { out[threadIdx.x] = threadIdx.x + 1; }'


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_a_kernel_writes_one_to_five_and_the_host_reads_them_with_no_copy(cupy, kind):
    buffer = vrampool.pool(kind).allocate(20)
    cupy.RawKernel(COUNT, "count")((1,), (5,), (numpy.uint64(buffer.device_ptr),))
    cupy.cuda.Device().synchronize()
    assert memoryview(buffer).cast("i").tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_each_library_gets_a_view_with_no_copy(torch, cupy, kind):
    array = vrampool.empty((3, 4), "float32", kind=kind)
    array[...] = 0
    vrampool.device_view(array[0], "cupy")[...] = 1
    (tensor := vrampool.device_view(array[1, ::2], "torch")).fill_(2)
    vrampool.device_view(array[2], "numba").copy_to_device(numpy.full(4, 3, "float32"))
    cupy.asarray(vrampool.device_view(array[:, 3]))[...] += 4
    torch.cuda.synchronize()
    assert array.tolist() == [[1, 1, 1, 5], [2, 0, 2, 4], [3, 3, 3, 7]]
    del array
    assert (tensor.is_cuda, tensor.sum().item(), vrampool.pool(kind).stats().by_library["python"]) == (
        True,
        4,
        512,
    )


def test_both_libraries_pin_through_the_pool(torch, cupy):
    pinned = vrampool.pool("pinned")
    tensor, memory = (
        torch.ones(33 * MIB, dtype=torch.uint8).pin_memory(),
        cupy.cuda.alloc_pinned_memory(17 * MIB),
    )
    assert (tensor.is_pinned(), len(memoryview(memory))) == (True, 17 * MIB)
    assert pinned.stats().by_library == {"torch": 33 * MIB, "cupy": 17 * MIB}
    assert tensor.cuda(non_blocking=True).sum().item() == 33 * MIB
    assert torch.cuda.host_memory_stats()["active_bytes.current"] == 33 * MIB
    del tensor, memory
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert pinned.reserved == 0

    data = torch.utils.data.TensorDataset(torch.arange(64.0).pin_memory())
    loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2, pin_memory=True)
    assert sum(batch.cuda(non_blocking=True).sum().item() for (batch,) in loader) == 2016


@pytest.mark.parametrize("uploader", ["vrampool", "torch", "cupy"])
def test_uploads_on_a_slow_stream_keep_to_the_pinned_limit(torch, cupy, uploader):
    def with_vrampool(number):
        array = vrampool.empty(32 * MIB, "uint8", kind="pinned")
        array[-MIB:] = number
        vrampool.copy(tensor := torch.empty(32 * MIB, dtype=torch.uint8, device="cuda"), array, stream=slow)
        return tensor

    def with_torch(number):
        tensor = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=True)
        tensor[-MIB:] = number
        return tensor.cuda(non_blocking=True)

    def with_cupy(number):
        pageable[-MIB:] = number
        return torch.from_dlpack(cupy.asarray(pageable))

    upload = {"vrampool": with_vrampool, "torch": with_torch, "cupy": with_cupy}[uploader]
    slow, seen, pageable = torch.cuda.Stream(), [], numpy.zeros(32 * MIB, "uint8")
    vrampool.pool("pinned").limit = "128MiB"
    with torch.cuda.stream(slow), cupy.cuda.Stream.from_external(slow), warnings.catch_warnings():
        warnings.simplefilter("error")
        for number in range(200):
            stall(torch, slow, 0.005)
            seen.append(upload(number)[-MIB:].max())
        assert torch.stack(seen).tolist() == list(range(200))
    assert 64 * MIB <= vrampool.stats("pinned").peak_reserved <= 128 * MIB


def test_a_graph_keeps_the_pinned_block_that_it_reads(torch):
    graph, result = torch.cuda.CUDAGraph(), torch.zeros(MIB, device="cuda")
    with torch.cuda.graph(graph):
        result.copy_(torch.full((MIB,), 3.0, pin_memory=True), non_blocking=True)
    vrampool.free_unused()
    newcomers = [torch.full((MIB,), 7.0, pin_memory=True) for _ in range(4)]
    graph.replay()
    assert (result.max().item(), len(newcomers)) == (3, 4)


def test_copy_takes_any_librarys_arrays(torch, cupy):
    from numba import cuda

    source, back = numpy.arange(6 * MIB, dtype="float32"), torch.zeros(6 * MIB)
    chain = [
        source,
        cupy.empty(6 * MIB, "float32"),
        torch.empty(6 * MIB, device="cuda"),
        cuda.device_array_like(source),
        back,
    ]
    stream = cupy.cuda.Stream(non_blocking=True)
    for origin, destination in itertools.pairwise(chain):
        vrampool.copy(destination, origin, stream=stream)
    assert numpy.array_equal(back.numpy(), source)


def test_tensors_with_no_memory_of_their_own_are_refused(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    ones, buffer = torch.ones(4, device="cuda"), vrampool.pool().allocate(16)
    nested = torch.nested.nested_tensor([ones[:2], ones[2:]])
    for tensor in (TwoTensor(ones, ones), torch._efficientzerotensor(4, device="cuda"), nested):
        with pytest.raises(vrampool.Error, match=r"no memory of its own|nested"):
            vrampool.copy(buffer, tensor)


@pytest.mark.parametrize("size", [64 << 10, 32 << 20])
def test_an_upload_follows_a_slow_download_to_the_arrays_pinned_middle(torch, size):
    stream, array = torch.cuda.Stream(), numpy.zeros(size, "uint8")
    middle = array[size // 4 : size // 2]
    fives, result = (
        torch.full([middle.size], 5, dtype=torch.uint8, device="cuda"),
        vrampool.pool().allocate(size),
    )
    torch.cuda.synchronize()
    with vrampool.pin(middle):
        stall(torch, stream)
        vrampool.copy(middle, fives, stream=stream)
        vrampool.copy(result, array, stream=stream)
    assert result.read() == array.tobytes()
    assert array.sum() == 5 * middle.size
