"""Sleep, spill and overflow under real libraries."""

import re
import sys

from support.launching import ROOT, launch, needs, run

pytestmark = needs("torch", "cupy")


@needs("jax")
def test_training_with_every_library_gives_the_same_losses_over_ten_sleeps():
    run("""
        watch()
        import cupy, jax.numpy as jnp, numpy, torch

        from torch import nn
        model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 1)).cuda()
        compiled = torch.compile(model, mode="reduce-overhead")
        at_first = {name: value.cpu() for name, value in model.state_dict().items()}
        total = vrampool.persistent("total", lambda: numpy.zeros(2 * MIB, "f4"))

        def train(sleeps):
            model.load_state_dict(at_first), total.clear(), torch.manual_seed(0)
            optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
            shift, scale = cupy.linspace(0, 1, 256, dtype="f4"), jnp.ones(MIB)
            for step in range(30):
                if sleeps and step % 3 == 2:
                    asleep = vrampool.sleep()
                    assert (asleep.reserved, asleep.asleep > 12 * MIB) == (0, True), asleep
                    if step % 2:
                        vrampool.wake()
                # Each library gets its turn to be the first with work.
                uses = [lambda: shift.fill(step / 30), lambda: float(scale[0]), lambda: torch.ones(1).cuda()]
                uses[step // 3 % 3]()
                scale = scale * 1.01
                with total.on_device(library="cupy") as array:
                    array += shift[5]
                    offset = float(array[-1]) + float(scale[-1])
                batch = torch.randn(64, 256, device="cuda") + torch.from_dlpack(shift)
                loss = (compiled(batch) - offset).square().mean()
                loss.backward()
                optimiser.step(), optimiser.zero_grad()
                losses.append(loss.item())
            return losses

        expected, losses = train(False), train(True)
        assert losses == expected and len(set(losses)) == 30, (losses, expected)
    """)


def test_what_pytorch_keeps_for_everyone_does_not_sleep_with_a_region():
    run("""
        watch()
        import torch

        def work():
            layer, ones = torch.nn.Linear(512, 512, device="cuda"), torch.ones(512, 512, device="cuda")
            graph = torch.cuda.CUDAGraph()
            with torch.no_grad():
                assert (ones @ ones)[0, 0].item() == 512 and layer(ones).isfinite().all()
                with torch.cuda.graph(graph):
                    result = ones @ ones + 0 * layer(torch.rand_like(ones))
            graph.replay()
            assert result.eq(512).all()
            return graph, layer, ones, result

        with vrampool.region("first"):
            kept = work()
        assert vrampool.stats().by_region["first"] < 28 * MIB, "it has a workspace"
        vrampool.sleep("first")
        work()
        vrampool.wake()
        kept[-1].zero_(), kept[0].replay()
        assert kept[-1].eq(512).all()
    """)


def test_two_models_are_served_in_turn():
    output = launch(sys.executable, ROOT / "examples/two_models.py").stdout
    asleep, peak = map(int, re.findall(r"\d+", output))
    assert peak <= 1024 < asleep


def test_eight_threads_launch_while_a_ninth_sleeps_the_process():
    run("""
        watch()
        import cupy, threading, torch
        from concurrent.futures import ThreadPoolExecutor

        is_over = threading.Event()

        def work(number):
            library = [torch, cupy][number % 2]
            with torch.cuda.stream(stream := torch.cuda.Stream()), cupy.cuda.Stream.from_external(stream):
                kept = cupy.zeros(MIB, "i4") if library is cupy else torch.zeros(MIB, device="cuda").int()
                rounds = 0
                while not is_over.is_set() or rounds == 0:
                    kept, rounds = kept + library.ones_like(kept), rounds + 1
                    if rounds % 20 == 1:
                        assert int(kept.min()) == int(kept.max()) == rounds
                assert int(kept.min()) == int(kept.max()) == rounds

        with ThreadPoolExecutor(8) as threads:
            workers, sleeps = [threads.submit(work, number) for number in range(8)], 0
            try:
                while sleeps < 15 and not any(worker.done() for worker in workers):
                    sleeps += vrampool.stats().in_use >= 32 * MIB
                    vrampool.sleep(), is_over.wait(0.05)
            finally:
                is_over.set()
            [worker.result() for worker in workers]
    """)


