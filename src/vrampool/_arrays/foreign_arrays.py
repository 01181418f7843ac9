"""Reading any library's array, without importing the library."""

import contextlib
import operator
from typing import Any

import numpy

from vrampool._arrays.device_array import DeviceArray
from vrampool._base.arguments import to_count
from vrampool._base.errors import BadType, BadValue
from vrampool._base.layout import Layout, refuse_objects
from vrampool._pool.buffer import Buffer

BYTE = numpy.dtype(numpy.uint8)


def is_tensor(array: Any) -> bool:
    return hasattr(array, "untyped_storage")


def layout_of(array: Any) -> Layout:
    """A Buffer counts as bytes, and a type that NumPy lacks as opaque elements."""
    if isinstance(array, Buffer):
        return Layout.packed(array.ptr, (array.nbytes,), BYTE)
    if isinstance(array, DeviceArray):
        return array._layout
    if is_tensor(array):
        return _tensor_layout(array)
    if not isinstance(array, numpy.ndarray):
        if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
            return _interface_layout(interface)
        try:
            array = numpy.asarray(memoryview(array))
        except (TypeError, ValueError):
            raise BadType(f"expected a Buffer or an array, not {type(array).__name__}") from None
    refuse_objects(array.dtype)
    return Layout(array.ctypes.data, array.shape, array.dtype, array.strides, not array.flags.writeable)


def require_plain(tensor: Any) -> None:
    if tensor.device.type not in ("cpu", "cuda") or str(tensor.layout) != "torch.strided" or tensor.is_nested:
        layout = "a nested one" if tensor.is_nested else tensor.layout
        raise BadType(f"expected a dense tensor on the CPU or a GPU, not {layout} on {tensor.device}")
    try:
        storage = tensor.untyped_storage()
        has_memory = storage.device.type != "meta" and (storage.data_ptr() or not storage.nbytes())
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise BadType(
            f"this {type(tensor).__name__} has no memory of its own: pass the plain tensor that it wraps, "
            "such as a DTensor's to_local()"
        )


def _tensor_layout(tensor: Any) -> Layout:
    require_plain(tensor)
    if tensor.is_conj() or tensor.is_neg():
        raise BadValue("this tensor's bytes are not its values: call resolve_conj().resolve_neg() first")
    size = tensor.element_size()
    try:
        dtype = numpy.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        dtype = numpy.dtype([(str(tensor.dtype), f"V{size}")])  # named, so that two such types differ
    strides = tuple(step * size for step in tensor.stride())
    layout = Layout(tensor.data_ptr(), tuple(tensor.shape), dtype, strides)
    if (
        layout.nbytes
        and tensor.storage_offset() * size + layout.extent[1] > tensor.untyped_storage().nbytes()
    ):
        raise BadValue("this tensor's storage has been freed or shrunk, and no longer holds its elements")
    return layout


def keeper_of(array: Any) -> object:
    """What keeps the array's memory alive and at its address, which the array itself may not."""
    if is_tensor(array):
        return array.untyped_storage()
    if not isinstance(array, (numpy.ndarray, DeviceArray)):
        with contextlib.suppress(TypeError, BufferError, ValueError):
            return memoryview(array)
    return array


def _interface_layout(interface: dict[str, Any]) -> Layout:
    try:
        ptr, read_only = interface["data"]
        shape = tuple(to_count(length, "a length") for length in interface["shape"])
        address = to_count(ptr or 0, "its address")
        layout = Layout.packed(address, shape, numpy.dtype(str(interface["typestr"])))
        strides = tuple(map(operator.index, interface.get("strides") or layout.strides))
        if len(strides) != len(shape):
            raise ValueError(f"its shape is {shape}, but its strides are {strides}")
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BadType(f"this array's __cuda_array_interface__ is malformed: {cause}") from None
    if interface.get("mask") is not None:
        raise BadType("masked arrays are not supported")
    refuse_objects(layout.dtype)
    if layout.nbytes and not layout.ptr:
        raise BadValue("this array has elements, but its address is null")
    return layout._replace(strides=strides, read_only=read_only)


def block_address(array: Any) -> int:
    """An address in the array's block: its start where the library tells it, which is quickest to look up."""
    layout = layout_of(array)
    if layout.nbytes == 0:
        return 0
    if is_tensor(array):
        return int(array.untyped_storage().data_ptr())
    if not isinstance(array, numpy.ndarray) and (
        memory := getattr(getattr(array, "data", None), "mem", None)
    ):
        return int(memory.ptr)
    return layout.ptr
