"""PyTorch: loads the allocator subclass, which is compiled for the installed version."""

import ctypes
import functools
import os

import torch

from vrampool import _core
from vrampool._adapters import require_version
from vrampool._adapters.torch import build, sharing
from vrampool._base.errors import Error
from vrampool._pool import stats

_load = functools.cache(build.load)
_is_swapped = False


def check() -> None:
    require_version("PyTorch", torch.__version__, (2, 11), (2, 14))
    if torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} is built without CUDA")
    if torch.cuda.is_initialized():
        raise Error("PyTorch has initialised CUDA already: call install() before its first use of the GPU")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Error(f"the program gave PyTorch another allocator already: {backend}")
    # NCCL would keep each tensor's pages registered after the pool has given them back.
    for name in ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"):
        if os.environ.get(name, "").lower() in ("1", "t", "true", "y", "yes"):
            raise Error(f"{name} is on, and works only with PyTorch's own segments")
    _load()


def is_hooked() -> bool:
    return _is_swapped


def hook() -> tuple[str, str]:
    global _is_swapped
    library = _load()
    library.vrampool_torch_private_bytes.restype = ctypes.c_size_t
    library.vrampool_torch_install(ctypes.c_void_p(_core.torch_hooks()))
    _is_swapped = True
    stats.outside_counters["torch"] = library.vrampool_torch_private_bytes
    _core.add_provider(
        _core.Cost.workspace,
        lambda device: torch.cuda.is_initialized() and torch._C._cuda_clearCublasWorkspaces(),
    )
    sharing.take_over_pickling()
    return "pooled", "its tensors come from the pool"
