"""Records sequences on a GPU: python -m benchmarks.launches.record [NAME...]"""

import ctypes
import gc
import lzma
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from .. import workloads
from ..commands import TOOLKIT, output_of
from ..oversize import programs
from .sequence import FOLDER

# Two are shortened, to keep their files small.
WORKLOADS = {
    "gpt2_varlen": workloads.gpt2_varlen,
    "resnet_multiscale": partial(workloads.resnet_multiscale, steps=8),
    "llama_generate": partial(workloads.llama_generate, requests=1),
    "lora_checkpointed": workloads.lora_checkpointed,
}


def record(name: str, recorder: Path) -> None:
    library, text = ctypes.CDLL(str(recorder)), recorder.with_name(name)
    library.start()
    allocator = torch.cuda.memory.CUDAPluggableAllocator(str(recorder), "allocate", "release")
    torch.cuda.memory.change_current_allocator(allocator)
    one_round = WORKLOADS[name] if name in WORKLOADS else programs.build(name, "no_cap", 0, 0)
    for _ in range(2 if name in WORKLOADS else 5):
        library.begin_round()
        one_round()
        gc.collect()
    torch.cuda.synchronize()
    library.save(bytes(text))
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(text.read_bytes()))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recorder, source = Path(folder) / "record.so", Path(__file__).with_suffix(".cpp")
        flags = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-I{TOOLKIT / 'include'}"]
        output_of(["c++", *flags, source, "-o", recorder])
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        for name in sys.argv[1:] or [*programs.PROGRAMS, *WORKLOADS]:
            child = multiprocessing.get_context("fork").Process(target=record, args=(name, recorder))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"{name} could not be recorded")


if __name__ == "__main__":
    main()
