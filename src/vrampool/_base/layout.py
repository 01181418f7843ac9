"""Where an array's elements lie in memory."""

import math
from typing import Any, NamedTuple

import numpy
import numpy.typing

from vrampool._base.errors import BadType


def to_dtype(dtype: Any) -> numpy.dtype[Any]:
    """A type that a GPU can hold. PyTorch's types count by their names."""
    named = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        result: numpy.dtype[Any] = numpy.dtype(named)
    except (TypeError, ValueError, SyntaxError):
        raise BadType(f"{dtype!r} is not a type that NumPy knows") from None
    widest = 16 if result.kind == "c" else 8
    if result.kind not in "biufc" or result.itemsize > widest or not result.isnative:
        raise BadType(
            f"a GPU can't hold the type {result}: use booleans, integers, floats or complex numbers, "
            "of up to 64 bits a part and in the machine's byte order"
        )
    return result


def refuse_objects(dtype: numpy.dtype[Any]) -> None:
    if dtype.hasobject:
        raise BadType("a GPU can't hold Python objects")


def host_array(memory: Any, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> numpy.typing.NDArray[Any]:
    """Through frombuffer, which holds the memory's export for as long as any view of the array lives."""
    return numpy.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)


class Layout(NamedTuple):
    ptr: int
    shape: tuple[int, ...]
    dtype: numpy.dtype[Any]
    strides: tuple[int, ...]  # in bytes
    read_only: bool = False

    @classmethod
    def packed(cls, ptr: int, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> "Layout":
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        return cls(ptr, shape, dtype, tuple(strides))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_c_contiguous(self) -> bool:
        packed = self.dtype.itemsize
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != packed:
                return 0 in self.shape
            packed *= length
        return True

    @property
    def is_f_contiguous(self) -> bool:
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1]).is_c_contiguous

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address, and the bytes from there to the end of the highest element."""
        if self.nbytes == 0:
            return self.ptr, 0
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = self.ptr + sum(reach for reach in reaches if reach < 0)
        return start, sum(map(abs, reaches)) + self.dtype.itemsize