def test_a_sleep_waits_for_a_kernel_and_gives_up_on_an_endless_one_or_a_capture():
    run("""
        watch()
        import torch
        from support import stall
        from support.endless import endless_stream

        values, graph = torch.zeros(MIB, device="cuda"), torch.cuda.CUDAGraph()
        stall(torch, torch.cuda.current_stream()), values.add_(1)
        assert vrampool.sleep().reserved == 0
        assert (values.is_pinned(), torch.cuda.memory_allocated()) == (False, 4 * MIB)
        torch.cuda.synchronize(), torch.cuda.mem_get_info(), torch.cuda.empty_cache()
        assert vrampool.stats().reserved == 0
        with endless_stream(), pytest.raises(vrampool.Error, match="still running"):
            vrampool.sleep(timeout=0.2)
        with torch.cuda.graph(graph):
            values.add_(values * 2)
            with pytest.raises(vrampool.Error, match="being captured"):
                vrampool.sleep(timeout=0)
        assert vrampool.sleep().reserved == 0
        graph.replay()
        assert values.eq(3).all()
    """)


def test_a_child_reads_a_lent_tensor_throughout():
    run("""
        watch()
        import torch, torch.multiprocessing
        from support.children import Child
        from support.pytorch import keep_tensor, sum_of_kept

        lent, own = torch.ones(2 * MIB, device="cuda"), torch.full((16 * MIB,), 2.0, device="cuda")
        with Child() as child:
            child(keep_tensor, lent)
            with pytest.warns(RuntimeWarning, match="8.00 MiB for another process"):
                stats = vrampool.sleep()
            assert stats.asleep == 64 * MIB and 8 * MIB <= stats.reserved < 64 * MIB, stats
            assert child(sum_of_kept) == 2 * MIB and vrampool.stats().asleep == 64 * MIB
            assert own.eq(2).all() and child(sum_of_kept) == lent.sum().item()
    """)


@needs("numba_cuda")
def test_closed_variables_spill_when_an_operator_needs_the_room():
    run("""
        watch(limit="256MiB")
        import numpy, torch

        libraries, values = ["torch", "cupy", "numba"], numpy.arange(16 * MIB, dtype="i4")
        variables = [vrampool.persistent(library, lambda: values) for library in libraries]
        for variable, library in zip(variables, libraries):
            with variable.on_device(library=library) as array:
                torch.as_tensor(array, device="cuda")[0] = 7
        del array
        seed = torch.ones(1, device="cuda")
        assert seed.repeat(40 * MIB)[-1].item() == 1
        assert vrampool.stats().asleep == 128 * MIB
        with variables[0].on_device("r"):
            with pytest.raises(torch.OutOfMemoryError):
                seed.repeat(50 * MIB)
            assert seed.repeat(44 * MIB)[-1].item() == 1
            assert vrampool.stats().asleep == 128 * MIB
        for variable in variables:
            with variable.on_device("r", library="torch") as array:
                assert array[0].item() == 7 and (array[1:].cpu().numpy() == values[1:]).all()
            del array
    """)


def test_libraries_and_triton_compute_in_overflow_as_on_the_card():
    run("""
        watch(limit="32MiB", overflow="1GiB")
        import cupy, torch

        with pytest.warns(RuntimeWarning, match="begun to overflow"):
            ballast = torch.ones(32 * MIB, device="cuda")
            values = torch.arange(8 * MIB, device="cuda")
            assert vrampool.stats().overflow >= 64 * MIB
        expected = torch.arange(8 * MIB)
        assert values.cpu().equal(expected) and values.flip(0).sort().values.equal(values)
        assert torch.compile(lambda x: x * 2 + 1)(values).cpu().equal(expected * 2 + 1)
        assert torch.bincount(values % 4).tolist() == [2 * MIB] * 4
        shared = cupy.from_dlpack(values)
        assert int(shared.sum()) == expected.sum().item()
        assert torch.as_tensor(shared, device="cuda").data_ptr() == values.data_ptr()
        assert cupy.cuda.runtime.pointerGetAttributes(values.data_ptr()).type == 2
        assert not cupy.zeros(MIB).any()
        ones = torch.ones(256, 256, device="cuda")
        assert (ones @ ones).eq(256).all()
    """)


@needs("torch", "cupy")
def test_a_region_follows_its_task_in_every_library():
    run("""
        import asyncio, contextlib

        watch()
        import cupy, torch

        async def make(name, pause):
            with vrampool.region(name) if name else contextlib.nullcontext():
                await asyncio.sleep(pause)
                return torch.ones(MIB, device="cuda"), cupy.ones(MIB, "f4")

        async def serve():
            return await asyncio.gather(make("cache", 0.02), make("weights", 0.03), make(None, 0.01))

        made = [*asyncio.run(serve()), (torch.ones(MIB, device="cuda"),)]
        assert vrampool.stats().by_region == {"cache": 8 * MIB, "weights": 8 * MIB}
        vrampool.sleep(discard="cache")
        assert [[float(array[-1]) for array in arrays] for arrays in made] == [[0, 0], [1, 1], [1, 1], [1]]
    """)
