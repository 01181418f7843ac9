"""Memory that is off the card is safe for every library to touch."""

import json
import sys
from pathlib import Path

import pytest
from support.launching import launch, needs, run

pytestmark = needs("torch", "cupy")
ADD_THROUGH_A_TABLE = """extern "C" __global__ void add(float** table, long count) {
    for (long at = threadIdx.x; at < count; at += blockDim.x) table[blockIdx.x][at] += 1;
}"""


@needs("jax", "numba_cuda")
@pytest.mark.parametrize("discards", [False, True])
def test_each_librarys_work_brings_back_the_block_that_it_names(discards):
    run(f"""
        watch()
        import cupy, jax.numpy as jnp, numpy, torch
        numpy.row_stack = numpy.vstack
        from numba import cuda

        @cuda.jit
        def first(values, result):
            result[0] = values[0]

        def by_numba(values):
            first[1, 1](cuda.as_cuda_array(values), result := cuda.device_array(1, "f4"))
            return result.copy_to_host()[0]

        def by_graph(values):
            static[0].replay()
            return static[1].item()

        column, compiled = torch.ones(2048, 16, device="cuda"), torch.compile(lambda x: (x * x).amax())
        uses = {{
            "PyTorch": lambda x: x.max().item(),
            "a list of tensors": lambda x: torch._foreach_norm([x], float("inf"))[0].item(),
            "cuBLAS": lambda x: (x.view(2048, 2048) @ column)[0, 0].item() / 2048,
            "cuDNN": lambda x: torch.conv2d(x.view(1, 16, 512, 512), filters).max().item() / 144,
            "cuFFT": lambda x: torch.fft.fft(torch.view_as_complex(x.view(-1, 2)))[0].real.item() / (2 * MIB),
            "Triton": lambda x: compiled(x).item(),
            "CuPy": lambda x: float(cupy.from_dlpack(x).max()),
            "JAX": lambda x: float(jnp.from_dlpack(x).max()),
            "Numba": by_numba,
            "a copy": lambda x: x.cpu()[-1].item(),
            "a copy of rows": lambda x: (
                cupy.cuda.runtime.memcpy2D(host.ctypes.data, 4, x.data_ptr(), 8, 4, 1, 2) or host[0]),
            "a graph": by_graph,
        }}
        host, filters = numpy.zeros(1, "f4"), torch.ones(8, 16, 3, 3, device="cuda")
        with vrampool.region("weights"):
            blocks = {{name: torch.ones(4 * MIB, device="cuda") for name in uses}}
        static = [torch.cuda.CUDAGraph()]
        blocks["a graph"].max()
        with torch.cuda.graph(static[0]):
            static.append(blocks["a graph"].max())
        for name, use in uses.items():
            assert use(blocks[name]) == pytest.approx(1, 1e-3), name
        for name, use in uses.items():
            asleep = vrampool.sleep("weights", discard=["weights"] * {discards}).asleep
            assert use(blocks[name]) == pytest.approx({1 - discards}, 1e-3), name
            woken = (asleep - vrampool.stats().asleep) / (16 * MIB)
            assert 1 <= woken <= 3, (name, woken)
    """)


def test_hidden_pointers_reach_a_region_that_sleeps_and_blocks_in_overflow():
    run(f"""
        watch(limit="256MiB", overflow="1GiB")
        import cupy, torch

        with vrampool.region("weights"):
            arrays = [torch.zeros(4 * MIB, device="cuda") for _ in range(4)]
        arrays += [torch.zeros(4 * MIB, device="cuda") for _ in range(24)]
        add = cupy.RawKernel({ADD_THROUGH_A_TABLE!r}, "add")
        table = cupy.array([array.data_ptr() for array in arrays], "u8")
        for _ in range(3):
            vrampool.sleep("weights"), add((len(arrays),), (1024,), (table, 4 * MIB))
            assert vrampool.stats().asleep == 64 * MIB
            for array in arrays:
                array += 1
        assert all(array.eq(6).all() for array in arrays) and vrampool.stats().paged_in > 512 * MIB
    """)


def test_a_model_that_sleeps_takes_its_gradients_along_and_can_be_saved():
    run("""
        watch()
        import io, torch
        from concurrent.futures import ThreadPoolExecutor

        def train(layer, steps):
            for _ in range(steps):
                layer.zero_grad(), layer(torch.ones(8, 2048, device="cuda")).sum().backward()
            return layer

        with ThreadPoolExecutor() as threads:
            beside = threads.submit(train, torch.nn.Linear(2048, 2048, bias=False).cuda(), 200)
            with vrampool.region("training"):
                model = train(torch.nn.Linear(2048, 8192, bias=False).cuda(), 200)
        expected, file = model.weight.cpu(), io.BytesIO()
        assert vrampool.sleep("training").asleep == 128 * MIB
        torch.save(model.state_dict(), file), file.seek(0)
        assert torch.load(file, map_location="cpu")["weight"].equal(expected)
        vrampool.sleep("training", discard="training")
        assert not model.weight.grad.any() and beside.result().weight.grad.eq(8).all()
    """)


