"""Deep sleep under real libraries. The process must come back for whatever call is made first."""

import pytest
from support.launching import needs, run

pytestmark = needs("torch", "cupy")

START = """
import faulthandler, os, threading, warnings
from support.neighbours import command, top
faulthandler.dump_traceback_later(45, exit=True)

def is_in_deep_sleep():
    return top()[os.getpid()]["state"] == "deep sleep"

def sleep_deeply():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        vrampool.sleep(deep=True)
    seen = top()[os.getpid()]
    assert seen["state"] == "deep sleep", seen

def survives(**calls):
    expected = {name: call() for name, call in calls.items()}
    for name, call in calls.items():
        sleep_deeply()
        print(name, flush=True)
        assert call() == expected[name] and not is_in_deep_sleep(), name

if True:
"""


def test_pytorchs_calls_bring_it_back_and_looking_does_not():
    code = """
        import torch
        early = torch.arange(MIB, device="cuda")
        vrampool.install("torch")
        x, event, spare = torch.randn(256, 256, device="cuda"), torch.cuda.Event(), early + 1
        event.record(), x @ x, torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            product = x @ x
        sleep_deeply()
        del spare
        assert vrampool.stats().asleep and repr(vrampool.stats("pinned")) and vrampool.sleep(deep=True)
        assert top()[os.getpid()]["state"] == "deep sleep" and command("trim", os.getpid()).returncode == 0
        assert top()[os.getpid()]["outside"] == 0 and is_in_deep_sleep()
        survives(
            query=event.query,
            synchronize=torch.cuda.synchronize,
            graph=lambda: graph.replay() or product.sum().item(),
            early=lambda: early.sum().item(),
            convolution=lambda: torch.conv2d(x[None], x[None, None, :3, :3]).sum().item(),
            pinning=lambda: torch.ones(MIB).pin_memory().cuda().sum().item(),
        )
    """
    run(START + code)


def test_so_do_those_of_nvidias_libraries_and_of_other_threads():
    code = """
        import ctypes, concurrent.futures, cupy, pynvml
        from cupy_backends.cuda.libs import cublas
        vrampool.install("cupy")
        x, one, total = cupy.ones(1024, "f4"), ctypes.c_float(1), ctypes.c_float()
        handle, plan = cublas.create(), cupy.cuda.cufft.Plan1d(512, cupy.cuda.cufft.CUFFT_C2C, 1)
        waves, stream = cupy.ones(512, "c8"), cupy.cuda.Stream()
        out = cupy.empty_like(waves)
        pynvml.nvmlInit()
        survives(
            cublas=lambda: cublas.sasum(handle, 1024, x.data.ptr, 1, ctypes.addressof(total)) or total.value,
            cublas_stream=lambda: cublas.setStream(handle, stream.ptr) or float(x.sum()),
            cublas_start=lambda: cublas.destroy(cublas.create()),
            cufft=lambda: plan.fft(waves, out, -1) or complex(out[0]),
            nvml=lambda: pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)),
            nvml_start=lambda: pynvml.nvmlInit() or pynvml.nvmlShutdown(),
            thread=lambda: concurrent.futures.ThreadPoolExecutor().submit(lambda: float(x.sum())).result(),
        )
        sleep_deeply()  # and so it exits
    """
    run(START + code)


def test_what_kernels_keep_beside_the_pool_comes_back():
    code = '''
        import cupy, numpy
        vrampool.install("cupy")
        module = cupy.RawModule(code="""
            __constant__ int depth;
            __device__ int calls;
            __device__ __noinline__ int down(int n) {
                volatile int own[8] = {n};
                return n ? own[0] + down(n - 1) : 0;
            }
            __device__ int (*table[])(int) = {down};
            extern "C" __global__ void run(int* out, int* scratch) {
                int* on_heap = new int(table[*scratch](depth));
                *out = *on_heap + ++calls;
                delete on_heap;
            }""")
        cupy.cuda.runtime.deviceSetLimit(cupy.cuda.runtime.cudaLimitStackSize, 8192)
        module.get_global("depth").copy_from_host(numpy.int32([10]).ctypes.data, 4)
        out, scratch = cupy.zeros(1, "i4"), cupy.cuda.runtime.mallocAsync(4, 0)
        cupy.cuda.runtime.memset(scratch, 0, 4)
        for calls in (1, 2):
            module.get_function("run")((1,), (1,), (out, numpy.uintp(scratch)))
            assert int(out[0]) == 55 + calls
            sleep_deeply()
    '''
    run(START + code)


