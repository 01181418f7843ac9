"""launch_counts.py FOLDER: every library launches before install(), and again under the profiler after it."""

import ctypes
import json
import os
import sys
import time

os.environ.update(
    # The profiler counts a graph's kernels, and the watch its launch.
    XLA_FLAGS="--xla_gpu_enable_command_buffer=",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
)

import cupy
import jax.numpy as jnp
import numpy
import torch
import triton
import triton.language as tl
from torch import distributed
from torch.profiler import DeviceType, ProfilerActivity, profile

import vrampool
from benchmarks.watched.driver_calls import EMPTY_KERNEL, made_by, require_success
from vrampool import _core

numpy.row_stack = numpy.vstack  # which Numba still asks for

from numba import cuda  # noqa: E402


@triton.jit
def triton_add(values):
    tl.store(values, tl.load(values) + 1)


@cuda.jit
def numba_add(values):
    values[0] += 1


def send_to_self():
    operations = [(distributed.isend, matrix), (distributed.irecv, received)]
    for work in distributed.batch_isend_irecv([distributed.P2POp(call, x, 0) for call, x in operations]):
        work.wait()


distributed.init_process_group("nccl", init_method=f"file://{sys.argv[1]}/store", rank=0, world_size=1)
matrix, received = torch.rand(256, 256, device="cuda"), torch.empty(256, 256, device="cuda")
convolution = torch.nn.Conv2d(8, 8, 3).cuda()
in_cupy, in_jax, in_numba = cupy.ones(1000), jnp.ones(1000), cuda.to_device(numpy.zeros(1))
driver = ctypes.CDLL("libcuda.so.1")
launch = driver.cuLaunchKernel  # which keeps the address on the heap
kernel = made_by(driver.cuModuleGetFunction, made_by(driver.cuModuleLoadData, EMPTY_KERNEL), b"nothing")

WORK = {
    "PyTorch": lambda: (matrix.cos() + 1).sum(),
    "cuBLAS": lambda: matrix @ matrix,
    "cuDNN": lambda: convolution(matrix.view(8, 8, 32, 32)),
    "cuFFT": lambda: torch.fft.fft2(matrix),
    "cuSOLVER": lambda: torch.linalg.qr(matrix),
    "CuPy": lambda: (in_cupy * 2).sum(),
    "JAX": lambda: jnp.cos(in_jax).sum().block_until_ready(),
    "Numba": lambda: numba_add[1, 1](in_numba),
    "Triton": lambda: triton_add[(1,)](matrix),
    "NCCL": send_to_self,
    "ctypes": lambda: require_success(launch(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)),
}
for work in WORK.values():
    work()
torch.cuda.synchronize()

began = time.perf_counter()
vrampool.install("driver")
print(f"the late install() took {time.perf_counter() - began:.4f} s")

counts = {}
for library, work in WORK.items():
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        before = _core.launches_seen()
        for _ in range(5):
            work()
        torch.cuda.synchronize()
        watched = _core.launches_seen() - before
    on_device = [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]
    counts[library] = watched, sum(not name.startswith(("Memcpy", "Memset", "nccl:")) for name in on_device)
distributed.destroy_process_group()
print(json.dumps(counts))
