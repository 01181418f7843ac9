"""Every error that vrampool raises is an `Error`."""


class Error(Exception):
    """A call to vrampool failed. Only a copy that is cut short has changed anything."""

    __module__ = "vrampool"


# In the other order MemoryError.__new__ refuses the class, so Dask could not send it to a client.
class OutOfMemoryError(MemoryError, Error):
    """A request does not fit. The pool stays usable."""

    __module__ = "vrampool"


class BadValue(Error, ValueError):
    pass


class BadType(Error, TypeError):
    pass