@pytest.mark.parametrize("everything", [False, True])
def test_plans_and_workspaces_that_were_made_in_a_discarded_region_still_work(everything):
    run(f"""
        watch(everything={everything})
        import cupy, numpy, torch

        signal = numpy.random.default_rng(0).random(3 * 5 * 7 * 11 * 4099).astype("c8")
        square = numpy.random.default_rng(1).random((1031, 1031)).astype("c8")
        network = torch.nn.LSTM(64, 64, 2, dropout=0.5).cuda()

        def work():
            for values in (signal, square):
                expected = numpy.fft.fftn(values)
                by_torch = torch.fft.fftn(torch.tensor(values).cuda()).cpu()
                for result in (cupy.fft.fftn(cupy.array(values)).get(), by_torch):
                    assert abs(numpy.asarray(result) - expected).max() < 1e-4 * abs(expected).max()
            matrix = torch.eye(512, device="cuda") * 2
            assert torch.linalg.inv(matrix @ matrix)[5, 5].item() == 0.25
            outputs = network(torch.ones(4, 256, 64, device="cuda"))[0][-1]
            assert len(outputs.unique(dim=0)) > 250, "dropout is not random"

        with vrampool.region("first"):
            work()
        assert vrampool.sleep("first", discard="first").asleep > 0
        work()
    """)


def test_a_graphs_temporaries_sleep_with_its_region_and_come_back():
    run("""
        watch()
        import cupy

        values, stream = cupy.ones(8 * MIB, "f4"), cupy.cuda.Stream(non_blocking=True)
        cupy.add(values * 2, 1, out=values), cupy.cuda.Device().synchronize()
        with vrampool.region("model"), stream:
            stream.begin_capture()
            cupy.add(values * 2, 1, out=values)
            graph = stream.end_capture()
        vrampool.free_unused()
        assert vrampool.sleep("model").reserved == 32 * MIB
        graph.launch(stream), stream.synchronize()
        assert vrampool.stats().reserved == 64 * MIB and (values == 7).all()
    """)


def test_paging_never_waits_for_an_endless_kernel_and_resumes_after_it():
    run("""
        watch(limit="256MiB", overflow="1GiB")
        import torch
        from support.endless import endless_stream

        arrays = [torch.zeros(8 * MIB, device="cuda") for _ in range(12)]
        arrays[-1].add_(0)[0].item()
        with endless_stream():
            moved = vrampool.stats().paged_in
            arrays += [torch.zeros(8 * MIB, device="cuda") for _ in range(4)]
            assert all(array.add_(1)[-1].item() == 1 for array in arrays)
            assert vrampool.stats().paged_in == moved
        del arrays[4:]
        assert all(array.add_(1)[-1].item() == 2 for array in arrays)
        assert vrampool.free_unused().overflow == 0
    """)


def test_a_region_that_a_child_had_open_sleeps_once_that_lets_go():
    run("""
        watch()
        import torch, torch.multiprocessing
        from support.children import Child, drop
        from support.pytorch import keep_tensor, sum_of_kept

        with vrampool.region("weights"):
            weights = torch.ones(16 * MIB, device="cuda")
        vrampool.sleep("weights")
        with Child() as child:
            child(keep_tensor, weights)
            with pytest.warns(RuntimeWarning, match="64.00 MiB for another process"):
                assert vrampool.sleep("weights").asleep == 0
            assert child(sum_of_kept) == 16 * MIB
            child(drop, "tensor")
            assert vrampool.sleep("weights").asleep == 64 * MIB
    """)


def test_two_thousand_adapters_are_served_under_a_limit():
    run("""
        watch(limit="512MiB")
        import random, torch

        adapters = []
        for number in range(2000):
            with vrampool.region(str(number)):
                adapters.append(torch.full((128 if number % 2 else MIB // 4,), float(number), device="cuda"))
            if number % 250 == 249:
                vrampool.sleep(*map(str, range(number + 1)))
        assert vrampool.stats().reserved < 16 * MIB
        for number in random.Random(0).sample(range(2000), 200):
            assert adapters[number].mean().item() == number
            vrampool.sleep(str(number))
    """)


@needs("jax", "numba_cuda")
def test_threads_at_twice_the_limit_see_no_wrong_word():
    findings = json.loads(launch(sys.executable, Path(__file__).with_name("soak.py"), 10, 2).stdout)
    assert findings["wrong_words"] == 0
    assert min(*findings["steps"].values(), findings["paged_in_gib"]) > 0