def test_threads_that_never_stop_calling_are_kept_out_of_the_driver():
    code = """
        import cupy, time
        vrampool.install("cupy")
        x, event, stop, counts = cupy.zeros(MIB, "i4"), cupy.cuda.Event(), [], []
        def poll():
            while not stop:
                event.done, time.sleep(0.0001)
        def work():
            while not stop:
                counts.append(cupy.add(x, 1, out=x) is x), time.sleep(0.7)
        threads = [threading.Thread(target=each) for each in (poll, poll, work)]
        [thread.start() for thread in threads]
        for _ in range(4):
            vrampool.sleep(deep=True)
        stop.append(True), [thread.join() for thread in threads]
        assert int(x.min()) == int(x.max()) == len(counts)
    """
    run(START + code)


def test_regions_overflow_and_a_swap_file_come_back(tmp_path):
    code = """
        import torch
        vrampool.install("torch", limit="1GiB", overflow="1GiB")
        with vrampool.region("part"):
            part = torch.arange(16 * MIB, device="cuda")
        vrampool.sleep("part")
        pieces = [torch.full((32 * MIB,), index, device="cuda") for index in range(5)]
        assert vrampool.stats().overflow
        sleep_deeply()
        assert vrampool.stats("pinned").in_use < GIB
        assert [piece.unique().item() for piece in pieces] == [0, 1, 2, 3, 4]
        assert vrampool.stats().asleep_by_region == {"part": 128 * MIB}
        assert part.sum().item() == 8 * MIB * (16 * MIB - 1)
    """
    run(START + code, VRAMPOOL_SWAP_DIR=tmp_path, VRAMPOOL_PINNED_LIMIT="1GiB")


def test_long_kernels_run_on_afterwards_beside_another_process():
    code = """
        import subprocess, sys, torch
        spin = "import torch; torch.cuda._sleep(int(12e9)); print(flush=True); torch.cuda.synchronize()"
        vrampool.install("cupy")  # so that PyTorch maps pages of its own
        x = torch.ones(MIB, device="cuda")
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as other:
            vrampool.pool().allocate(1)
            sleep_deeply()
            other.stdout.readline()
            torch.cuda._sleep(int(1e9))
            assert x.sum().item() == MIB
    """
    run(START + code, PYTORCH_ALLOC_CONF="expandable_segments:True")


@needs("jax")
def test_jax_sleeps_deeply_and_knows_its_limit():
    code = """
        vrampool.install("jax", limit="2GiB")
        import jax
        x = jax.numpy.ones((512, 512))
        assert jax.devices()[0].memory_stats()["bytes_limit"] == 2 * GIB
        survives(product=lambda: float((x @ x).sum()))
    """
    run(START + code)


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ("cupy.cuda.runtime.ipcGetMemHandle(cupy.cuda.runtime.malloc(MIB))", "shared GPU memory"),
        pytest.param("kept = cupy.cuda.malloc_managed(MIB)", "managed memory", marks=pytest.mark.alone),
    ],
    ids=["shares", "managed"],
)
def test_one_that_the_driver_could_not_restore_keeps_its_context(action, reason):
    code = f"""
        import cupy
        vrampool.install("cupy")
        x = cupy.arange(MIB)
        {action}
        with pytest.warns(RuntimeWarning, match="the context stays on the card: .*{reason}"):
            assert vrampool.sleep(deep=True).reserved == 0
        assert int(x.sum()) == MIB * (MIB - 1) // 2
    """
    run(START + code)
