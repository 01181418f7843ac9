"""`vrampool run` and `vrampool doctor` on a real GPU."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

STEP = Path(__file__).with_name("ddp_step.py")


def python(*arguments):
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "COLUMNS": "400"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_ddp_under_torchrun_gives_the_same_loss(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"plain": one.getsockname()[1], "pooled": other.getsockname()[1]}

    def train(name, *prefix):
        meeting = ["--master-addr=127.0.0.1", f"--master-port={ports[name]}"]
        return python(
            *prefix, "-m", "torch.distributed.run", "--nproc-per-node=1", *meeting, STEP, tmp_path / name
        )

    with ThreadPoolExecutor() as threads:
        plain = threads.submit(train, "plain")
        pooled = train("pooled", "-m", "vrampool", "run")
        plain.result()

    expected, losses = (json.loads((tmp_path / name).read_text()) for name in ports)
    assert losses == pytest.approx(expected, rel=1e-6)
    assert losses[-1] < losses[0]
    assert re.search(r"ddp_step.py \(rank 0\) +device 0 .* torch \d", pooled.stderr), pooled.stderr


@pytest.mark.parametrize(
    ("library", "making"),
    [
        ("torch", "import torch; kept = torch.ones(1 << 22, device='cuda')"),
        ("cupy", "import cupy; kept = cupy.ones(1 << 22, 'f')"),
        ("jax", "import jax.numpy; kept = jax.numpy.ones(1 << 22)"),
        ("numba", "from numba import cuda; kept = cuda.device_array(1 << 22, 'f')"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_child_joins_the_pool_as_it_imports_its_library(library, making):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    child = f"{making}; import vrampool; print(vrampool.stats().by_library[{library!r}])"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    assert int(python("-m", "vrampool", "run", sys.executable, "-c", parent).stdout) >= 16 << 20


def test_run_leaves_cuda_uninitialised(tmp_path):
    script = tmp_path / "ask.py"
    script.write_text(
        "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuDeviceGetCount((ctypes.c_int * 1)()))"
    )
    not_initialised = 3
    assert int(python("-m", "vrampool", "run", "--limit", "50%", script).stdout) == not_initialised


def test_doctor_finds_the_gpu_and_pools_the_libraries():
    output = python("-m", "vrampool", "doctor").stdout
    for row in (
        r"Driver +CUDA \d+\.\d",
        r"Device 0 +NVIDIA .*GiB",
        r"torch \S+ +pooled",
        r"cupy \S+ +pooled",
    ):
        assert re.search(f"^{row}", output, re.MULTILINE), output


def test_the_table_has_pytorchs_peak_though_the_program_has_asked_for_its_figures(tmp_path):
    (script := tmp_path / "asks.py").write_text(
        "import torch; torch.empty(1 << 28, device='cuda'); torch.cuda.memory_allocated()"
    )
    assert "torch 1.00 GiB" in python("-m", "vrampool", "run", script).stderr
