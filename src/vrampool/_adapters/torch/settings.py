"""Warns of settings that can't take effect on the pool. PyTorch itself parses them, and refuses bad ones."""

import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from vrampool._adapters import statuses
from vrampool._pool import limits

# PyTorch reads the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_REPLACED_BY = {
    "pinned_max_cached_size_mb": "set VRAMPOOL_PINNED_LIMIT, or release_after on the pinned pool",
    "pinned_reserve_segment_size_mb": 'call vrampool.pool("pinned").reserve()',
}


def watch() -> None:
    _after("_accelerator_setAllocatorSettings", _check_change)
    _after("_cuda_cudaCachingAllocator_enable", _check_caching)
    _after("_cuda_changeCurrentAllocator", lambda allocator: statuses.warn_if_left_out("torch"))
    # Programs set the variables after the import, too.
    torch.cuda._lazy_call(_check_environment)


def keep_nccl_off_graph_buffers() -> None:
    """NCCL registers the buffers of a captured collective. Ranks can disagree on mapped pages, and hang."""
    if os.environ.get("VRAMPOOL_MAPPING") != "slabs":
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def conflict_with_nccl() -> str | None:
    """NCCL would keep each tensor's pages registered after the pool has given them back."""
    for name in ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"):
        if os.environ.get(name, "").lower() in ("1", "t", "true", "y", "yes"):
            return f"{name} is on, and works only with PyTorch's own segments"
    return None


def _after(name: str, check: Callable[[Any], None]) -> None:
    function = getattr(torch._C, name)

    @functools.wraps(function)
    def call_and_check(argument: Any) -> None:
        function(argument)
        check(argument)

    setattr(torch._C, name, call_and_check)


def _check_environment() -> None:
    _check_keys(next((os.environ[name] for name in _VARIABLES if name in os.environ), ""))
    if conflict := conflict_with_nccl():
        statuses.warn(
            f"{conflict}: unset it, or set it before vrampool starts, which then leaves PyTorch out"
        )
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        statuses.warn("PYTORCH_NO_CUDA_MEMORY_CACHING is on, so PyTorch bypasses vrampool and its limit")


def _check_change(settings: str) -> None:
    _check_keys(settings)
    cap = re.search(r"per_process_memory_fraction\s*:\s*(\d*\.?\d+([eE][-+]?\d+)?)", settings)
    if not cap or not torch.cuda.is_initialized():
        return
    if not math.isclose(float(cap[1]), torch.cuda.get_per_process_memory_fraction(), abs_tol=1e-6):
        statuses.warn(
            "PyTorch reads per_process_memory_fraction only when it starts CUDA, so this changes nothing: "
            "call torch.cuda.set_per_process_memory_fraction()"
        )


def _check_keys(settings: str) -> None:
    for key in re.findall(r"(\w+)\s*:", settings):
        if key in _REPLACED_BY:
            statuses.warn(f"PyTorch's {key} has no effect on vrampool: {_REPLACED_BY[key]}")


def _check_caching(is_on: bool) -> None:
    if not is_on and limits.is_any_set():
        statuses.warn("While its caching is off, PyTorch bypasses vrampool and its limit")
