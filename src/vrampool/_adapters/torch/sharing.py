"""Sends the pool's tensors between processes. PyTorch's own way needs legacy IPC, which pages lack."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from vrampool import _core
from vrampool._arrays.device_array import DeviceArray
from vrampool._arrays.foreign_arrays import BYTE
from vrampool._base.layout import Layout
from vrampool._sharing import borrower, lender
from vrampool._sharing.wire import Ticket

_reduce_natively = reductions.reduce_tensor


def take_over_pickling() -> None:
    reductions.reduce_tensor = reduce_tensor
    registered = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in [kind for kind, reducer in registered.items() if reducer is _reduce_natively]:
        ForkingPickler.register(kind, reduce_tensor)


def reduce_tensor(tensor: Any) -> Any:
    # PyTorch refuses a tensor in the middle of a graph, and takes other layouts apart into dense tensors.
    is_dense = tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or (tensor.requires_grad and not tensor.is_leaf):
        return _reduce_natively(tensor)
    storage = tensor.untyped_storage()
    pool = _core.pool_holding(storage.data_ptr()) if storage.nbytes() else None
    if pool is None or pool.kind is not _core.Kind.device:
        return _reduce_natively(tensor)

    torch.utils.hooks.warn_if_has_hooks(tensor)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    ticket = lender.lend(pool, storage.data_ptr(), storage.nbytes(), stream)
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    # The device comes seventh, as in PyTorch's own arguments: some servers edit it there.
    return rebuild_tensor, (type(tensor), *layout, ticket, tensor.dtype, pool.device, *flags)


def rebuild_tensor(
    kind: type,
    size: Any,
    stride: tuple[int, ...],
    offset: int,
    ticket: Ticket,
    dtype: Any,
    device: int,
    requires_grad: bool,
    is_conj: bool,
    is_neg: bool,
) -> Any:
    torch.cuda.init()
    borrowed = borrower.borrow(ticket, device, lambda: torch.cuda.current_stream(device).cuda_stream)
    everything = DeviceArray(borrowed, Layout.packed(borrowed.ptr, (ticket.size,), BYTE), device)
    storage = torch.from_dlpack(everything).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


rebuild_tensor.__module__ = "vrampool._adapters.torch_sharing"
