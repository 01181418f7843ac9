"""Streams as each library spells them."""

from typing import Any

from vrampool import _core
from vrampool._base.arguments import describe, to_count
from vrampool._base.errors import BadType, BadValue

LEGACY = 1
PER_THREAD = 2
# Real handles are addresses, and the driver would crash on a number this low.
_LOWEST_HANDLE = 0x10000


def handle_of(stream: Any) -> int:
    """The legacy stream is always given as LEGACY."""
    handle = to_count(_number_in(stream), "a stream handle")
    if PER_THREAD < handle < _LOWEST_HANDLE and not _core.is_simulated():
        raise BadValue(f"{handle} is not a stream handle: pass a library's stream, or its address")
    return handle or LEGACY


def _number_in(stream: Any) -> object:
    if hasattr(stream, "__index__"):
        return stream
    # PyTorch's and CuPy's attributes are quicker than the protocol. CuPy's events and memory have a ptr too.
    if isinstance(handle := getattr(stream, "cuda_stream", None), int):
        return handle
    if isinstance(handle := getattr(stream, "ptr", None), int) and _may_be_stream(stream):
        return handle
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        answer = protocol() if callable(protocol) else protocol
        try:
            return answer[1]
        except (TypeError, LookupError):
            raise BadType(f"__cuda_stream__ must give (version, handle), not {describe(answer)}") from None
    if isinstance(handle := getattr(stream, "native_handle", None), int):  # torch.Stream
        return handle
    raise BadType(f"a stream must be a library's stream or an integer handle, not {type(stream).__name__}")


def _may_be_stream(thing: object) -> bool:
    return hasattr(thing, "wait_event") or (_core.is_simulated() and not hasattr(thing, "nbytes"))


def _is_kept_by_reference(stream: object) -> bool:
    """Not a bare handle, nor a stream that its user may close, nor a wrapper of someone else's."""
    if (wrapped := getattr(stream, "_foreign_stream_ref", None)) is not None:  # CuPy's from_external
        return _is_kept_by_reference(wrapped)
    # The ids of PyTorch's own streams are 0 or odd. Numba has a flag.
    torch_id = getattr(stream, "stream_id", 0)
    is_external = (torch_id and torch_id % 2 == 0) or getattr(stream, "external", False)
    return not (
        is_external
        or hasattr(stream, "__index__")
        or hasattr(stream, "close")
        or "External" in type(stream).__name__
    )


class KeptStream:
    """A caller's stream, as far as it can be used after the call that passed it."""

    __slots__ = ("_alive", "handle", "later")

    def __init__(self, stream: Any) -> None:
        self._alive = stream
        self.handle = None if stream is None else handle_of(stream)
        # The per-thread handle means another stream on another thread.
        outlasts_call = self.handle == LEGACY or (self.handle != PER_THREAD and _is_kept_by_reference(stream))
        self.later = self.handle if outlasts_call else None

    @classmethod
    def for_block(cls, handle: int) -> "KeptStream":
        """For a `with` block, whose user keeps the stream alive."""
        kept = cls(None)
        kept.handle = kept.later = handle
        return kept
