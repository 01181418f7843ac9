"""PyTorch: loads the allocator subclass, which is compiled for the installed version."""

import ctypes
import functools

import torch

from vrampool import _core
from vrampool._adapters import require_version
from vrampool._adapters.torch import backward, build, earlier, settings, sharing
from vrampool._base.errors import Error

_load = functools.cache(build.load)
_is_swapped = False


def check() -> None:
    require_version("PyTorch", torch.__version__, (2, 11), (2, 14))
    if torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} is built without CUDA")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Error(f"the program gave PyTorch another allocator already: {backend}")
    if conflict := settings.conflict_with_nccl():
        raise Error(conflict)
    _load()


def is_hooked() -> bool:
    return _is_swapped and torch.cuda.get_allocator_backend() == "native"


def hook() -> tuple[str, str]:
    global _is_swapped
    library = _load()
    library.vrampool_torch_install.restype = ctypes.c_char_p
    library.vrampool_torch_keep.restype = ctypes.c_void_p
    if failure := library.vrampool_torch_install(ctypes.c_void_p(_core.torch_hooks())):
        raise Error(f"its allocator could not be replaced: {failure.decode(errors='replace')}")
    _is_swapped = True
    _core.add_provider(
        _core.Cost.workspace,
        lambda device: torch.cuda.is_initialized() and torch._C._cuda_clearCublasWorkspaces(),
    )
    sharing.take_over_pickling(library)
    backward.follow_regions()
    settings.keep_nccl_off_graph_buffers()
    # Warnings come last, since the program may have made them errors.
    settings.watch()
    if torch.cuda.is_initialized():
        earlier.count_its_memory(library)
        earlier.adopt_graph_trees(library)
        earlier.check_history()
    return "pooled", "its tensors come from the pool"
