"""Handing device memory to a library as an array of its own. Works with or without `install()`."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from vrampool import _core
from vrampool._arrays.device_array import DeviceArray
from vrampool._base.arguments import to_choice
from vrampool._base.errors import BadValue, Error
from vrampool._base.streams import LEGACY, PER_THREAD


class Library(NamedTuple):
    wrap: Callable[[DeviceArray], Any]
    # Another array on the same memory, so that setting the shape of one leaves the other alone.
    alias: Callable[[Any], Any]
    # Of a device: the handle, or None if the library has no such thing, and what keeps it alive.
    current_stream: Callable[[int], tuple[int | None, object]]


def _cupy(cupy: Any) -> Library:
    def wrap(array: DeviceArray) -> Any:
        layout = array._layout
        start, size = layout.extent
        memory = cupy.cuda.UnownedMemory(start, size, array, array._device)
        pointer = cupy.cuda.MemoryPointer(memory, layout.ptr - start)
        return cupy.ndarray(layout.shape, layout.dtype, pointer, layout.strides)

    current = cupy.cuda.get_current_stream
    return Library(wrap, cupy.ndarray.view, lambda device: ((stream := current(device)).ptr, stream))


def _torch(torch: Any) -> Library:
    def wrap(array: DeviceArray) -> Any:
        layout = array._layout
        if layout.read_only or any(stride < 0 for stride in layout.strides):
            raise BadValue("PyTorch has no read-only tensors and no negative strides")
        with torch.inference_mode(False):  # the tensor may be cached, and used outside that mode
            return torch.from_dlpack(array)

    if not torch.cuda.is_available():
        raise Error(f"PyTorch {torch.__version__} can't use a GPU here")
    torch.cuda.init()
    current = torch._C._cuda_getCurrentRawStream
    return Library(wrap, torch.Tensor.detach, lambda device: (current(device), None))


def _numba(cuda: Any) -> Library:
    def wrap(array: DeviceArray) -> Any:
        with cuda.gpus[array._device]:
            return cuda.from_cuda_array_interface(array.__cuda_array_interface__, owner=array, sync=False)

    def alias(array: Any) -> Any:
        twin = object.__new__(type(array))
        twin.__dict__.update(array.__dict__)
        return twin

    stream = PER_THREAD if getattr(cuda.config, "CUDA_PER_THREAD_DEFAULT_STREAM", False) else LEGACY
    return Library(wrap, alias, lambda device: (stream, None))


class _ArrayInterface:
    def __init__(self, array: DeviceArray) -> None:
        layout = array._layout
        self._array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": layout.shape,
            "typestr": layout.dtype.str,
            "data": (layout.ptr or id(self), layout.read_only),  # NumPy refuses null even for no elements
            "strides": layout.strides,
        }


NUMPY = Library(
    lambda array: numpy.asarray(_ArrayInterface(array)), numpy.ndarray.view, lambda device: (None, None)
)
NO_LIBRARY = Library(
    lambda array: array,
    lambda array: DeviceArray(array, array._layout, array._device),
    lambda device: (None, None),
)
_GPU_LIBRARIES = {"cupy": ("cupy", _cupy), "torch": ("torch", _torch), "numba": ("numba.cuda", _numba)}
_NAMES = (*_GPU_LIBRARIES, "numpy")
# For callers that can't spare the time of a call.
loaded: dict[str | None, Library] = {None: NO_LIBRARY}


def library_named(name: object) -> Library:
    if name is None:
        return NO_LIBRARY
    chosen = to_choice(name, "library", _NAMES)
    return loaded.get(chosen) or loaded.setdefault(chosen, _load(chosen))


def _load(name: str) -> Library:
    if name == "numpy":
        if not _core.is_simulated():
            raise BadValue(
                "the library 'numpy' works only on the simulated device: choose 'cupy', 'torch' or 'numba'"
            )
        return NUMPY
    if _core.is_simulated():
        raise BadValue(f"{name} can't use the simulated device: choose the library 'numpy'")
    module, describe = _GPU_LIBRARIES[name]
    try:
        return describe(importlib.import_module(module))
    except ImportError as error:
        raise Error(f"the library {name!r} can't be imported: {error}") from error
